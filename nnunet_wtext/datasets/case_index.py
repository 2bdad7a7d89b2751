"""An index of a dataset's scans and patients, and its current folds.

Both are stored with the preprocessed data, because a cluster may not have the raw dataset.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nnunet_wtext.datasets.cases import Case, find_cases, read_images
from nnunet_wtext.datasets.dataset_json import DatasetJson, get_num_channels
from nnunet_wtext.datasets.folds import (
    SPLITS_FILE,
    Fold,
    check_folds,
    extend_generated_folds,
    find_leaking_cases,
    list_fold_cases,
    make_folds,
    read_folds,
)
from nnunet_wtext.datasets.groups import GROUPS_FILE
from nnunet_wtext.datasets.hash_cache import get_case_hashes
from nnunet_wtext.datasets.layout import IMAGES_TR, IMAGES_TS, IMAGES_UNLABELED, Dataset
from nnunet_wtext.datasets.patient_links import LINKS_FILE, read_links
from nnunet_wtext.datasets.patients import PatientMap
from nnunet_wtext.datasets.provenance import LabelProvenance
from nnunet_wtext.errors import ValidationIssue, WtextError
from nnunet_wtext.io.content_hash import compute_scan_hash
from nnunet_wtext.utils import files

HASH_CACHE_FILE = "wtext_scans.json"
GENERATED_FOLDS_FILE = "wtext_folds.json"
"""The folds that the plugin wrote last. They outlive a deleted splits file, and tell it from a user-defined one."""


@dataclass(frozen=True)
class CaseIndex:
    """The content hash and the patient of every scan of a dataset."""

    dataset: Dataset
    content_hashes: dict[tuple[str, str], str]
    """By raw directory name and case name. The hash is "" for a scan that was never read."""
    patients: PatientMap

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset,
        dataset_json: DatasetJson,
        *,
        labeled_names: Sequence[str] = (),
        extra_directory: str | None = None,
    ) -> "CaseIndex":
        """Index the raw scans that exist on this machine, and take the others from the hash cache.

        Args:
            labeled_names: Names of the preprocessed labeled cases.
            extra_directory: Name of a further raw directory that is trained on.
        """
        num_channels = get_num_channels(dataset_json)
        is_preprocessed = bool(os.environ.get("nnUNet_preprocessed")) and dataset.preprocessed.is_dir()
        directory = dataset.preprocessed if is_preprocessed or not dataset.has_raw else dataset.raw
        cached_hashes = get_case_hashes(
            directory / HASH_CACHE_FILE,
            _find_raw_cases(dataset, dataset_json, extra_directory),
            lambda case: compute_scan_hash(read_images(case, num_channels)),
            save=is_preprocessed,
        )
        content_hashes: dict[tuple[str, str], str] = {}
        for key, content_hash in cached_hashes.items():
            directory_name, _, name = key.partition("/")
            content_hashes[directory_name, name] = content_hash
        # Unlabeled scans may have been preprocessed without an entry in the hash cache.
        for index_path in directory.glob("*__*/state/index"):
            directory_name = index_path.parents[1].name.rpartition("__")[2]
            content_hashes = {(directory_name, name): "" for name in files.read_json(index_path)} | content_hashes
        # If two directories have a case of the same name, the labeled one wins.
        labeled_last = sorted(content_hashes, key=lambda key: key[0] == IMAGES_TR)
        hashes_by_name = {name: content_hashes[directory_name, name] for directory_name, name in labeled_last}
        names = sorted({*labeled_names, *hashes_by_name})
        links = [link for path in _sync_file(dataset, directory / LINKS_FILE) for link in read_links(path.parent)]
        tables = _sync_file(dataset, directory / GROUPS_FILE)
        return cls(dataset, content_hashes, PatientMap(names, tables, hashes_by_name, links))

    def find_related_cases(
        self, cases: Sequence[str], names: Sequence[str], content_hashes: Sequence[str]
    ) -> list[str]:
        """Return those of `cases` whose patient has a scan with one of the `names` or `content_hashes`."""
        known_hashes = set(content_hashes) - {""}
        duplicates = [name for (_, name), content_hash in self.content_hashes.items() if content_hash in known_hashes]
        return self.patients.select_related_cases(cases, {*duplicates, *names} & set(self.patients.cases))


def _find_raw_cases(dataset: Dataset, dataset_json: DatasetJson, extra_directory: str | None) -> dict[str, Case]:
    """Return the raw cases, without their masks, by "DIRECTORY/NAME"."""
    num_channels = get_num_channels(dataset_json)
    file_ending = dataset_json["file_ending"]
    if not dataset.has_raw:
        return {}
    cases_by_key = {}
    for directory_name in dict.fromkeys([IMAGES_TR, IMAGES_UNLABELED, IMAGES_TS, extra_directory or IMAGES_UNLABELED]):
        if directory_name == IMAGES_TR:
            cases = dataset.list_labeled_cases(dataset_json)
        else:
            cases = find_cases(dataset.raw / directory_name, num_channels, file_ending).cases
        for case in cases:
            if case.images[0].is_file():
                cases_by_key[f"{directory_name}/{case.name}"] = replace(case, mask=None)
    return cases_by_key


def _sync_file(dataset: Dataset, copy_path: Path) -> list[Path]:
    """Update `copy_path` from the raw file of that name. Return a list of the raw file, else of the copy, else none."""
    if not (dataset.has_raw and (dataset.raw / copy_path.name).is_file()):
        return [copy_path] if copy_path.is_file() else []
    raw_path = dataset.raw / copy_path.name
    if not copy_path.is_file() or copy_path.read_bytes() != raw_path.read_bytes():
        with suppress(WtextError):  # the directory may be read-only
            files.copy_file(raw_path, copy_path)
    return [raw_path]


def resolve_folds(
    directories: Sequence[Path],
    cases: Sequence[str],
    patients: PatientMap,
    *,
    save: bool = False,
    marks: LabelProvenance | None = None,
) -> tuple[list[Fold], list[ValidationIssue]]:
    """Return the folds of the first splits file in `directories`, and its issues.

    Folds that the plugin generated are extended to new `cases`, and with `save` they are written to the first
    directory. User-defined folds are checked, and lose their model-labelled validation cases. `marks` defaults to
    those in the dataset.json of `directories`.
    """
    marks = marks or LabelProvenance.from_directories(directories)
    splits_path = _find_first_file(directories, SPLITS_FILE)
    generated_path = _find_first_file(directories, GENERATED_FOLDS_FILE)
    stored_folds = read_folds(splits_path) if splits_path else []
    splits_path = splits_path or directories[0] / SPLITS_FILE
    unmarked_cases = marks.select_unmarked_cases(cases)
    unmarked_folds = _remove_marked_cases(stored_folds, marks)
    generated_folds = _remove_marked_cases(read_folds(generated_path) if generated_path else [], marks)
    if stored_folds and not (
        unmarked_folds and _is_extendable(unmarked_folds, generated_folds, unmarked_cases, patients)
    ):
        folds = marks.restrict_user_folds(stored_folds, patients)
        return folds, check_folds(splits_path, folds, cases, patients)
    if not unmarked_cases:
        problem = "has only model-labelled or training-only cases, so no fold can be validated"
        return [], [ValidationIssue(directories[0], problem, "train the fold `all`", fatal=False)]

    previous_folds = [_restrict_fold(fold, unmarked_cases) for fold in unmarked_folds or generated_folds]
    if previous_folds and not any(find_leaking_cases(fold, patients) for fold in previous_folds):
        folds = extend_generated_folds(previous_folds, unmarked_cases, patients)
    else:
        folds = make_folds(unmarked_cases, patients)
    folds = marks.add_marked_cases(folds, cases, patients)
    if save:
        _save_folds(directories, folds)
    return folds, []


def _remove_marked_cases(folds: Sequence[Fold], marks: LabelProvenance) -> list[Fold]:
    return [fold for fold in marks.remove_marked_cases(folds) if fold["val"]]


def _find_first_file(directories: Sequence[Path], file_name: str) -> Path | None:
    paths = (directory / file_name for directory in directories)
    return next((path for path in paths if path.is_file()), None)


def _is_extendable(folds: list[Fold], generated_folds: list[Fold], cases: Sequence[str], patients: PatientMap) -> bool:
    """Return whether `folds` name only `cases`, and are those that the plugin would generate for their names."""
    fold_cases = list_fold_cases(folds)
    if not set(fold_cases) <= set(cases):
        return False
    if folds == make_folds(fold_cases, patients):
        return True
    return bool(generated_folds) and folds == extend_generated_folds(generated_folds, fold_cases, patients)


def _restrict_fold(fold: Fold, cases: Sequence[str]) -> Fold:
    return {subset: [name for name in names if name in cases] for subset, names in fold.items()}


def _save_folds(directories: Sequence[Path], folds: list[Fold]) -> None:
    # nnU-Net's planner requires the raw copy, if there is one, to be equal.
    copies = [directory / SPLITS_FILE for directory in directories[1:] if (directory / SPLITS_FILE).is_file()]
    for path in (*copies, directories[0] / SPLITS_FILE, directories[0] / GENERATED_FOLDS_FILE):
        if not path.is_file() or files.read_json(path) != folds:
            with suppress(WtextError):  # if the directory is read-only, every run derives the same folds
                files.write_json(path, folds)
