"""Add masks to unlabeled scans. Raw files, dataset.json, folds and preprocessed cases change in one transaction."""

import filecmp
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nnunet_wtext.datasets import transaction
from nnunet_wtext.datasets.case_index import GENERATED_FOLDS_FILE, CaseIndex, resolve_folds
from nnunet_wtext.datasets.cases import Case, list_scans, read_images, report_skipped_files
from nnunet_wtext.datasets.dataset_json import (
    DATASET_JSON,
    DatasetJson,
    get_declared_labels,
    get_num_channels,
    read_dataset_json,
)
from nnunet_wtext.datasets.folds import SPLITS_FILE, Fold, extend_generated_folds, extend_user_folds, make_folds
from nnunet_wtext.datasets.layout import IMAGES_TR, IMAGES_UNLABELED, REFERENCE_DIRECTORY, Dataset, find_labeled_cases
from nnunet_wtext.datasets.pairing import is_mask_of, match_masks_to_cases
from nnunet_wtext.datasets.patients import PatientMap
from nnunet_wtext.datasets.preprocessed import list_case_names
from nnunet_wtext.datasets.provenance import LabelProvenance
from nnunet_wtext.errors import DataError, ValidationIssue, WtextError, raise_if_fatal
from nnunet_wtext.integration import compat
from nnunet_wtext.io.formats import COMMON_FORMAT_NAMES, WRITABLE_ENDINGS, split_file_ending
from nnunet_wtext.io.geometry import IDENTITY, ReferenceOrientation
from nnunet_wtext.io.label_table import LabelTable
from nnunet_wtext.io.masks import read_mask
from nnunet_wtext.io.reader_geometry import ReaderGeometry
from nnunet_wtext.io.scan import CHECKSUM_KEY, Scan
from nnunet_wtext.io.write import compute_mask_checksum
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.preprocessing.cache import STATE_DIRECTORY, PreprocessingCache
from nnunet_wtext.preprocessing.checks import list_dataset_cases
from nnunet_wtext.preprocessing.conversion import write_case
from nnunet_wtext.preprocessing.inspection import inspect_case
from nnunet_wtext.utils import files
from nnunet_wtext.utils.runtime import map_scans

DRAFTS_JSON = "drafts.json"
"""Stored beside the draft masks. It holds their checksums, which an editor would drop from a mask's header."""
MAX_ORIENTATION_SAMPLE_CASES = 20


@dataclass(frozen=True)
class AddLabelsResult:
    """The result of `add_labels`."""

    dataset: Dataset
    cases: list[str]
    """The names of the added cases."""
    labelled: int
    """The number of labeled cases, including the added ones."""
    folds: int
    """The number of folds, or 0 if no case was added."""
    warnings: list[ValidationIssue]


def add_labels(
    id_or_name: int | str, masks: Path, *, unchanged: bool = False, validate: bool = False
) -> AddLabelsResult:
    """Turn the unlabeled scans that have a mask in the directory `masks` into labeled cases.

    On an error, no case is added. Earlier models have seen the scans unlabeled, so they are only trained on, except in
    the fold that validates on their patient.

    Args:
        id_or_name: The ID or name of the dataset.
        masks: A directory of masks that are named after their scans.
        unchanged: Also add draft masks that were not corrected, and record them as model-labelled.
        validate: Also validate on new patients. This is implied while the folds have only one patient.
    """
    dataset = Dataset.find(id_or_name)
    if not dataset.has_raw:
        raise WtextError(f"{dataset.name} is not under nnUNet_raw. Run `wtext add` where the raw scans are.")
    directories = [dataset.raw]
    has_preprocessed = bool(os.environ.get("nnUNet_preprocessed")) and (dataset.preprocessed / DATASET_JSON).is_file()
    if has_preprocessed:
        directories.append(dataset.preprocessed)

    with transaction.lock_dataset(dataset.raw, timeout=0):
        dataset_json = read_dataset_json(dataset.raw / DATASET_JSON)
        _check_dataset_is_extendable(dataset, dataset_json)
        new_cases, model_labeled_names, warnings = _find_new_cases(dataset, dataset_json, Path(masks), unchanged)
        old_cases = dataset.list_labeled_cases(dataset_json)
        if not new_cases:
            return AddLabelsResult(dataset, cases=[], labelled=len(old_cases), folds=0, warnings=warnings)

        old_names = [case.name for case in old_cases]
        new_names = [case.name for case in new_cases]
        num_labeled = len(old_cases) + len(new_cases)
        patients = CaseIndex.from_dataset(dataset, dataset_json, labeled_names=old_names).patients
        marks = LabelProvenance.from_dataset_json(dataset_json)
        can_validate = patients.count_patients(marks.select_unmarked_cases(old_names)) > 1
        marks = replace(
            marks,
            model_labeled=marks.model_labeled.union(model_labeled_names),
            training_only=marks.training_only.union(
                new_names if can_validate and not validate else model_labeled_names
            ),
        )
        dataset_json |= {"numTraining": num_labeled, **marks.to_json()}
        try:
            for directory in directories:
                files.remove_path(directory / transaction.STAGING_DIRECTORY)
                files.write_json(directory / transaction.STAGING_DIRECTORY / DATASET_JSON, dataset_json)
            moves = _stage_raw(dataset, dataset_json, old_cases, new_cases)
            folds = _stage_folds(directories, old_names, new_names, patients, marks)
            if has_preprocessed:
                _stage_preprocessed(dataset, dataset_json)
        except BaseException:
            for directory in directories:
                files.remove_path(directory / transaction.STAGING_DIRECTORY)
            raise
        transaction.commit_transaction(dataset.raw, directories[1:], moves)
    return AddLabelsResult(dataset, cases=new_names, labelled=num_labeled, folds=len(folds), warnings=warnings)


