"""Validate a raw nnU-Net dataset and report all of its issues at once."""

import os
from collections.abc import Sequence

from nnunet_wtext.datasets.case_index import resolve_folds
from nnunet_wtext.datasets.cases import Case, find_cases, list_scans
from nnunet_wtext.datasets.dataset_json import DATASET_JSON, DatasetJson, get_num_channels, read_dataset_json
from nnunet_wtext.datasets.folds import SPLITS_FILE, Fold, read_folds
from nnunet_wtext.datasets.layout import IMAGES_TR, IMAGES_TS, IMAGES_UNLABELED, Dataset
from nnunet_wtext.datasets.patient_links import read_links
from nnunet_wtext.datasets.patients import PatientMap
from nnunet_wtext.errors import DataError, ValidationIssue
from nnunet_wtext.io.formats import READABLE_ENDINGS, split_file_ending
from nnunet_wtext.preprocessing.inspection import collect_issues, group_by_patient, inspect_case
from nnunet_wtext.preprocessing.reader_checks import ReaderChecker
from nnunet_wtext.preprocessing.refresh import report_edited_masks
from nnunet_wtext.utils.runtime import map_scans

SubsetCase = tuple[str, Case]
"""A case and its subset, which is the name of its image directory: imagesTr, imagesUnlabeled or imagesTs."""


def list_dataset_cases(dataset: Dataset, dataset_json: DatasetJson) -> tuple[list[SubsetCase], list[ValidationIssue]]:
    """List the labeled, unlabeled and test cases of `dataset`, with warnings about skipped files."""
    cases = [(IMAGES_TR, case) for case in dataset.list_labeled_cases(dataset_json)]
    warnings: list[ValidationIssue] = []
    for subset in (IMAGES_UNLABELED, IMAGES_TS):
        result = find_cases(dataset.raw / subset, get_num_channels(dataset_json), dataset_json["file_ending"])
        cases += [(subset, case) for case in result.cases]
        warnings += result.warnings
    return cases, warnings


def check_dataset(id_or_name: int | str) -> list[ValidationIssue]:
    """Return every issue of the labeled, unlabeled and test scans of a dataset.

    A dataset with no fatal issue can be planned and trained on.
    """
    dataset = Dataset.find(id_or_name)
    dataset_json_path = dataset.raw / DATASET_JSON
    try:
        dataset_json = read_dataset_json(dataset_json_path)
    except DataError as error:
        return list(error.findings)
    if dataset_json["file_ending"].lower() not in READABLE_ENDINGS:
        message = f"has file_ending '{dataset_json['file_ending']}', a format that cannot be checked"
        fix = "correct file_ending, or use nnU-Net's --verify_dataset_integrity"
        return [ValidationIssue(dataset_json_path, message, fix)]

    cases, issues = list_dataset_cases(dataset, dataset_json)
    reader_checker = ReaderChecker(dataset_json, dataset_json_path)
    inspections = map_scans(
        lambda subset_case: inspect_case(*subset_case, dataset_json, reader_checker.record_case, is_stored=True),
        cases,
        "Checking",
    )
    links = read_links(dataset.raw)
    try:
        patients = group_by_patient(inspections, dataset.find_groups_tables(), links)
    except DataError as error:
        issues += error.findings
        patients = group_by_patient(inspections, groups_tables=(), links=links)

    labeled_cases = [case for subset, case in cases if subset == IMAGES_TR]
    issues += collect_issues(inspections, patients, dataset_json, dataset_json_path)
    issues += reader_checker.find_issues(inspections)
    issues += _check_layout(dataset, dataset_json, labeled_cases)
    issues += _check_folds(dataset, [case.name for case in labeled_cases], patients)
    if os.environ.get("nnUNet_preprocessed"):
        issues += report_edited_masks(dataset, dataset_json["file_ending"], labeled_cases)
    return issues


def _check_layout(dataset: Dataset, dataset_json: DatasetJson, labeled_cases: Sequence[Case]) -> list[ValidationIssue]:
    """Check numTraining, the file names in imagesTr, and that each mask in labelsTr has an image."""
    issues = []
    if dataset_json["numTraining"] != len(labeled_cases) or not labeled_cases:
        message = f"has numTraining {dataset_json['numTraining']}, but there are {len(labeled_cases)} labeled cases"
        fix = f"correct numTraining, or the files in {IMAGES_TR}"
        issues.append(ValidationIssue(dataset.raw / DATASET_JSON, message, fix))
    if "dataset" in dataset_json:  # it lists its files explicitly, so their names are free
        return issues

    file_ending = dataset_json["file_ending"]
    used_paths = {path for case in labeled_cases for path in case.images}
    unused_paths = set((dataset.raw / IMAGES_TR).glob("*")) - used_paths
    for path in sorted(unused_paths):
        is_visible_image = split_file_ending(path)[1] in READABLE_ENDINGS and not path.name.startswith(".")
        if path.name.endswith(file_ending) or is_visible_image:
            fix = f"rename it as CASE_0000{file_ending}, in that format, or remove it"
            issues.append(ValidationIssue(path, "is not named as nnU-Net requires", fix))

    labeled_names = {case.name for case in labeled_cases}
    for path in list_scans(dataset.raw / "labelsTr", file_ending).scans:
        if split_file_ending(path)[0] not in labeled_names:
            fix = "add the image or remove the mask"
            issues.append(ValidationIssue(path, f"has no image in {IMAGES_TR}", fix, fatal=False))
    return issues


def _check_folds(dataset: Dataset, labeled_names: Sequence[str], patients: PatientMap) -> list[ValidationIssue]:
    """Check the folds, and that the raw and the preprocessed splits files agree."""
    directories = [dataset.raw]
    if os.environ.get("nnUNet_preprocessed"):
        directories.insert(0, dataset.preprocessed)
    splits_paths = [directory / SPLITS_FILE for directory in directories]
    issues: list[ValidationIssue] = []
    try:
        if labeled_names:
            _, issues = resolve_folds(directories, labeled_names, patients)
        stored_folds = [read_folds(path) for path in splits_paths if path.is_file()]
    except DataError as error:
        return list(error.findings)

    if len(stored_folds) == 2:
        preprocessed_folds, raw_folds = stored_folds
        if _to_name_sets(preprocessed_folds[: len(raw_folds)]) != _to_name_sets(raw_folds):
            message = "differs from the one under nnUNet_preprocessed, which stops nnU-Net's planner"
            issues.append(ValidationIssue(dataset.raw / SPLITS_FILE, message, "copy the correct file over the other"))
    return issues


def _to_name_sets(folds: Sequence[Fold]) -> list[tuple[set[str], set[str]]]:
    return [(set(fold["train"]), set(fold["val"])) for fold in folds]
