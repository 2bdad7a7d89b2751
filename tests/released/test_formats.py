"""What a released commit stored opens whole with today's code."""

import io
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from nnunetv2.run.run_training import get_trainer_from_args

from dev import OLDEST_NNUNET_DIRECTORY
from nnunet_wtext.benchmark.grid import load_grid
from nnunet_wtext.benchmark.phantoms import generate_phantom
from nnunet_wtext.benchmark.run import run_benchmark
from nnunet_wtext.datasets.layout import get_root_variables
from nnunet_wtext.errors import DataError
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.integration import compat
from nnunet_wtext.utils import files
from nnunet_wtext.utils.runtime import override_environment
from tests.helpers import (
    CPU,
    FINAL_FILE,
    TRAINER_KINDS,
    make_trainer,
    read_voxels,
    reorient_to_coronal,
    rewrite_nifti,
    run_command,
    run_trainer,
    save_nifti,
)

pytestmark = pytest.mark.end_to_end
COMMITS = {1: "d0d538c", 2: "7bfb59d"}
WRITE_SCRIPT = Path(__file__).with_name("write.py")
BENCHMARK = """
task = "Task01_Phantoms"
out = "benchmark"
methods = ["supervised", "wtbcp"]
labels = 2
seeds = 1
device = "cpu"
options = {epochs = 1, steps_per_epoch = 2, base_features = 4, test_mirroring = false}
"""


def write_release_files(commit, directory):
    """Run write.py with the code of `commit`, under the nnU-Net that it was released for."""
    archive = subprocess.run(
        ["git", "archive", commit, "nnunet_wtext", "hook"], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"commit {commit} is not in this clone")
    if compat.IS_NNUNET_2_9 and not OLDEST_NNUNET_DIRECTORY.is_dir():
        pytest.skip("nnU-Net 2.8 is not installed beside 2.9: run dev.py")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as old:
        old.extractall(directory / "code", filter="data")
    scan = save_nifti(
        directory / "scans" / "axial.nii.gz",
        generate_phantom(np.random.default_rng(0), (22, 24, 23), 24)[0],
        np.diag([0.9, 1, 1.1, 1]),
    )
    reorient_to_coronal(scan, output_path=scan.with_name("coronal.nii.gz"))
    (directory / "benchmark.toml").write_text(BENCHMARK)
    paths = [directory / "code", directory / "code" / "hook", OLDEST_NNUNET_DIRECTORY]
    run_command("python", WRITE_SCRIPT, directory, PYTHONPATH=os.pathsep.join(map(str, paths)))


@pytest.mark.parametrize("format_number", COMMITS)
def test_stored_files_open_and_give_the_same_results(tmp_path, request, format_number):
    # The runs under both nnU-Net versions share what the release wrote.
    key = "-".join(
        (COMMITS[format_number], *[files.compute_sha256(path)[:8] for path in (WRITE_SCRIPT, Path(__file__))])
    )
    if not (written := request.config.cache.mkdir("released") / key).is_dir():
        with files.write_atomically(written) as temporary_path:
            write_release_files(COMMITS[format_number], temporary_path)
    shutil.copytree(written, tmp_path, dirs_exist_ok=True)

    for kind in TRAINER_KINDS:
        (model_directory,) = tmp_path.glob(f"nnUNet_results/*/nnUNetTrainer{kind}__nnUNetPlans__old")
        for model in (model_directory, tmp_path / "exports" / f"{kind}.zip"):
            masks = predict(model, tmp_path / "scans", tmp_path / "new" / model.stem, half=False).masks
            assert len(masks) == 2
            for mask in masks.values():
                before = read_voxels(tmp_path / "masks" / kind / mask.name)
                assert len(np.unique(before)) > 1 and np.mean(read_voxels(mask) != before) < 1e-3

    with override_environment(**get_root_variables(tmp_path)):
        (saved,) = tmp_path.glob("nnUNet_results/*/*__stopped/plans.json")
        options = files.read_json(saved)["configurations"]["stopped"]["wtext"]
        resumed = make_trainer("WTBCP", name="stopped", resume=True)
        assert resumed.step == 3 and resumed.teacher
        resumed.run_training()
        resumed.perform_actual_validation()
        resumed_options = resumed.options.model_dump(mode="json")
        assert resumed.step == 6 and all(
            resumed_options[key] == value for key, value in options.items() if key != "format"
        )
        assert run_trainer("PatchFreeBCP", name="old", fold=1, resume=True).step == 4
        with pytest.raises(DataError, match="was trained on the patients"):
            make_trainer("WTBCP", fold=1, pretrained=next(tmp_path.rglob("*WTBCP*old/fold_0/checkpoint_final.pth")))
        assert sorted(path.name for path in resumed.folder.glob("checkpoint_[fp]*")) == [
            FINAL_FILE,
            FINAL_FILE.replace("final", "previous"),
        ]
        prepared = get_trainer_from_args("3", "prepared", 0, "nnUNetTrainerWTBCP", device=CPU)
        prepared.run_training()
        assert prepared.teacher and len(prepared.unlabeled_sampler.cases) == 3

    grid = load_grid(tmp_path / "benchmark.toml")
    mask = tmp_path / "Task01_Phantoms" / "labelsTr" / "phantom_006.nii.gz"
    rewrite_nifti(mask, np.flip)
    with pytest.raises(DataError, match="other images or masks under the names phantom_006"):
        run_benchmark(grid)
    rewrite_nifti(mask, np.flip)
    before = pd.read_csv(grid.out / "summary.csv")
    assert not run_benchmark(grid).failures
    pd.testing.assert_frame_equal(pd.read_csv(grid.out / "summary.csv")[before.columns], before)
    if format_number == 1:
        with pytest.raises(DataError, match="earlier release's defaults"):
            run_benchmark(load_grid(tmp_path / "benchmark.toml", {"seeds": 2}))
    else:
        assert not run_benchmark(load_grid(tmp_path / "benchmark.toml", {"seeds": 2, "methods": "wtbcp"})).failures
