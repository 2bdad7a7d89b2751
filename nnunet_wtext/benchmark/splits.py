"""Divide a benchmark's labeled cases, by patient, into cross-validation folds or a training and a test set."""

import logging
import os
from itertools import chain
from pathlib import Path

import numpy as np

from nnunet_wtext.benchmark.grid import Grid
from nnunet_wtext.datasets.case_index import resolve_folds
from nnunet_wtext.datasets.cases import Case
from nnunet_wtext.datasets.decathlon import Task
from nnunet_wtext.datasets.folds import Fold
from nnunet_wtext.datasets.layout import Dataset
from nnunet_wtext.datasets.patients import PatientMap
from nnunet_wtext.datasets.provenance import LabelProvenance
from nnunet_wtext.datasets.split_file import is_published_split, read_split, resolve_split
from nnunet_wtext.errors import WtextError, log_issues, raise_if_fatal
from nnunet_wtext.preprocessing.tasks import is_nnunet_dataset
from nnunet_wtext.utils import files

logger = logging.getLogger(__name__)

SPLIT_FILE = "split.json"
MIN_PATIENTS_FOR_TEST_SET = 25
"""Below this, a fifth of the patients are too few to test on."""
BenchmarkSplit = dict[str, list[str]]
"""Case names under "train", in the order in which label budgets take them, and under "test"."""


def select_folds(grid: Grid, case_names: list[str], patients: PatientMap, marks: LabelProvenance) -> list[Fold]:
    """Return the dataset's own folds if the benchmark is cross-validated, else an empty list."""
    if grid.split or grid.labels or (grid.task / SPLIT_FILE).is_file():
        return []
    patient_count = patients.count_patients(marks.select_reference_cases(case_names))
    if not is_nnunet_dataset(grid.task) or patient_count >= MIN_PATIENTS_FOR_TEST_SET:
        return []
    directories = [grid.task]
    if os.environ.get("nnUNet_preprocessed"):
        directories.insert(0, Dataset(grid.task.name).preprocessed)
    folds, issues = resolve_folds(directories, case_names, patients, marks=marks)
    raise_if_fatal(issues)
    validation_names = marks.select_unmarked_cases(name for fold in folds for name in fold["val"])
    if sorted(validation_names) != sorted(marks.select_unmarked_cases(case_names)) or len(folds) < 2:
        raise WtextError(
            f"The folds of {grid.task} do not hold out each patient exactly once for validation, "
            "apart from model-labelled cases. Set `split`."
        )
    return folds


def select_split(
    grid: Grid, task: Task, unlabeled_cases: list[Case], patients: PatientMap, marks: LabelProvenance
) -> BenchmarkSplit:
    """Return the split of `grid.split`, else of the task, else of an earlier run. Without any, draw one.

    No model-labelled case is a test case, and none is trained on if it or its teacher involves a test patient.
    """
    existing_paths = [path for path in (grid.task / SPLIT_FILE, grid.out / SPLIT_FILE) if path.is_file()]
    path = grid.split or task.split or next(iter(existing_paths), None)
    if path:
        train_names, test_names = _load_split(path, task.training, saved_path=grid.out / SPLIT_FILE)
    else:
        train_names, test_names = _draw_split(task.training, unlabeled_cases, patients, marks)
    reference_names = marks.select_reference_cases(test_names)
    if len(reference_names) < len(test_names):
        logger.warning(
            "%d test case(s) of %s are model-labelled, and are not used.", len(test_names) - len(reference_names), path
        )
    model_labeled_names = [name for name in train_names if name in marks.model_labeled]
    train_names = marks.select_reference_cases(train_names)
    train_names += marks.select_trainable_cases(model_labeled_names, reference_names, patients)
    if not train_names or not reference_names:
        raise WtextError(
            f"{path or grid.task} gives {len(train_names)} training and {len(reference_names)} test cases. "
            "A benchmark needs at least one of each, and does not test on model-labelled cases."
        )
    return {"train": train_names, "test": reference_names}


def _load_split(path: Path, cases: list[Case], saved_path: Path) -> tuple[list[str], list[str]]:
    """Return the training and test names of a split file.

    Its validation cases follow the training cases, since a benchmark tunes nothing. Those of a published split are
    omitted, as in the papers.
    """
    train_cases, validation_cases, test_cases, warnings = read_split(path, cases)
    log_issues(warnings)
    train_names = [case.name for case in train_cases]
    saved_split = files.read_json(saved_path) if saved_path.is_file() else {}
    # A benchmark that was started under format 1 omits the validation cases too.
    if not is_published_split(resolve_split(path)) and saved_split.get("train") != train_names:
        train_names += [case.name for case in validation_cases]
    return train_names, [case.name for case in test_cases]


def _draw_split(
    labeled_cases: list[Case], unlabeled_cases: list[Case], patients: PatientMap, marks: LabelProvenance
) -> tuple[list[str], list[str]]:
    """Draw a fifth of the patients with reference labels as the test set. Return the training and test names."""
    labeled_names = sorted(case.name for case in labeled_cases)
    names_by_patient: dict[str, list[str]] = {}
    for name in marks.select_reference_cases(labeled_names):
        names_by_patient.setdefault(patients.get_patient_id(name), []).append(name)
    patient_ids = list(names_by_patient)
    patient_ids = [patient_ids[index] for index in np.random.default_rng(0).permutation(len(patient_ids))]
    # A test patient must have no unlabeled scan, and a scan from `rank` is for training, so such patients come last.
    unlabeled_ids = {patients.get_patient_id(case.name) for case in unlabeled_cases}
    ranked_ids = {patients.get_patient_id(name) for name in labeled_names if name in marks.training_only}
    patient_ids.sort(key=lambda patient_id: (patient_id in unlabeled_ids, patient_id in ranked_ids))
    name_groups = [names_by_patient[patient_id] for patient_id in patient_ids]
    test_patient_count = max(1, round(len(patient_ids) / 5))
    train_names = list(chain.from_iterable(name_groups[test_patient_count:]))
    train_names += [name for name in labeled_names if name in marks.model_labeled]
    return train_names, list(chain.from_iterable(name_groups[:test_patient_count]))
