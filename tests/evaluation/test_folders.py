import numpy as np
import pandas as pd
import pytest
from nnunetv2.evaluation.evaluate_predictions import compute_metrics
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO

from nnunet_wtext.errors import DataError
from nnunet_wtext.evaluation.folders import evaluate
from nnunet_wtext.io.write import write_scan
from nnunet_wtext.utils import files
from tests.helpers import run_wtext


@pytest.fixture
def mask_directories(tmp_path):
    """A reference and a prediction directory with the cases "a" and "=b". Only the reference of "a" has label 3."""
    rng = np.random.default_rng(0)
    label_counts = {"ref": {"a": 4, "=b": 2}, "pred": {"a": 3, "=b": 2}}
    for directory_name, cases in label_counts.items():
        (tmp_path / directory_name).mkdir()
        for name, label_count in cases.items():
            mask = rng.integers(label_count, size=(5, 6, 7), dtype=np.uint8)
            write_scan(tmp_path / directory_name / f"{name}.nii.gz", mask, np.diag([1, 1, 5, 1]))
    return tmp_path / "ref", tmp_path / "pred"


@pytest.mark.parametrize("first_class", [1, (1, 2)], ids=["labels", "regions"])
def test_overlap_matches_nnunet_evaluator(mask_directories, first_class):
    references, predictions = mask_directories
    labels = {"background": 0, "x": first_class, "y": 2, "ignore": 3}
    files.write_json(predictions / "dataset.json", {"labels": labels})
    nnunet_result = compute_metrics(
        str(references / "a.nii.gz"), str(predictions / "a.nii.gz"), SimpleITKIO(), [first_class, 2], ignore_label=3
    )
    expected = [[metrics["Dice"], metrics["IoU"]] for metrics in nnunet_result["metrics"].values()]
    actual = evaluate(references, predictions).query("case == 'a'")[["dice", "jaccard"]]
    np.testing.assert_allclose(actual, expected)


def test_dataset_json_is_found_from_relative_paths(mask_directories, monkeypatch):
    references, predictions = mask_directories
    dataset_json_path = references.parent / "dataset.json"
    files.write_json(dataset_json_path, {"labels": {"background": 0, "x": 1, "y": 2, "ignore": 3}})
    expected = evaluate(references, predictions)
    monkeypatch.chdir(references)
    for relative_path in (".", "../pred/../ref/"):
        pd.testing.assert_frame_equal(evaluate(relative_path, "../pred"), expected)
    assert set(expected["label"]) == {1, 2}
    files.write_json(dataset_json_path, {"labels": {"background": 0, "x": 1, "y": 2}})
    with pytest.raises(DataError, match=r"undeclared label\(s\) \[3\]"):
        evaluate(references, predictions)


def test_csv_has_one_row_per_case_and_label(mask_directories, tmp_path):
    assert "misses" in run_wtext("evaluate", *mask_directories, "-o", tmp_path / "out.csv").output
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert lines[0] == "case,label,dice,jaccard,hd95,asd,assd,nsd"
    assert len(lines) == 7
    assert "'=b,3,,,,,," in lines


def test_missing_and_extra_predictions_are_reported(mask_directories):
    references, predictions = mask_directories
    (predictions / "=b.nii.gz").rename(predictions / "old.nii.gz")
    with pytest.raises(DataError, match=r"(?s)=b: has no prediction.*old.nii.gz: has no reference"):
        evaluate(references, predictions)
    assert set(evaluate(references, predictions, cases=["a"])["case"]) == {"a"}
