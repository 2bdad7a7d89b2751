"""The selection of the unlabeled scans that a fold trains on."""

import shutil

import numpy as np
import pytest

from nnunet_wtext.errors import DataError, WtextError
from tests.helpers import (
    get_unlabeled_names,
    make_trainer,
    rewrite_nifti,
    run_trainer,
)


def test_missing_unlabeled_scans_raise(dataset):
    shutil.rmtree(dataset.raw / "imagesUnlabeled")
    with pytest.raises(WtextError, match="wtext import --id 1 --unlabeled"):
        run_trainer("WTBCP")


def test_error_lists_every_invalid_unlabeled_scan(dataset):
    directory = dataset.raw / "imagesUnlabeled"
    shutil.copy(directory / "phantom_003_0000.nii.gz", directory / "phantom_003_0001.nii.gz")
    rewrite_nifti(directory / "phantom_004_0000.nii.gz", lambda voxels: voxels * np.inf)
    rewrite_nifti(directory / "phantom_005_0000.nii.gz", lambda voxels: voxels * 0)
    with pytest.raises(DataError, match=r"(?s)phantom_003.*2 channel.*phantom_004.*infinite.*phantom_005.*one value"):
        run_trainer("BCP")


def test_test_images_are_used_only_on_request(dataset):
    assert len(get_unlabeled_names(make_trainer("BCP"))) == 4
    assert len(get_unlabeled_names(make_trainer("BCP", unlabeled="imagesTs"))) == 6


def test_scans_of_validation_patients_are_excluded(converted):
    directory = converted.raw / "imagesUnlabeled"
    rows = [f"phantom_{index:03d},{index % 3}" for index in range(6)]
    (converted.raw / "groups.csv").write_text("\n".join(["case,patient", *rows]))
    shutil.copy(converted.raw / "imagesTr" / "phantom_001_0000.nii.gz", directory / "copy_0000.nii.gz")
    unlabeled_names = {path.name.removesuffix("_0000.nii.gz") for path in directory.iterdir()}

    excluded_by_validation_case = {}
    for fold in range(3):
        trainer = make_trainer("BCP", fold=fold)
        _, validation_names = trainer.do_split()
        excluded_by_validation_case[validation_names[0]] = unlabeled_names - set(get_unlabeled_names(trainer))

    assert excluded_by_validation_case == {
        "phantom_000": {"phantom_003"},
        "phantom_001": {"phantom_004", "copy"},
        "phantom_002": {"phantom_005"},
    }
    with pytest.raises(WtextError, match="no fold 3"):
        run_trainer("BCP", fold=3)
