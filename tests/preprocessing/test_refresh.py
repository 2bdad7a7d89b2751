"""Preprocessed cases follow edits of the raw dataset."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

from nnunet_wtext.errors import DataError
from nnunet_wtext.integration import compat
from nnunet_wtext.io.write import write_scan
from nnunet_wtext.plans.plan import load_plan
from nnunet_wtext.preprocessing import refresh
from nnunet_wtext.preprocessing.cache import PreprocessingCache
from nnunet_wtext.preprocessing.checks import check_dataset
from nnunet_wtext.preprocessing.refresh import refresh_labeled_cases
from nnunet_wtext.utils import files
from tests.helpers import read_voxels, run_trainer

CASE = "phantom_000"


@pytest.fixture
def stock_dataset(dataset):
    """Return the dataset without this package's records, as nnUNetv2_preprocess leaves it."""
    for directory in [*dataset.preprocessed.glob("*/state"), dataset.preprocessed / ".refresh"]:
        shutil.rmtree(directory)
    return dataset


@pytest.fixture
def preprocessed_names(monkeypatch):
    """Return a list that receives the name of each case that is preprocessed."""
    names = []
    preprocess_case = PreprocessingCache._preprocess_case

    def record_case(cache, case):
        names.append(case.name)
        return preprocess_case(cache, case)

    monkeypatch.setattr(PreprocessingCache, "_preprocess_case", record_case)
    return names


def replace_mask_values(dataset, new_values):
    """Edit the mask of `CASE`. It gets an old modification time, as a file that is moved into place has."""
    path = dataset.raw / "labelsTr" / f"{CASE}.nii.gz"
    labels = read_voxels(path)
    write_scan(path, np.uint8(new_values)[labels], np.eye(4))
    os.utime(path, (1e9, 1e9))
    return labels


def list_preprocessed_labels(dataset, configuration="3d_fullres"):
    labels = compat.open_arrays(dataset.preprocessed / f"nnUNetPlans_{configuration}", CASE)[1][:]
    return np.unique(labels[labels >= 0]).tolist()


def edit_dataset_json(directory, **entries):
    files.write_json(directory / "dataset.json", files.read_json(directory / "dataset.json") | entries)


def test_five_folds_preprocess_an_edited_mask_once(stock_dataset, preprocessed_names):
    plan = load_plan(stock_dataset, "3d_fullres")
    labels = replace_mask_values(stock_dataset, [0, 1, 1])
    assert [issue.path.name for issue in check_dataset(1) if "edited" in issue.problem] == [f"{CASE}.nii.gz"]

    def start_fold(_):
        refresh_labeled_cases(plan)
        locations = compat.open_foreground_locations(stock_dataset.preprocessed / plan.data_identifier)
        return list_preprocessed_labels(stock_dataset), locations.eligible_classes(CASE)

    with ThreadPoolExecutor(5) as executor:
        assert list(executor.map(start_fold, range(5))) == [([0, 1], [1])] * 5
    assert preprocessed_names == [CASE]
    reference = read_voxels(stock_dataset.preprocessed / "gt_segmentations" / f"{CASE}.nii.gz")
    np.testing.assert_array_equal(reference, labels > 0)

    refresh_labeled_cases(load_plan(stock_dataset, "2d"))
    assert list_preprocessed_labels(stock_dataset, "2d") == [0, 1]


def test_unchanged_cases_are_not_preprocessed(stock_dataset, preprocessed_names):
    for _ in range(2):
        refresh_labeled_cases(load_plan(stock_dataset, "3d_fullres"))
    assert preprocessed_names == []


def test_interrupted_refresh_is_completed(stock_dataset, monkeypatch):
    plan = load_plan(stock_dataset, "3d_fullres")
    replace_mask_values(stock_dataset, [0, 1, 1])
    with monkeypatch.context() as patch:
        patch.setattr(PreprocessingCache, "replace_cases", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            refresh_labeled_cases(plan)
    refresh_labeled_cases(plan)
    assert list_preprocessed_labels(stock_dataset) == [0, 1]


def test_mask_with_user_values_is_converted(stock_dataset):
    edit_dataset_json(stock_dataset.raw, label_table={"100": 1, "200": 2})
    labels = replace_mask_values(stock_dataset, [0, 200, 200])
    refresh_labeled_cases(load_plan(stock_dataset, "3d_fullres"))
    assert list_preprocessed_labels(stock_dataset) == [0, 2]
    reference = read_voxels(stock_dataset.preprocessed / "gt_segmentations" / f"{CASE}.nii.gz")
    np.testing.assert_array_equal(reference, 2 * (labels > 0))


@pytest.mark.parametrize("edited_directory", ["raw", "preprocessed"])
def test_training_uses_an_ignore_label_declared_after_preprocessing(stock_dataset, edited_directory):
    labels = {"background": 0, "organ": 1, "lesion": 2, "ignore": 3}
    edit_dataset_json(getattr(stock_dataset, edited_directory), labels=labels)
    replace_mask_values(stock_dataset, [0, 1, 3])
    trainer = run_trainer("Supervised", fold="all", epochs=1)
    assert list_preprocessed_labels(stock_dataset) == [0, 1, 3]
    for directory in (trainer.folder.parent, stock_dataset.preprocessed):
        assert files.read_json(directory / "dataset.json")["labels"] == labels


def test_read_only_stale_cases_are_refused(stock_dataset, monkeypatch):
    plan = load_plan(stock_dataset, "3d_fullres")
    monkeypatch.setattr(refresh, "acquire_lock", Mock(side_effect=PermissionError))
    assert refresh_labeled_cases(plan) is plan
    replace_mask_values(stock_dataset, [0, 1, 1])
    with pytest.raises(DataError, match=CASE):
        refresh_labeled_cases(plan)