def _check_dataset_is_extendable(dataset: Dataset, dataset_json: DatasetJson) -> None:
    file_ending = dataset_json["file_ending"]
    if file_ending not in WRITABLE_ENDINGS:
        raise WtextError(
            f"{dataset.name} has file_ending '{file_ending}', which cannot be written. Add the cases manually."
        )
    if "dataset" in dataset_json:
        raise WtextError(
            f"{dataset.name} lists its files under the key 'dataset' of {DATASET_JSON}. Add the cases there manually."
        )


def _find_new_cases(
    dataset: Dataset, dataset_json: DatasetJson, mask_directory: Path, include_unchanged: bool
) -> tuple[list[Case], list[str], list[ValidationIssue]]:
    """Match the masks in `mask_directory` to the unlabeled cases.

    Returns:
        The cases to add, the names of those whose mask is an unchanged draft, and warnings.
    """
    mask_paths, skipped_paths = list_scans(mask_directory, dataset_json["file_ending"], recursive=True)
    if not mask_paths:
        fix = f"pass a directory of {COMMON_FORMAT_NAMES} files that are named after their scans"
        raise DataError(ValidationIssue(mask_directory, "holds no masks", fix))
    dataset_cases, _ = list_dataset_cases(dataset, dataset_json)
    candidates = [(subset, case) for subset, case in dataset_cases if subset in (IMAGES_TR, IMAGES_UNLABELED)]
    drafts_path = mask_directory / DRAFTS_JSON
    draft_checksums = files.read_json(drafts_path)["checksums"] if drafts_path.is_file() else {}
    labels = get_declared_labels(dataset_json)
    mask_paths = [path for path in mask_paths if not _is_superseded(path, mask_paths, draft_checksums, labels)]
    cases_without_masks = [replace(case, mask=None) for _, case in candidates]
    matched_cases = match_masks_to_cases(cases_without_masks, mask_paths, mask_directory)

    new_cases: list[Case] = []
    model_labeled_names: list[str] = []
    warnings = report_skipped_files(mask_directory, [path for path in skipped_paths if path.name != DRAFTS_JSON])
    for (subset, existing_case), case in zip(candidates, matched_cases, strict=True):
        if not case.mask:
            continue
        scan = read_images(case, get_num_channels(dataset_json))[0]
        mask = read_mask(case.mask, reference=scan, labels=labels)
        checksum = compute_mask_checksum(mask.voxels[0])
        if subset == IMAGES_TR and existing_case.mask:
            existing_mask = read_mask(existing_case.mask, reference=scan, labels=labels)
            if compute_mask_checksum(existing_mask.voxels[0]) == checksum:
                message = f"skipped: {case.name} is already labeled with this mask"
                fix = "none needed"
            else:
                message = f"skipped: {case.name} is already labeled with another mask"
                fix = f"edit {existing_case.mask}, which has the values under 'labels' in {DATASET_JSON}"
            warnings.append(ValidationIssue(case.mask, message, fix, fatal=False))
        elif checksum in (draft_checksums.get(case.name), mask.metadata.get(CHECKSUM_KEY)):
            if include_unchanged:
                new_cases.append(case)
                model_labeled_names.append(case.name)
                message = "is the model's draft, unchanged, so it is recorded as model-labelled"
                fix = "none needed"
            else:
                message = "is the model's draft, unchanged, so it was not added"
                fix = "correct it or, if it needs no correction, run again with --unchanged"
            warnings.append(ValidationIssue(case.mask, message, fix, fatal=False))
        else:
            new_cases.append(case)
    return new_cases, model_labeled_names, warnings


def _is_superseded(
    mask_path: Path, mask_paths: Sequence[Path], draft_checksums: dict[str, str], labels: LabelTable
) -> bool:
    """Return whether `mask_path` is an unchanged draft of a case that has a second mask.

    An editor may save the corrected mask beside the draft, as 3D Slicer does with NAME.seg.nrrd.
    """
    name, _ = split_file_ending(mask_path)
    if name not in draft_checksums:
        return False
    if not any(path != mask_path and is_mask_of(path, name) for path in mask_paths):
        return False
    return compute_mask_checksum(read_mask(mask_path, labels=labels).voxels[0]) == draft_checksums[name]


