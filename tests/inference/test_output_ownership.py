"""A mask and its row of summary.csv belong to one scan, and only a complete file replaces them."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest

from nnunet_wtext.datasets.cases import find_cases
from nnunet_wtext.errors import DataError, WriteError
from nnunet_wtext.inference.pipeline import find_input_cases
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.inference.summary import QualityReport
from nnunet_wtext.inference.summary_table import write_summary
from nnunet_wtext.io.formats import WRITABLE_ENDINGS
from nnunet_wtext.io.read import read_mask_source, read_scan
from nnunet_wtext.io.write import compute_mask_checksum, write_scan
from nnunet_wtext.utils import files
from tests.helpers import read_voxels
from tests.inference.helpers import load_phantom_plan

MASK = np.random.default_rng(0).integers(0, 3, (1, 20, 24), np.uint8)
MASK[:, -4:] = 0  # ITK reads a missing end as zeros


@contextmanager
def limit_file_size(max_bytes):
    """Make writes beyond `max_bytes` fail, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def copy_scan(scans, tmp_path):
    """Return a function that saves the test scan `index` as `name` under `tmp_path`, and returns its path."""

    def save_scan(index, name):
        scan = read_scan(sorted(scans.iterdir())[index])
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_scan(tmp_path / name, scan.voxels[0], scan.affine)
        return tmp_path / name

    return save_scan


def read_summary(directory):
    return pd.read_csv(directory / "summary.csv", dtype=str, keep_default_na=False, index_col="mask")


@pytest.mark.parametrize("file_ending", WRITABLE_ENDINGS)
def test_incomplete_write_raises_and_keeps_previous_file(tmp_path, file_ending):
    path = tmp_path / f"mask{file_ending}"
    write_scan(path, MASK, np.eye(4))
    content = path.read_bytes()
    for max_bytes in (0, len(content) // 2, *range(len(content) - 10, len(content))):
        with (
            pytest.raises(WriteError) as error,
            limit_file_size(max_bytes),
            files.write_atomically(path) as temporary_path,
        ):
            write_scan(temporary_path, MASK, np.eye(4))
        assert str(error.value).startswith(f"Cannot write {path}: ")
        assert path.read_bytes() == content


@pytest.mark.parametrize("file_ending", [".png", ".bmp", ".tif"])
def test_rgb_mask_round_trips(tmp_path, file_ending):
    colors = np.stack([MASK, 2 * MASK, 100 * MASK])
    write_scan(tmp_path / f"a{file_ending}", colors, np.eye(4))
    np.testing.assert_array_equal(read_scan(tmp_path / f"a{file_ending}").voxels, colors)


def test_full_disk_keeps_previous_mask_and_row(trained, copy_scan, tmp_path):
    scan_path = copy_scan(0, "in/a.nrrd")
    mask_path = predict(trained("BCP"), scan_path, tmp_path / "out").masks["a"]
    expected = {path: path.read_bytes() for path in mask_path.parent.iterdir()}
    with limit_file_size(mask_path.stat().st_size - 1):
        result = predict(trained("BCP"), scan_path, tmp_path / "out")
    assert not result.masks
    assert [(issue.path, issue.fatal) for issue in result.findings] == [(mask_path, True)]
    assert {path: path.read_bytes() for path in mask_path.parent.iterdir()} == expected


@pytest.mark.parametrize("other_name", ["site2/a.nii.gz", "site2/a.nrrd"])
def test_other_scan_of_same_name_replaces_nothing(trained, copy_scan, tmp_path, other_name):
    output_directory = tmp_path / "out"
    result = predict(trained("BCP"), copy_scan(0, "site1/a.nii.gz"), output_directory, probabilities=True)
    expected_files = {path: path.read_bytes() for path in output_directory.glob("a[._]*")}
    expected_row = read_summary(output_directory).loc["a.nii.gz"]

    (issue,) = predict(trained("BCP"), copy_scan(1, other_name), output_directory).findings

    assert issue.fatal
    assert issue.path == result.masks["a"]
    assert "another scan" in issue.problem
    assert {path: path.read_bytes() for path in output_directory.glob("a[._]*")} == expected_files
    assert read_summary(output_directory).loc["a.nii.gz"].equals(expected_row)


def test_mask_is_replaced_for_moved_or_edited_scan_and_with_overwrite(trained, copy_scan, tmp_path):
    def predict_mask(scan_path, **options):
        result = predict(trained("BCP"), scan_path, tmp_path / "out", **options)
        assert not result.findings
        return read_voxels(result.masks["a"])

    first_mask = predict_mask(copy_scan(0, "site1/a.nii.gz"))
    np.testing.assert_array_equal(predict_mask(copy_scan(0, "moved/a.nii.gz"), probabilities=True), first_mask)
    assert not np.array_equal(predict_mask(copy_scan(1, "moved/a.nii.gz")), first_mask)
    assert not (tmp_path / "out" / "a.npz").exists()
    np.testing.assert_array_equal(predict_mask(tmp_path / "site1/a.nii.gz", overwrite=True), first_mask)


def test_summary_keeps_rows_of_other_masks(planned, tmp_path):
    plan = load_phantom_plan(planned)
    (tmp_path / "summary.csv").write_text(
        "case,flags,confidence,liver ml,liver components,series_uid,reviewer\n"
        "old,empty mask,0.5,0,0,,Zoë\np_a,,1,7,1,,\n"
    )

    def add_row(mask_name):
        name = mask_name.removesuffix(".nii").replace("/", "_")
        report = QualityReport([], {"confidence": 0.9, "organ ml": 1.5})
        assert not write_summary(tmp_path, plan, {name: report}, {name: tmp_path / mask_name}, overwrite=True)

    mask_names = ["p/a.nii", "p_a.nii", *(f"{index}.nii" for index in range(6))]
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(add_row, mask_names))

    table = read_summary(tmp_path)
    assert sorted(table.index) == sorted(["", *mask_names])
    assert table.loc["", ["case", "flags", "liver ml", "reviewer"]].tolist() == ["old", "empty mask", "0", "Zoë"]
    assert table.loc["p/a.nii", ["confidence", "organ ml", "liver ml"]].tolist() == ["0.900", "1.5", ""]
    assert [path.name for path in tmp_path.iterdir()] == ["summary.csv"]


