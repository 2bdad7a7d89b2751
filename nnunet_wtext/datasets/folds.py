"""Cross-validation folds by patient, for any number of labeled cases. New cases extend them, without a new draw."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_wtext.datasets.patient_names import NUM_FOLDS
from nnunet_wtext.datasets.patients import SEPARATE_PATIENTS_FIX, PatientMap
from nnunet_wtext.errors import DataError, ValidationIssue, format_name_list
from nnunet_wtext.utils.files import read_json

Fold = dict[str, list[str]]
"""Case names under the keys "train" and "val"."""
SPLITS_FILE = "splits_final.json"
_NNUNET_KFOLD_SEED = 12345


def make_folds(cases: Sequence[str], patients: PatientMap, first_val_cases: Collection[str] = ()) -> list[Fold]:
    """Draw nnU-Net's five folds over patients. Fold 0 validates on `first_val_cases`, if there are any.

    With two to four patients, each fold leaves one out. With one, the only fold validates on its own
    training cases.
    """
    cases = sorted(cases)
    first_val_patients = set(map(patients.get_patient_id, first_val_cases))
    val_patients_per_fold = [first_val_patients] if first_val_patients else []
    remaining = [patient_id for patient_id in _list_patients(cases, patients) if patient_id not in first_val_patients]
    if remaining:
        order = np.random.RandomState(_NNUNET_KFOLD_SEED).permutation(len(remaining))
        num_drawn_folds = min(NUM_FOLDS - len(val_patients_per_fold), len(remaining))
        for indices in np.array_split(order, num_drawn_folds):
            val_patients_per_fold.append({remaining[index] for index in indices})
    return _build_folds(cases, patients, val_patients_per_fold)


def extend_generated_folds(folds: Sequence[Fold], cases: Sequence[str], patients: PatientMap) -> list[Fold]:
    """Extend `folds` to all `cases`, so that no fold validates on a case that it trained on before.

    A new patient gets a new fold while there are fewer than five, and then joins the smallest.
    """
    cases = sorted(cases)
    val_patients_per_fold = []
    for fold in folds:
        if fold["train"] != fold["val"]:
            val_patients_per_fold.append({patients.get_patient_id(case) for case in fold["val"] if case in cases})
    known_patients = {patients.get_patient_id(case) for case in list_fold_cases(folds) if case in cases}
    new_patients_first = sorted(_list_patients(cases, patients), key=lambda patient_id: patient_id in known_patients)
    for patient_id in new_patients_first:
        if any(patient_id in val_patients for val_patients in val_patients_per_fold):
            continue
        if len(val_patients_per_fold) < NUM_FOLDS and all(val_patients_per_fold):
            val_patients_per_fold.append(set())
        min(val_patients_per_fold, key=len).add(patient_id)
    return _build_folds(cases, patients, [val_patients for val_patients in val_patients_per_fold if val_patients])


def extend_user_folds(folds: Sequence[Fold], new_cases: Sequence[str], patients: PatientMap) -> list[Fold]:
    """Add `new_cases` to user-defined folds: to "val" where their patient already is, and otherwise to "train"."""
    extended_folds = []
    for fold in folds:
        new_val = patients.select_related_cases(new_cases, fold["val"])
        new_train = sorted(set(new_cases) - set(new_val))
        extended_folds.append({"train": [*fold["train"], *new_train], "val": [*fold["val"], *new_val]})
    return extended_folds


def _list_patients(cases: Sequence[str], patients: PatientMap) -> list[str]:
    """Return the patient IDs of `cases` in the order of their first occurrence."""
    return list(dict.fromkeys(map(patients.get_patient_id, cases)))


def _build_folds(cases: list[str], patients: PatientMap, val_patients_per_fold: Sequence[set[str]]) -> list[Fold]:
    if len(val_patients_per_fold) == 1:
        return [{"train": cases, "val": cases}]
    folds = []
    for val_patients in val_patients_per_fold:
        train = [case for case in cases if patients.get_patient_id(case) not in val_patients]
        val = [case for case in cases if patients.get_patient_id(case) in val_patients]
        folds.append({"train": train, "val": val})
    return folds


def list_fold_cases(folds: Sequence[Fold]) -> list[str]:
    """Return the sorted names of all cases in `folds`."""
    return sorted({case for fold in folds for case in (*fold["train"], *fold["val"])})


def read_folds(path: Path) -> list[Fold]:
    """Read a splits file, and raise a `DataError` unless every fold has training and validation cases."""
    folds = read_json(path)
    if not (folds and isinstance(folds, list) and all(map(_is_fold, folds))):
        fix = 'write [{"train": ["name", ...], "val": ["name", ...]}, ...] with no empty list, or delete it'
        raise DataError(ValidationIssue(path, "is not a list of folds", fix))
    return folds


def _is_fold(value: Any) -> bool:
    return isinstance(value, dict) and _is_name_list(value.get("train")) and _is_name_list(value.get("val"))


def _is_name_list(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(isinstance(name, str) for name in value)


def check_folds(path: Path, folds: Sequence[Fold], cases: Sequence[str], patients: PatientMap) -> list[ValidationIssue]:
    """Check the `folds` from `path` against the labeled `cases`: unknown cases, unused cases and patient leakage."""
    fix = f"correct or delete {path.name} under both nnUNet_raw and nnUNet_preprocessed; the next run then writes it"
    fold_cases = set(list_fold_cases(folds))
    unknown = sorted(fold_cases - set(cases))
    if unknown:
        return [ValidationIssue(path, f"names cases that are not labelled: {format_name_list(unknown)}", fix)]
    issues = []
    unused = sorted(set(cases) - fold_cases)
    if unused:
        problem = f"is user-defined, and leaves out the labelled cases {format_name_list(unused)}"
        issues.append(ValidationIssue(path, problem, "add them to its folds if they are to be used", fatal=False))
    for index, fold in enumerate(folds):
        if not fold["train"] or not fold["val"]:
            problem = f"fold {index} has only model-labelled cases to validate on, or only leaking ones to train on"
            issues.append(ValidationIssue(path, problem, fix))
        elif leaked := find_leaking_cases(fold, patients):
            problem = f"fold {index} also trains on the patient of {format_name_list(leaked)}"
            issues.append(ValidationIssue(path, problem, f"{fix}; or, {SEPARATE_PATIENTS_FIX}"))
    return issues


def find_leaking_cases(fold: Fold, patients: PatientMap) -> list[str]:
    """Return the validation cases whose patient `fold` trains on, unless it validates on exactly its training cases."""
    if set(fold["train"]) == set(fold["val"]):
        return []
    return patients.select_related_cases(fold["val"], fold["train"])