def _stage_raw(
    dataset: Dataset, dataset_json: DatasetJson, old_cases: list[Case], new_cases: list[Case]
) -> list[tuple[Path, Path]]:
    """Stage `new_cases` in nnU-Net's raw format. Return the (source, destination) of each of their image files."""
    staging_directory = dataset.raw / transaction.STAGING_DIRECTORY
    reader_geometry = ReaderGeometry(dataset_json.get("overwrite_image_reader_writer", ""))
    reference = None
    if not reader_geometry.orientation_code:
        # This reader does not reorient, so the new cases must be stored in the orientation of the old ones.
        num_channels = get_num_channels(dataset_json)
        sample_cases = old_cases[:MAX_ORIENTATION_SAMPLE_CASES]
        orientations = [read_images(case, num_channels)[0].orientation for case in sample_cases]
        reference = ReferenceOrientation.from_mean(orientations)

    def stage_case(subset: str, case: Case, scans: list[Scan], mask: Scan | None) -> None:
        if reference and mask and scans[0].header.placed:
            permutation = reference.find_axis_permutation(scans[0].orientation)
            if (permutation != IDENTITY).any():
                scans = [replace(scan.permute_axes(permutation), is_nnunet_readable=False) for scan in scans]
                mask = replace(mask.permute_axes(permutation), is_nnunet_readable=False)
        write_case(staging_directory, dataset_json["file_ending"], subset, case, scans, mask)

    inspections = map_scans(lambda case: inspect_case(IMAGES_TR, case, dataset_json, stage_case), new_cases, "Checking")
    raise_if_fatal(issue for inspection in inspections for issue in inspection.issues)

    moves = []
    for case in new_cases:
        for image_path in case.images:
            staged_path = staging_directory / IMAGES_TR / image_path.name
            is_identical = staged_path.is_file() and filecmp.cmp(staged_path, image_path, shallow=False)
            subdirectory = IMAGES_TR if is_identical else "originals"
            moves.append((image_path, dataset.raw / subdirectory / image_path.name))
    return moves


def _stage_folds(
    directories: list[Path], old_names: list[str], new_names: list[str], patients: PatientMap, marks: LabelProvenance
) -> list[Fold]:
    """Stage the extended folds in `directories`: the raw one, then the preprocessed one if it exists."""
    old_folds, issues = resolve_folds(directories[::-1], old_names, patients)
    raise_if_fatal(issues)

    names = [*old_names, *new_names]
    drawn_names = marks.select_unmarked_cases(old_names)
    drawn_folds = marks.remove_marked_cases(old_folds)
    if drawn_folds in (extend_generated_folds(drawn_folds, drawn_names, patients), make_folds(drawn_names, patients)):
        # The folds were generated by this package.
        folds = extend_generated_folds(drawn_folds, marks.select_unmarked_cases(names), patients)
        folds = marks.add_marked_cases(folds, names, patients)
        file_names = [SPLITS_FILE, GENERATED_FOLDS_FILE]
    else:
        folds = extend_user_folds(old_folds, marks.select_unmarked_cases(new_names), patients)
        folds = marks.add_marked_cases(folds, new_names, patients)
        file_names = [SPLITS_FILE]
    if not folds:  # a model labeled every case
        return []
    for directory in directories:
        for file_name in file_names:
            files.write_json(directory / transaction.STAGING_DIRECTORY / file_name, folds)
    return folds


def _stage_preprocessed(dataset: Dataset, dataset_json: DatasetJson) -> None:
    """Preprocess the staged cases for each configuration, of each plans file, that has preprocessed data."""
    staging_directory = dataset.preprocessed / transaction.STAGING_DIRECTORY
    cases = find_labeled_cases(dataset.raw / transaction.STAGING_DIRECTORY, dataset_json)
    for path in sorted(dataset.preprocessed.glob("*.json")):
        plans = files.read_json(path)
        if not isinstance(plans, dict):
            continue
        for name, configuration in plans.get("configurations", {}).items():
            staged_data = staging_directory / configuration.get("data_identifier", "")
            existing_data = dataset.preprocessed / staged_data.name
            if staged_data.exists() or not existing_data.is_dir():
                continue
            plan = Plan.from_plans(plans, name, dataset_json)
            PreprocessingCache(staged_data, plan).update_cases(cases)
            files.remove_path(staged_data / STATE_DIRECTORY)
            stems = [existing_data / case_name for case_name in list_case_names(existing_data)]
            stems += [staged_data / case_name for case_name in list_case_names(staged_data)]
            compat.write_foreground_locations(staged_data, stems, plan.labels)
    for case in cases:
        mask_path = case.files[-1]
        files.copy_file(mask_path, staging_directory / REFERENCE_DIRECTORY / mask_path.name)
