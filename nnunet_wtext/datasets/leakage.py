"""Record the scans that a run trains on, anonymize that record, and find its patients in any dataset."""

import hmac
import os
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path

from nnunet_wtext.datasets.case_index import CaseIndex
from nnunet_wtext.datasets.dataset_json import DATASET_JSON
from nnunet_wtext.datasets.folds import SPLITS_FILE, read_folds
from nnunet_wtext.datasets.layout import IMAGES_TR, Dataset
from nnunet_wtext.datasets.provenance import LabelProvenance, TrainingProvenance
from nnunet_wtext.utils.files import read_json


def record_run(case_index: CaseIndex, labeled: Iterable[str], unlabeled: Iterable[str] = ()) -> TrainingProvenance:
    """Return the record of a run that trains on the cases with the names `labeled` and `unlabeled`."""
    run = TrainingProvenance(
        dataset=case_index.dataset.name, labelled=sorted(labeled), unlabelled=sorted(set(unlabeled)), identities=[]
    )
    related_names = set(find_leaked_cases([run], case_index.patients.cases, case_index))
    hashes = {content_hash for (_, name), content_hash in case_index.content_hashes.items() if name in related_names}
    run["identities"] = sorted(hashes - {""})
    return run


def merge_runs(first: TrainingProvenance, second: TrainingProvenance) -> TrainingProvenance:
    """Return one record of two parts of a run."""
    return TrainingProvenance(
        dataset=second["dataset"],
        labelled=sorted({*first["labelled"], *second["labelled"]}),
        unlabelled=sorted({*first["unlabelled"], *second["unlabelled"]}),
        identities=sorted({*first["identities"], *second["identities"]} - {""}),
    )


def find_leaked_cases(runs: Sequence[TrainingProvenance], cases: Sequence[str], case_index: CaseIndex) -> list[str]:
    """Return those of `cases` whose patient any of `runs` has seen. Names are compared only within one dataset."""
    seen_names: list[str] = []
    seen_hashes: list[str] = []
    for run in runs:
        if run["dataset"] == case_index.dataset.name:
            seen_names += [*run["labelled"], *run["unlabelled"]]
        identities = set(run["identities"])
        for content_hash in case_index.content_hashes.values():
            if _apply_salt(content_hash, run.get("salt")) in identities:
                seen_hashes.append(content_hash)
    return case_index.find_related_cases(cases, seen_names, seen_hashes)


def anonymize_runs(runs: Sequence[TrainingProvenance]) -> list[TrainingProvenance]:
    """Return `runs` with salted content hashes only. Salted names would not do, since a name can be guessed."""
    anonymous_runs = []
    for run in runs:
        if "salt" in run:
            anonymous_runs.append(run)
            continue
        hashes = set(run["identities"]) - {""}
        if not hashes and (case_index := _load_case_index(run["dataset"])):  # format 1, or the raw scans were absent
            hashes = set(record_run(case_index, run["labelled"], run["unlabelled"])["identities"])
        if hashes:
            salt = secrets.token_hex(16)
            identities = sorted(_apply_salt(content_hash, salt) for content_hash in hashes)
            anonymous_runs.append(
                TrainingProvenance(dataset="", labelled=[], unlabelled=[], identities=identities, salt=salt)
            )
    return anonymous_runs


def infer_runs(dataset_name: str, fold: str) -> list[TrainingProvenance]:
    """Return the runs behind a checkpoint without a record, such as nnU-Net's own, from its dataset's splits file.

    A `fold` that the file lacks, such as "all", has seen every labeled case. The result is empty if the dataset is
    not on this machine.
    """
    case_index = _load_case_index(dataset_name)
    if case_index is None:
        return []
    directories = list_split_directories(case_index.dataset)
    splits_paths = [directory / SPLITS_FILE for directory in directories if (directory / SPLITS_FILE).is_file()]
    folds = read_folds(splits_paths[0]) if splits_paths else []
    if fold.isdecimal() and int(fold) < len(folds):
        names = folds[int(fold)]["train"]
    else:
        names = [name for subset, name in case_index.content_hashes if subset == IMAGES_TR]
    return [*LabelProvenance.from_directories(directories).get_teacher_runs(names), record_run(case_index, names)]


def list_split_directories(dataset: Dataset) -> list[Path]:
    """Return the directories of `dataset` that may hold its splits file, in order of precedence."""
    return [dataset.preprocessed, dataset.raw] if dataset.has_raw else [dataset.preprocessed]


def _load_case_index(dataset_name: str) -> CaseIndex | None:
    """Return the index of a dataset that has been preprocessed on this machine, else None."""
    dataset = Dataset(dataset_name)
    if not os.environ.get("nnUNet_preprocessed") or not (dataset.preprocessed / DATASET_JSON).is_file():
        return None
    return CaseIndex.from_dataset(dataset, read_json(dataset.preprocessed / DATASET_JSON))


def _apply_salt(content_hash: str, salt: str | None) -> str:
    if salt is None:
        return content_hash
    return hmac.digest(salt.encode(), content_hash.encode(), "sha256").hex()[:32]
