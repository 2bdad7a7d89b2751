"""Select the unlabeled scans to import from a user's directory."""

from collections.abc import Sequence
from pathlib import Path

from nnunet_wtext.datasets.cases import Case, find_cases
from nnunet_wtext.datasets.dataset_json import DatasetJson, get_num_channels, is_ct
from nnunet_wtext.datasets.decathlon import Task
from nnunet_wtext.errors import DataError, ValidationIssue
from nnunet_wtext.io.dicom import DicomSeries
from nnunet_wtext.preprocessing.directory_importer import make_no_scans_issue


def find_unlabeled_cases(directory: Path, dataset_json: DatasetJson) -> tuple[list[Case], list[ValidationIssue]]:
    """Return the cases in `directory`, with warnings about skipped files. Raise if there is no case."""
    num_channels = get_num_channels(dataset_json)
    cases, warnings = find_cases(directory, num_channels, dataset_json["file_ending"], user_layout=True)
    if not cases:
        raise DataError(*warnings, make_no_scans_issue(directory))
    return cases, warnings


def filter_by_modality(cases: Sequence[Case], dataset_json: DatasetJson) -> tuple[list[Case], list[ValidationIssue]]:
    """Skip, with a warning, the DICOM series of another modality. An export from a PACS may mix CT and MRI."""
    is_ct_dataset = any(is_ct(name) for name in dataset_json["channel_names"].values())
    excluded_modalities = ("MR", "PT", "NM", "US") if is_ct_dataset else ("CT",)
    modalities = {case.name: case.images[0].modality for case in cases if isinstance(case.images[0], DicomSeries)}
    kept_cases = []
    warnings = []
    for case in cases:
        modality = modalities.get(case.name)
        if modality in excluded_modalities:
            message = f"skipped: it is {modality}, unlike the labeled scans"
            fix = "none needed, unless the dataset's modality is wrong"
            warnings.append(ValidationIssue(case.images[0], message, fix, fatal=False))
        else:
            kept_cases.append(case)
    return kept_cases, warnings


def collect_unlabeled_cases(task: Task, directory: Path | None) -> tuple[list[Case], list[ValidationIssue]]:
    """Return the cases in `directory` that are not in `task`, then the unlabeled cases of `task`, and warnings."""
    cases: list[Case] = []
    search_warnings: list[ValidationIssue] = []
    if directory:
        cases, search_warnings = find_unlabeled_cases(Path(directory), task.dataset_json)
        task_paths = {case.files[0].resolve() for case in task.training + task.unlabeled}
        cases = [case for case in cases if case.files[0].resolve() not in task_paths]
    cases, modality_warnings = filter_by_modality(cases + task.unlabeled, task.dataset_json)
    return cases, search_warnings + modality_warnings
