import numpy as np
import pytest
from nnunetv2.utilities.crossval_split import generate_crossval_split

from nnunet_wtext.datasets.case_index import resolve_folds
from nnunet_wtext.datasets.folds import extend_generated_folds, make_folds
from nnunet_wtext.datasets.patients import PatientMap


def assert_valid_cross_validation(folds, cases, patients):
    """Assert that each case is validated exactly once, and that no fold trains on a validation patient."""
    assert sorted(case for fold in folds for case in fold["val"]) == sorted(cases)
    assert not any(patients.select_related_cases(fold["train"], fold["val"]) for fold in folds)


@pytest.mark.parametrize("num_cases", [5, 7, 23])
def test_folds_equal_nnunet_with_one_case_per_patient(num_cases):
    cases = [f"liver_{index:02d}" for index in range(num_cases)]
    assert make_folds(cases, PatientMap(cases)) == generate_crossval_split(cases)


@pytest.mark.parametrize("num_patients", range(2, 9))
def test_folds_split_by_patient(num_patients):
    rng = np.random.default_rng(num_patients)
    cases = [f"patient{patient}_{scan}" for patient in range(num_patients) for scan in range(rng.integers(1, 4))]
    patients = PatientMap(cases)
    folds = make_folds(cases, patients)
    assert len(folds) == min(5, num_patients)
    assert_valid_cross_validation(folds, cases, patients)


def test_one_patient_gives_one_fold():
    cases = [f"case1_{index}" for index in range(6)]
    assert make_folds(cases, PatientMap(cases)) == [{"train": cases, "val": cases}]


@pytest.mark.parametrize("seed", range(20))
def test_extending_folds_moves_no_case_between_train_and_val(seed):
    rng = np.random.default_rng(seed)
    cases = rng.permutation([f"patient{patient}_{scan}" for patient in range(9) for scan in range(2)]).tolist()
    patients = PatientMap(cases)
    folds = make_folds(cases[:3], patients)
    for num_cases in range(4, 19, 2):
        previous_folds = folds
        folds = extend_generated_folds(previous_folds, cases[:num_cases], patients)
        for previous_fold, fold in zip(previous_folds, folds, strict=False):
            assert set(previous_fold["train"]) <= set(fold["train"])
            assert set(previous_fold["val"]) <= set(fold["val"])
        assert_valid_cross_validation(folds, cases[:num_cases], patients)


def test_generated_folds_survive_deletion_of_the_splits_file(tmp_path):
    cases = [f"liver_{index}" for index in range(8)]
    patients = PatientMap(cases)
    previous_folds, _ = resolve_folds([tmp_path], cases[:6], patients, save=True)
    (tmp_path / "splits_final.json").unlink()
    folds, _ = resolve_folds([tmp_path], cases, patients, save=True)
    for previous_fold, fold in zip(previous_folds, folds, strict=True):
        assert set(previous_fold["val"]) <= set(fold["val"])


def test_user_defined_folds_are_not_extended(tmp_path):
    cases = [f"liver_{index}" for index in range(8)]
    patients = PatientMap(cases)
    resolve_folds([tmp_path], cases, patients, save=True)
    (tmp_path / "splits_final.json").write_text('[{"train": ["liver_0"], "val": ["liver_1"]}]')
    folds, (issue,) = resolve_folds([tmp_path], cases, patients, save=True)
    assert folds == [{"train": ["liver_0"], "val": ["liver_1"]}]
    assert "leaves out" in issue.problem
