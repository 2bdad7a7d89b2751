"""The marks of labeled cases, and the folds that follow from them."""

import numpy as np
import pytest

from nnunet_wtext.datasets.case_index import resolve_folds
from nnunet_wtext.datasets.groups import write_groups
from nnunet_wtext.datasets.patients import PatientMap
from nnunet_wtext.datasets.provenance import LabelProvenance, TeacherRecord
from nnunet_wtext.utils import files


@pytest.mark.parametrize("seed", range(20))
def test_marked_cases_are_trained_on_wherever_they_leak_nothing(tmp_path, seed):
    rng = np.random.default_rng(seed)
    names = [f"case{index:02d}" for index in range(24)]
    unmarked, added, drafts, taught = names[:9], names[9:14], names[14:19], names[19:]
    patient_ids = {name: f"p{index if index < 4 else rng.integers(14)}" for index, name in enumerate(names)}
    write_groups(tmp_path / "groups.csv", patient_ids.items(), is_verified=True)
    patients = PatientMap(names, [tmp_path / "groups.csv"])
    expected_folds, _ = resolve_folds([tmp_path], unmarked, patients, save=True)
    seen_case = str(rng.choice(unmarked))
    teacher = TeacherRecord(cases=taught, seen_cases=[seen_case], seen=[])
    marks = LabelProvenance(frozenset(drafts + taught), frozenset(added + drafts), (teacher,))
    files.write_json(tmp_path / "dataset.json", marks.to_json())

    folds, issues = resolve_folds([tmp_path], names, patients, save=True)

    assert issues == []
    assert resolve_folds([tmp_path], names, patients) == (folds, [])
    for fold, expected_fold in zip(folds, expected_folds, strict=True):
        held_out_ids = {patient_ids[name] for name in expected_fold["val"]}
        usable = unmarked + added + drafts
        if patient_ids[seen_case] not in held_out_ids:
            usable += taught
        assert sorted(fold["train"]) == [name for name in usable if patient_ids[name] not in held_out_ids]
        assert sorted(fold["val"]) == [name for name in unmarked + added if patient_ids[name] in held_out_ids]


def test_user_defined_fold_does_not_validate_on_a_model_labeled_case(tmp_path):
    names = ["adams", "baker", "clark"]
    files.write_json(tmp_path / "dataset.json", {"model_labelled": ["clark"]})
    files.write_json(tmp_path / "splits_final.json", [{"train": ["adams"], "val": ["baker", "clark"]}])
    folds, _ = resolve_folds([tmp_path], names, PatientMap(names))
    assert folds == [{"train": ["adams"], "val": ["baker"]}]
