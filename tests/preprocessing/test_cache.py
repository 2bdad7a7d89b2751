"""The cache of preprocessed cases."""

import errno
import os
import shutil
import subprocess

import numpy as np
import pytest

from nnunet_wtext.errors import DataError
from nnunet_wtext.preprocessing import planning
from nnunet_wtext.preprocessing.configure import configure
from nnunet_wtext.trainers.prepare import prepare
from nnunet_wtext.utils import files
from tests.helpers import (
    TINY_OPTIONS,
    get_executable,
    get_unlabeled_names,
    make_trainer,
    rewrite_nifti,
    run_trainer,
    truncate_file,
)

CACHE_DIRECTORY = "nnUNetPlans_3d_fullres__imagesUnlabeled"


def get_modification_times(dataset):
    """Return the modification time of each preprocessed unlabeled case, by name."""
    paths = (dataset.preprocessed / CACHE_DIRECTORY).glob("*_seg.b2nd")
    return {path.name.removesuffix("_seg.b2nd"): path.stat().st_mtime_ns for path in paths}


def test_only_new_changed_or_corrupt_cases_are_preprocessed_again(dataset):
    unlabeled_directory = dataset.raw / "imagesUnlabeled"
    prepare(1, "3d_fullres")
    old_times = get_modification_times(dataset)
    os.utime(unlabeled_directory / "phantom_003_0000.nii.gz")
    rewrite_nifti(unlabeled_directory / "phantom_004_0000.nii.gz", np.flip)
    truncate_file(dataset.preprocessed / CACHE_DIRECTORY / "phantom_005.b2nd")
    (unlabeled_directory / "phantom_006_0000.nii.gz").rename(unlabeled_directory / "new_0000.nii.gz")

    prepare(1, "3d_fullres")
    new_times = get_modification_times(dataset)
    updated_names = {name for name in new_times if new_times[name] != old_times.get(name)}
    assert updated_names == {"phantom_004", "phantom_005", "new"}
    assert "phantom_006" not in new_times  # renamed to "new"

    plans_path = dataset.get_plans_file("nnUNetPlans")
    plans = files.read_json(plans_path)
    plans["configurations"]["3d_fullres"]["use_mask_for_norm"] = [True]
    files.write_json(plans_path, plans)
    prepare(1, "3d_fullres")
    assert all(time != new_times[name] for name, time in get_modification_times(dataset).items())


def test_complete_cache_needs_no_raw_directory(dataset, monkeypatch):
    (dataset.raw / "groups.csv").write_text("case,patient\nphantom_000,A\nphantom_003,A\n")
    prepare(1, "3d_fullres")
    with monkeypatch.context() as patch:
        patch.delenv("nnUNet_raw")
        assert get_unlabeled_names(make_trainer("BCP")) == ["phantom_004", "phantom_005", "phantom_006"]
        (dataset.preprocessed / CACHE_DIRECTORY / "phantom_005.b2nd").unlink()
        with pytest.raises(DataError, match="wtext prepare 1 t"):
            run_trainer("BCP")


def test_concurrent_folds_preprocess_unlabeled_scans_once(converted):
    for mask_path in (converted.raw / "labelsTs").iterdir():
        shutil.move(mask_path, converted.raw / "labelsTr")
    for image_path in (converted.raw / "imagesTs").iterdir():
        shutil.move(image_path, converted.raw / "imagesTr")
    planning.preprocess_dataset(converted, "3d_fullres")
    configure(1, "t", TINY_OPTIONS | {"test_mirroring": False})

    processes = []
    for fold in range(5):
        command = [get_executable("nnUNetv2_train"), "1", "t", str(fold), "-tr", "nnUNetTrainerBCP", "-device", "cpu"]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
    output = "".join(process.communicate()[0] for process in processes)

    assert [process.returncode for process in processes] == [0] * 5, output
    assert output.count("Preprocessing 4 of 4 scans") == 1
    assert output.count(" scans into ") == 1


def test_training_works_with_read_only_preprocessed_directory(dataset, monkeypatch):
    prepare(1, "3d_fullres")
    configure(1, "t", TINY_OPTIONS)
    for image_path in dataset.raw.rglob("*.nii.gz"):
        os.utime(image_path)

    def make_read_only(function):
        def call_or_raise(path, *args, **kwargs):
            is_read = function is os.open and not args[0] & (os.O_WRONLY | os.O_RDWR)
            if str(path).startswith(str(dataset.preprocessed)) and not is_read:
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return function(path, *args, **kwargs)

        return call_or_raise

    for name in ("open", "replace", "unlink"):  # file permissions do not apply to the root user of a container
        monkeypatch.setattr(os, name, make_read_only(getattr(os, name)))
    assert run_trainer("BCP", resume=True).step == 4
