"""Read a split: a JSON file, a directory with lists such as train.list, or the name of a paper's split."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nnunet_wtext.datasets.cases import Case
from nnunet_wtext.errors import DataError, ValidationIssue, find_duplicates, format_name_list, raise_if_fatal
from nnunet_wtext.io.formats import READABLE_ENDINGS, split_file_ending
from nnunet_wtext.utils.files import Json, read_json, read_text

PAPER_SPLITS = {path.stem: path for path in sorted(Path(__file__).resolve().with_name("paper_splits").glob("*.json"))}
"""The file of each split that ships with the package. They list patients, and may give `spacing` and `classes`."""
_LIST_SUFFIXES = (".list", ".txt")
_TRAIN_KEYS = ("train", "training")
_VAL_KEYS = ("val", "valid", "validation")
_TEST_KEYS = ("test", "testing")


class CaseSplit(NamedTuple):
    """The cases of a task, divided as a split file says."""

    train: list[Case]
    val: list[Case]
    test: list[Case]
    warnings: list[ValidationIssue]


def normalize_keys(entries: dict[str, Any]) -> dict[str, Any]:
    """Return `entries` with its keys stripped and in lower case."""
    return {key.strip().lower(): value for key, value in entries.items()}


def resolve_split(split: str | Path) -> Path:
    """Return the packaged file if `split` is the name of a paper's split, else `split`. Raise if it does not exist."""
    path = PAPER_SPLITS.get(str(split), Path(split))
    if not path.exists():
        fix = f"pass a JSON file, a directory with train.list and test.list, or one of {', '.join(PAPER_SPLITS)}"
        raise DataError(ValidationIssue(path, "does not exist", fix))
    return path


def is_published_split(path: Path) -> bool:
    """Return whether `path` is a packaged split or a directory of lists. Their entries are IDs, not case names."""
    return path in PAPER_SPLITS.values() or path.is_dir()


def find_list_files(directory: Path) -> dict[str, Path]:
    """Return the lists in `directory`, such as train.list or test.txt, by their lowercase stem."""
    keys = _TRAIN_KEYS + _VAL_KEYS + _TEST_KEYS
    paths = [path for path in sorted(directory.glob("*")) if path.suffix.lower() in _LIST_SUFFIXES]
    return {path.stem.lower(): path for path in paths if path.stem.lower() in keys}


def get_case_names(paths: Sequence[Path]) -> list[str]:
    """Return the stem of each path or, if they all share one such as mri_norm2, the name of its directory."""
    stems = [split_file_ending(path)[0] for path in paths]
    if len(paths) > 1 and len(set(stems)) == 1:
        return [path.parent.name or stem for path, stem in zip(paths, stems, strict=True)]
    return stems


def read_split_names(path: Path) -> tuple[list[str], list[str], list[str]]:
    """Return the training, validation and test entries of a split, in its order."""
    path = resolve_split(path)
    if path.is_dir():
        content = {key: read_text(list_path).splitlines() for key, list_path in find_list_files(path).items()}
    else:
        content = read_json(path)
    try:
        content = normalize_keys(content)
        subsets = [_get_entries(content, keys) for keys in (_TRAIN_KEYS, _VAL_KEYS, _TEST_KEYS)]
        if not any(subsets):
            raise TypeError("no list of names")
    except (AttributeError, TypeError) as error:
        fix = 'write {"train": ["name", ...], "test": [...]}'
        raise DataError(ValidationIssue(path, "is not a split", fix)) from error
    names = iter(_to_case_names([entry for subset in subsets for entry in subset]))
    train, val, test = ([next(names) for _ in subset] for subset in subsets)
    duplicates = find_duplicates(train + val + test)
    raise_if_fatal(ValidationIssue(path, f"names '{name}' twice", "keep one") for name in duplicates)
    return train, val, test


def _get_entries(content: Json, keys: tuple[str, ...]) -> list[str]:
    entries: list[str] = []
    for key in keys:
        value = content.get(key, [])
        if isinstance(value, str):
            raise TypeError(f"'{key}' is a string, not a list")
        entries.extend(entry.strip() for entry in value if entry.strip())
    return entries


def _to_case_names(entries: list[str]) -> list[str]:
    """Reduce the entries that are file paths to case names."""
    paths = {entry: Path(entry.replace("\\", "/")) for entry in entries if entry.lower().endswith(READABLE_ENDINGS)}
    names_by_entry = dict(zip(paths, get_case_names(list(paths.values())), strict=True))
    return [names_by_entry.get(entry, entry) for entry in entries]


def select_case_names(path: Path, entries: Sequence[str], case_names: Sequence[str]) -> list[str]:
    """Return the `case_names` that `entries` of the split at `path` stand for. Raise if an entry matches none.

    An entry may be a case's path or its first channel. In a published split, the ID patient001 stands for
    patient001_frame01 and patient001_frame12.
    """
    path = resolve_split(path)
    lists_ids = is_published_split(path)
    known_names = set(case_names)
    selected_names = []
    missing_entries = []
    for entry in entries:
        name = re.sub(r"[/\\]", "_", entry)
        matches = [spelling for spelling in (entry, name, name.removesuffix("_0000")) if spelling in known_names][:1]
        if lists_ids and not matches:
            pattern = re.compile(rf"(?<![^\W_]){re.escape(entry)}(?![^\W_])")
            matches = sorted(filter(pattern.search, known_names))
        if not matches:
            missing_entries.append(entry)
        selected_names += matches
    if missing_entries:
        problem = f"names {format_name_list([repr(entry) for entry in missing_entries])}, which the task lacks"
        fix = "add those scans with their masks" if lists_ids else "correct or remove the name"
        raise DataError(ValidationIssue(path, problem, fix))
    return selected_names


def read_split(path: Path, cases: list[Case]) -> CaseSplit:
    """Divide `cases` by the split at `path`. An unknown name is an error, and an omitted case a warning."""
    cases_by_name = {case.name: case for case in cases}
    train_names, val_names, test_names = (
        select_case_names(path, entries, list(cases_by_name)) for entries in read_split_names(path)
    )
    split_names = train_names + val_names + test_names
    raise_if_fatal(
        ValidationIssue(path, f"has two entries that match '{name}'", "keep one")
        for name in find_duplicates(split_names)
    )
    warnings = []
    omitted = [name for name in cases_by_name if name not in split_names]
    if omitted:
        problem = f"leaves out {len(omitted)} of the task's {len(cases)} cases: {format_name_list(omitted, 5)}"
        fix = "list them under train, val or test if they are to be used"
        warnings.append(ValidationIssue(path, problem, fix, fatal=False))
    return CaseSplit(
        train=[cases_by_name[name] for name in train_names],
        val=[cases_by_name[name] for name in val_names],
        test=[cases_by_name[name] for name in test_names],
        warnings=warnings,
    )
