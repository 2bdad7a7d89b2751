import shutil

import nibabel
import numpy as np
import pytest

from nnunet_wtext.errors import DataError
from nnunet_wtext.inference.predict import predict
from tests.helpers import run_wtext, truncate_file
from tests.inference.helpers import MASK_FILE, SCAN_FILE


def test_unreadable_scan_leaves_stale_mask_and_other_scans_finish(trained, scans, tmp_path):
    input_directory = tmp_path / "in"
    output_directory = tmp_path / "out"
    input_directory.mkdir()
    for index in range(10):
        shutil.copy(scans / SCAN_FILE, input_directory / f"s{index}_0000.nii.gz")
    arguments = ("predict", "-m", trained("BCP"), "-i", input_directory, "-o", output_directory, "--no-mirror")
    assert run_wtext(*arguments).exit_code == 0

    truncate_file(input_directory / "s4_0000.nii.gz")
    result = run_wtext(*arguments)
    assert result.exit_code == 1
    assert "s4_0000.nii.gz" in result.output
    mask_names = {f"s{index}.nii.gz" for index in range(10) if index != 4}
    assert {path.name for path in output_directory.iterdir()} == {
        *mask_names,
        "s4.nii.gz.stale",
        "summary.csv",
        ".labels.json",
    }

    shutil.copy(scans / SCAN_FILE, input_directory / "s4_0000.nii.gz")
    assert run_wtext(*arguments).exit_code == 0
    assert not list(output_directory.glob("*.stale"))


def test_user_files_are_replaced_only_with_overwrite(trained, scans, tmp_path):
    (tmp_path / "dataset.json").write_text("user content")
    result = predict(trained("BCP"), scans, tmp_path, probabilities=True)
    assert len(result.masks) == 2
    assert (tmp_path / "dataset.json").read_text() == "user content"

    mask_path = tmp_path / MASK_FILE
    mask = nibabel.load(mask_path)
    nibabel.save(nibabel.Nifti1Image(2 - np.asanyarray(mask.dataobj), mask.affine, mask.header), mask_path)
    corrected_bytes = mask_path.read_bytes()
    result = predict(trained("BCP"), scans, tmp_path)
    assert list(result.masks) == ["phantom_008"]
    assert "--overwrite" in result.findings[0].fix
    assert mask_path.read_bytes() == corrected_bytes
    assert (tmp_path / "phantom_008.npz").is_file()

    assert run_wtext("predict", "-m", trained("BCP"), "-i", scans, "-o", tmp_path, "--overwrite").exit_code == 0
    assert mask_path.read_bytes() != corrected_bytes


def test_input_scan_is_never_replaced_by_its_mask(trained, scans, tmp_path):
    shutil.copy(scans / SCAN_FILE, tmp_path / "scan.nii.gz")
    with pytest.raises(DataError, match="input scan"):
        predict(trained("BCP"), tmp_path, tmp_path)
