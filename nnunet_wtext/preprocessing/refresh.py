"""Bring the preprocessed labeled cases up to date with the raw dataset, whichever program preprocessed them."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from nnunet_wtext.datasets.cases import Case, read_images
from nnunet_wtext.datasets.dataset_json import DATASET_JSON, LABEL_KEYS, get_declared_labels, read_dataset_json
from nnunet_wtext.datasets.hash_cache import get_file_stats
from nnunet_wtext.datasets.label_table import select_label_entries
from nnunet_wtext.datasets.layout import REFERENCE_DIRECTORY, Dataset
from nnunet_wtext.datasets.preprocessed import list_case_names
from nnunet_wtext.errors import DataError, ValidationIssue, format_name_list
from nnunet_wtext.integration import compat
from nnunet_wtext.io.formats import WRITABLE_ENDINGS
from nnunet_wtext.io.masks import read_mask
from nnunet_wtext.io.write import write_scan
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.preprocessing.cache import PreprocessingCache
from nnunet_wtext.utils import files
from nnunet_wtext.utils.files import Json
from nnunet_wtext.utils.locks import acquire_lock

logger = logging.getLogger(__name__)

_STATE_PATH = Path(".refresh", "state.json")
"""Under the preprocessed dataset. "sources" has the file stats of each raw case when it was last examined. By data
directory, "stale" lists the cases that await preprocessing, and "labels" has the declaration of the last refresh."""


def refresh_labeled_cases(plan: Plan) -> Plan:
    """Preprocess again the cases whose raw files or declared labels have changed, and update their reference masks.

    Concurrent calls take turns, and an interrupted one is completed by the next.

    Args:
        plan: As the plans file has it, before a trainer has chosen its reader or its grid.

    Returns:
        `plan`, with the labels of the raw dataset.json if those were edited.
    """
    dataset = Dataset(plan.dataset_name)
    if not dataset.preprocessed.is_dir():
        return plan
    if any((dataset.preprocessed / plan.data_identifier).glob("*.npz")):
        _check_up_to_date(dataset, plan)
        return plan
    state_directory = dataset.preprocessed / _STATE_PATH.parent
    with ExitStack() as stack:
        try:
            state_directory.mkdir(exist_ok=True)
            stack.enter_context(acquire_lock(state_directory / "lock"))
        except OSError:  # read-only
            _check_up_to_date(dataset, plan)
            return plan
        plan = _adopt_raw_labels(dataset, plan)
        _refresh_locked(dataset, plan)
    return plan


def report_edited_masks(dataset: Dataset, file_ending: str, cases: Sequence[Case]) -> list[ValidationIssue]:
    """Return a warning for each mask of `cases` that was edited after the dataset was preprocessed."""
    sources = _read_state(dataset)["sources"]
    changed_cases = [case for case in cases if get_file_stats(case) != sources.get(case.name)]
    fix = "none needed for this package's trainers, which preprocess it again; for others, run nnUNetv2_preprocess"
    return [
        ValidationIssue(case.files[-1], "was edited after preprocessing", fix, fatal=False)
        for case in _find_edited_cases(dataset, file_ending, changed_cases)
    ]


def _refresh_locked(dataset: Dataset, plan: Plan) -> None:
    directory = dataset.preprocessed / plan.data_identifier
    state_path = dataset.preprocessed / _STATE_PATH
    state = _read_state(dataset)
    cases = _list_raw_cases(dataset, plan)
    changed_cases = [case for case in cases if get_file_stats(case) != state["sources"].get(case.name)]
    edited_cases = _find_edited_cases(dataset, plan.file_ending, changed_cases)
    _mark_stale_cases(dataset, state, changed_cases, edited_cases)
    if _has_other_classes(directory, plan, state):
        state["stale"][directory.name] = list_case_names(directory)
    if any(state["stale"].values()):
        files.write_json(state_path, state)  # the updated reference masks no longer show which were edited

    for case in edited_cases:
        _write_reference_mask(dataset, plan, case)
    state["sources"] |= {case.name: get_file_stats(case) for case in changed_cases}
    stale_names = set(state["stale"].get(directory.name, ())) & set(list_case_names(directory))
    stale_cases = [case for case in cases if case.name in stale_names]
    if unavailable_names := sorted(stale_names - {case.name for case in stale_cases}):
        problem = f"is out of date, and the raw files of {format_name_list(unavailable_names)} are not available"
        raise _make_stale_error(dataset, plan, problem)
    if stale_cases:
        logger.info("Preprocessing %s again: the raw dataset has changed.", format_name_list(sorted(stale_names)))
        PreprocessingCache(directory, plan).replace_cases(stale_cases)
    state["stale"].pop(directory.name, None)
    state["labels"][directory.name] = plan.description["labels"]
    if state != _read_state(dataset):
        files.write_json(state_path, state)


def _read_state(dataset: Dataset) -> Json:
    path = dataset.preprocessed / _STATE_PATH
    return files.read_json(path) if path.is_file() else {"sources": {}, "stale": {}, "labels": {}}


def _list_raw_cases(dataset: Dataset, plan: Plan) -> list[Case]:
    """Return the labeled cases whose raw files are all available."""
    cases = dataset.list_labeled_cases(plan.description) if dataset.has_raw else []
    return [case for case in cases if case.mask and all(path.is_file() for path in case.files)]


def _get_reference_path(dataset: Dataset, file_ending: str, case: Case) -> Path:
    return dataset.preprocessed / REFERENCE_DIRECTORY / f"{case.name}{file_ending}"


def _find_edited_cases(dataset: Dataset, file_ending: str, cases: Sequence[Case]) -> list[Case]:
    """Return the `cases` whose mask differs from the copy that preprocessing made."""
    return [
        case
        for case in cases
        if (path := _get_reference_path(dataset, file_ending, case)).is_file()
        and case.files[-1].is_file()
        and files.compute_sha256(path) != files.compute_sha256(case.files[-1])
    ]


def _mark_stale_cases(dataset: Dataset, state: Json, changed_cases: list[Case], edited_cases: list[Case]) -> None:
    """Add to "stale" of `state`, for every data directory, the edited cases and those with a newer raw file."""
    edited_names = {case.name for case in edited_cases}
    for directory in dataset.preprocessed.glob("[!.]*/"):
        stale_names = set(state["stale"].get(directory.name, ()))
        for case in changed_cases:
            labels_path = directory / f"{case.name}_seg.b2nd"
            raw_mtime = max(path.stat().st_mtime_ns for path in case.files)
            if labels_path.is_file() and (case.name in edited_names or raw_mtime > labels_path.stat().st_mtime_ns):
                stale_names.add(case.name)
        if stale_names:
            state["stale"][directory.name] = sorted(stale_names)


def _has_other_classes(directory: Path, plan: Plan, state: Json) -> bool:
    """Return whether the foreground locations in `directory` were sampled for other labels than those of `plan`."""
    names = list_case_names(directory)
    if not names or state["labels"].get(directory.name) == plan.description["labels"]:
        return False
    labels = plan.labels
    classes = labels.foreground_regions if labels.has_regions else labels.foreground_labels
    # nnU-Net samples the annotated voxels under this key, if there is an ignore label.
    annotated_keys = {(-1, *labels.all_labels)} if labels.ignore_label is not None else set()
    locations = compat.open_foreground_locations(directory)
    sampled_keys = {key for name in names for key in locations.eligible_classes(name)}
    return not annotated_keys <= sampled_keys <= {*classes, *annotated_keys}


def _adopt_raw_labels(dataset: Dataset, plan: Plan) -> Plan:
    """Copy the labels of the raw dataset.json to the preprocessed one and to `plan`, unless the raw file is older."""
    if not _has_new_raw_labels(dataset, plan):
        return plan
    raw_path = dataset.raw / DATASET_JSON
    entries = select_label_entries(read_dataset_json(raw_path))
    logger.info("Using the labels of %s, which were edited after preprocessing.", raw_path)
    description = {key: value for key, value in plan.description.items() if key not in LABEL_KEYS} | entries
    with files.write_atomically(dataset.preprocessed / DATASET_JSON) as temporary_path:
        files.write_json(temporary_path, description)
        # With equal times, a fold that has already read the old labels adopts the new ones too.
        os.utime(temporary_path, ns=(raw_path.stat().st_atime_ns, raw_path.stat().st_mtime_ns))
    return replace(plan, description=description)


def _has_new_raw_labels(dataset: Dataset, plan: Plan) -> bool:
    preprocessed_path = dataset.preprocessed / DATASET_JSON
    if not (dataset.has_raw and (dataset.raw / DATASET_JSON).is_file() and preprocessed_path.is_file()):
        return False
    raw_path = dataset.raw / DATASET_JSON
    is_older = raw_path.stat().st_mtime_ns < preprocessed_path.stat().st_mtime_ns
    return not is_older and select_label_entries(files.read_json(raw_path)) != select_label_entries(plan.description)


def _write_reference_mask(dataset: Dataset, plan: Plan, case: Case) -> None:
    """Replace the mask that validation is scored against. It gets nnU-Net's labels, on the grid of the scan."""
    path = _get_reference_path(dataset, plan.file_ending, case)
    if plan.file_ending in WRITABLE_ENDINGS:
        scan = read_images(case, plan.num_channels)[0]
        mask = read_mask(case.files[-1], reference=scan, labels=get_declared_labels(plan.description))
        if not mask.is_nnunet_readable:
            with files.write_atomically(path) as temporary_path:
                write_scan(temporary_path, mask.voxels[0], scan.affine, scan.header, for_itk=True)
            return
    files.copy_file(case.files[-1], path)


def _check_up_to_date(dataset: Dataset, plan: Plan) -> None:
    """Raise if cases that are read-only, or in nnU-Net's earlier .npz format, are stale."""
    state = _read_state(dataset)
    edited_masks = report_edited_masks(dataset, plan.file_ending, _list_raw_cases(dataset, plan))
    stale_names = [*state["stale"].get(plan.data_identifier, ()), *(issue.path.name for issue in edited_masks)]
    if stale_names:
        raise _make_stale_error(dataset, plan, f"was preprocessed before {format_name_list(stale_names)} changed")
    directory = dataset.preprocessed / plan.data_identifier
    if _has_new_raw_labels(dataset, plan) or _has_other_classes(directory, plan, state):
        raise _make_stale_error(dataset, plan, "was preprocessed for other labels than dataset.json declares")


def _make_stale_error(dataset: Dataset, plan: Plan, problem: str) -> DataError:
    fix = f"with the raw scans and write permission, run: nnUNetv2_plan_and_preprocess -d {dataset.number} --clean"
    return DataError(ValidationIssue(dataset.preprocessed / plan.data_identifier, problem, fix))
