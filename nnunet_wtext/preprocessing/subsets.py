"""Divide the cases of a task into the labeled, unlabeled and test cases of a new dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nnunet_wtext.datasets.cases import Case
from nnunet_wtext.datasets.decathlon import Task
from nnunet_wtext.datasets.label_budget import count_labeled_cases
from nnunet_wtext.datasets.layout import IMAGES_TR, IMAGES_TS, IMAGES_UNLABELED
from nnunet_wtext.datasets.patients import PatientMap
from nnunet_wtext.datasets.provenance import LabelProvenance
from nnunet_wtext.datasets.split_file import CaseSplit, read_split
from nnunet_wtext.errors import DataError, ValidationIssue, WtextError, format_name_list
from nnunet_wtext.io.read import read_mask_source, read_scan
from nnunet_wtext.io.scan import CHECKSUM_KEY
from nnunet_wtext.io.write import compute_mask_checksum


@dataclass(frozen=True)
class Subsets:
    """The cases of a new dataset."""

    labeled: list[Case]
    unlabeled: list[Case]
    test: list[Case]
    validation_names: list[str]
    """The labeled cases that fold 0 validates on. Empty if it is drawn like the others."""
    marks: LabelProvenance
    """The marks of the labeled cases."""
    warnings: list[ValidationIssue]

    def list_cases(self) -> list[tuple[str, Case]]:
        """Return each case with the name of its image directory."""
        subsets = {IMAGES_TR: self.labeled, IMAGES_UNLABELED: self.unlabeled, IMAGES_TS: self.test}
        return [(subset, case) for subset, cases in subsets.items() for case in cases]


def assign_subsets(
    task: Task, extra_cases: list[Case], patients: PatientMap, split: Path | None, keep_labels: int | str | None
) -> Subsets:
    """Apply `split` and `keep_labels` to `task`, whose unlabeled cases are `extra_cases`. See `import_task`."""
    if split:
        case_split = read_split(Path(split), task.training)
    else:
        case_split = CaseSplit(train=task.training, val=[], test=[], warnings=[])
    kept_cases, hidden_cases = _apply_label_budget(task, case_split.train, patients, keep_labels)
    labeled_cases = kept_cases + case_split.val
    unlabeled_cases = [replace(case, mask=None) for case in hidden_cases] + extra_cases
    # The extra cases may be the task's imagesTs, whose scans are then not test cases.
    unlabeled_paths = {path.resolve() for case in unlabeled_cases for path in case.images}
    test_cases = case_split.test + [case for case in task.test if case.images[0].resolve() not in unlabeled_paths]

    marks = find_label_marks(task, labeled_cases + test_cases)
    reference_names = marks.select_reference_cases(case.name for case in test_cases if case.mask)
    model_labeled_names = [case.name for case in labeled_cases if case.name in marks.model_labeled]
    trainable_names = marks.select_trainable_cases(model_labeled_names, reference_names, patients)
    omitted_names = {case.name for case in test_cases if case.name in marks.model_labeled}
    omitted_names |= set(model_labeled_names) - set(trainable_names)
    labeled_cases = [case for case in labeled_cases if case.name not in omitted_names]
    warnings = list(case_split.warnings)
    if omitted_names:
        problem = f"skipped the model-labelled cases {format_name_list(sorted(omitted_names))}"
        fix = "none needed: a model's mask is no test reference, and must not carry a test patient into training"
        warnings.append(ValidationIssue(Path(split or task.name), problem, fix, fatal=False))

    labeled_names = {case.name for case in labeled_cases}
    return Subsets(
        labeled=labeled_cases,
        unlabeled=unlabeled_cases,
        test=[case for case in test_cases if case.name not in omitted_names],
        validation_names=marks.select_reference_cases(case.name for case in case_split.val),
        marks=replace(
            marks,
            model_labeled=marks.model_labeled & labeled_names,
            training_only=marks.training_only & labeled_names - {case.name for case in case_split.val},
        ),
        warnings=warnings,
    )


def _apply_label_budget(
    task: Task, cases: list[Case], patients: PatientMap, keep_labels: int | str | None
) -> tuple[list[Case], list[Case]]:
    """Return the training `cases` that keep their labels, and the others."""
    model_labeled: frozenset[str] = frozenset()
    if isinstance(keep_labels, str):  # a percentage takes whole patients, and counts no model-labelled case
        model_labeled = find_label_marks(task, cases).model_labeled & {case.name for case in cases}
        patient_order = list(dict.fromkeys(patients.get_patient_id(case.name) for case in cases))
        cases = sorted(
            cases,
            key=lambda case: (case.name in model_labeled, patient_order.index(patients.get_patient_id(case.name))),
        )
    patient_ids = [patients.get_patient_id(case.name) for case in cases]
    label_count = (
        len(cases) if keep_labels is None else count_labeled_cases(keep_labels, patient_ids, len(model_labeled))
    )
    if not 0 < label_count <= len(cases):
        raise WtextError(
            f"Cannot keep {label_count} labels: {task.name} has {len(cases)} training cases. Keep 1 or more of them."
        )
    return cases[:label_count], cases[label_count:]


def find_label_marks(task: Task, cases: Sequence[Case]) -> LabelProvenance:
    """Return the marks of `task`, with those of `cases` whose mask is an unchanged prediction as model-labelled."""
    marks = LabelProvenance.from_dataset_json(task.dataset_json)
    predicted_names = {case.name for case in cases if case.mask and _is_unchanged_prediction(case.mask)}
    return replace(marks, model_labeled=marks.model_labeled | predicted_names)


def _is_unchanged_prediction(mask_path: Path) -> bool:
    if read_mask_source(mask_path) is None:
        return False
    try:
        mask = read_scan(mask_path, palette_indices=True)
    except DataError:  # the import reports it
        return False
    return mask.metadata.get(CHECKSUM_KEY) == compute_mask_checksum(mask.voxels[0])
