from pathlib import Path

import pytest

from nnunet_wtext.datasets.cases import Case
from nnunet_wtext.datasets.decathlon import Task
from nnunet_wtext.datasets.label_budget import count_labeled_cases, describe_label_budget
from nnunet_wtext.datasets.patients import PatientMap
from nnunet_wtext.preprocessing.subsets import assign_subsets


@pytest.mark.parametrize("budget, expected", [("10%", 2), ("50%", 10), ("100%", 100)])
def test_percentage_excludes_model_labeled_cases(budget, expected):
    assert count_labeled_cases(budget, list(map(str, range(100))), model_labeled_count=80) == expected


def test_import_percentage_keeps_whole_patients_with_reference_labels():
    model_labeled_names = [f"draft_{index}" for index in range(8)]
    names = model_labeled_names + [f"{phase}_patient{patient}" for phase in ("ed", "es") for patient in range(4)]
    cases = [Case(name, (Path(f"{name}.nii"),), Path(f"{name}_mask.nii")) for name in names]
    task = Task(name="Task", dataset_json={"model_labelled": model_labeled_names}, training=cases, test=[])
    subsets = assign_subsets(task, [], PatientMap(names), split=None, keep_labels="25%")
    assert [case.name for case in subsets.labeled] == ["ed_patient0", "es_patient0"]
    assert len(subsets.unlabeled) == 14


@pytest.mark.parametrize(
    "case_count, patient_count, cases_per_patient, is_paper_split, expected",
    [
        (6, 70, 2, True, "3 patients, 5%"),
        (2, 70, 2, True, "1 patient, 1.4%"),
        (6, 70, 2, False, "3 patients, 4.3%"),
        (12, 250, 1, True, "5%"),
        (12, 250, 1, False, ""),
        (12, 10, 1, False, "100% and 2 model-labelled"),
    ],
)
def test_budget_description(case_count, patient_count, cases_per_patient, is_paper_split, expected):
    patient_ids = [str(patient) for patient in range(patient_count) for _ in range(cases_per_patient)]
    assert describe_label_budget(case_count, patient_ids, is_paper_split=is_paper_split) == expected
