import shutil

import numpy as np
import pandas as pd
import pytest

from nnunet_wtext.inference.export import export
from nnunet_wtext.inference.predict import predict
from tests.helpers import read_voxels, rewrite_nifti, run_wtext
from tests.inference.helpers import MASK_FILE, SCAN_FILE, count_components


def write_scaled_scan(path, factor, output_path):
    """Copy a scan with its spacing multiplied by `factor`."""
    scaling = np.diag([factor, factor, factor, 1])
    rewrite_nifti(path, edit_affine=lambda affine: affine @ scaling, output_path=output_path)


@pytest.mark.parametrize("model_type", ["results", "export", "without_statistics"])
def test_summary_lists_outliers_first_and_measures_masks(trained, scans, tmp_path, model_type):
    model = shutil.copytree(trained("BCP"), tmp_path / "model")
    if model_type == "without_statistics":
        (model / "training_scans.json").unlink()
    elif model_type == "export":
        model = export(model, tmp_path / "model.zip")
    input_directory = shutil.copytree(scans, tmp_path / "in")
    output_directory = tmp_path / "out"
    rewrite_nifti(
        scans / SCAN_FILE,
        lambda voxels: np.where(voxels < 90, -1000, voxels - 100),
        output_path=input_directory / "=ct.nii.gz",
    )
    write_scaled_scan(scans / SCAN_FILE, 10, input_directory / "x10.nii.gz")
    write_scaled_scan(scans / SCAN_FILE, 0.4, input_directory / "small.nii.gz")

    result = run_wtext("predict", "-m", model, "-i", input_directory, "-o", output_directory, "--overlays")

    assert result.exit_code == 1
    table = pd.read_csv(output_directory / "summary.csv", keep_default_na=False, index_col="case")
    assert list(table.index) == ["'=ct", "small", "x10", "phantom_007", "phantom_008"]
    assert "intensities" in table.loc["'=ct", "flags"]
    assert "spacing" in table.loc["small", "flags"]
    assert "spacing of 10 mm" in table.loc["x10", "flags"]
    row = table.loc["phantom_007"]
    mask = read_voxels(output_directory / MASK_FILE)
    assert not row["flags"]
    assert 0.7 < float(row["confidence"]) < 1
    assert float(row["lesion ml"]) == (mask == 2).sum() / 1000
    assert int(row["organ components"]) == count_components(mask == 1)
    assert (output_directory / "overlays.pdf").read_bytes().startswith(b"%PDF")


def test_summary_accumulates_rows_and_is_kept_once_edited(trained, scans, tmp_path):
    for scan_path in scans.iterdir():
        predict(trained("BCP"), scan_path, tmp_path)
    summary_path = tmp_path / "summary.csv"
    table = pd.read_csv(summary_path)
    assert len(table) == 2
    table.assign(reviewed="yes").to_csv(summary_path, index=False)
    (warning,) = predict(trained("BCP"), scans, tmp_path).findings
    assert warning.path == summary_path
    assert "reviewed" in summary_path.read_text()