@pytest.mark.parametrize("file_ending", sorted(set(WRITABLE_ENDINGS) - {".gipl"}))
def test_predicted_mask_is_never_a_scan(planned, tmp_path, file_ending):
    scan_path = tmp_path / f"a_0000{file_ending}"
    mask_path = tmp_path / f"a{file_ending}"
    write_scan(scan_path, MASK, np.eye(4))
    write_scan(mask_path, MASK, np.eye(4), checksum=compute_mask_checksum(MASK), source_id="0123-abcd")
    assert read_mask_source(mask_path) == "0123-abcd"
    (case,), (warning,) = find_cases(tmp_path, 1, user_layout=True)
    assert case.images == (scan_path,)
    assert mask_path.name in warning.problem
    with pytest.raises(DataError, match="mask"):
        find_input_cases(mask_path, load_phantom_plan(planned))


@pytest.mark.parametrize(
    "output_name, cases, message",
    [
        ("out.dcm", None, "ending '.dcm'"),
        ("out.JPG", None, "ending '.jpg'"),
        ("out.nii.gz", ["unknown"], "no case named unknown"),
        ("out", ["a", "unknown"], "no case named unknown"),
        ("out.nii.gz", [], "0 scans"),
    ],
)
def test_invalid_output_or_case_is_refused_before_any_write(trained, scans, tmp_path, output_name, cases, message):
    scan_path = shutil.copy(min(scans.iterdir()), tmp_path / "a.nii.gz")
    with pytest.raises(DataError, match=message):
        predict(trained("BCP"), scan_path, tmp_path / output_name, cases=cases)
    assert list(tmp_path.iterdir()) == [scan_path]
