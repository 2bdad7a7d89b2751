"""Infer from the paths of all cases which directories belong to one patient, and which hold a cohort."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from nnunet_wtext.datasets.groups import normalize_name
from nnunet_wtext.datasets.name_tokens import (
    COHORT_TOKENS,
    DIAGNOSIS_TOKENS,
    MAX_SCANS_PER_PATIENT,
    SUBSET_TOKENS,
    Tokens,
    has_digit,
    is_year,
    strip_scan_tokens,
    tokenize_name,
)
from nnunet_wtext.datasets.patient_names import NUM_FOLDS, PATIENT_PATTERN, get_keyword_number, is_ambiguous_keyword

_EXAM_TOKENS = {"image", "img", "im", "scan", "series", "se", "exam", "study", "accession", "acc"}
"""Tokens before a number that counts the scans of all patients."""
_Paths = Mapping[str, Tokens]
"""The components of each case's path, by case name."""


def guess_patient_directories(
    trees: Sequence[_Paths], known_patients: set[str], picture_cases: Collection[str]
) -> list[tuple[str, str]]:
    """Return (case, patient ID) for the cases that lie in a patient's directory.

    That is the first directory of a path that has siblings, and is named after no subset, cohort or kind of scan.

    Args:
        trees: For each searched directory, the components of each case's path below it, by case name.
        known_patients: IDs that an earlier call returned. Such a directory needs no siblings.
        picture_cases: The cases whose file may be one slice or photograph of many.
    """
    pairs: list[tuple[str, str]] = []
    skipped_pairs: list[tuple[str, str]] = []
    for tree in trees:
        paths = {}
        for case, parts in tree.items():
            *directories, stem = map(normalize_name, parts)
            paths[case] = (*(directory for directory in directories if not _is_scan_directory(directory)), stem)
        _search_directories(paths, picture_cases, "", pairs, skipped_pairs)
    patient_ids = known_patients | {patient_id for _, patient_id in pairs}
    return pairs + [(case, patient_id) for case, patient_id in skipped_pairs if patient_id in patient_ids]


def _search_directories(
    paths: _Paths,
    picture_cases: Collection[str],
    cohort: str,
    pairs: list[tuple[str, str]],
    skipped_pairs: list[tuple[str, str]],
) -> None:
    """Append the cases below patients' directories to `pairs`, and below those without siblings to `skipped_pairs`."""
    subtrees: dict[str, dict[str, Tokens]] = defaultdict(dict)
    for case, parts in paths.items():
        if len(parts) > 1:
            subtrees[parts[0]][case] = parts[1:]
    site_directories = _find_site_directories(subtrees, picture_cases)
    for directory, subtree in subtrees.items():
        # Cohorts may number their patients independently.
        patient_id = f"{cohort}{directory}" if directory.isdigit() else directory
        if directory in site_directories or _is_cohort_directory(directory, subtree.values(), len(subtrees)):
            _search_directories(subtree, picture_cases, f"{cohort}{directory}/", pairs, skipped_pairs)
        elif len(subtrees) == 1:
            skipped_pairs.extend((case, patient_id) for case in subtree)
            _search_directories(subtree, picture_cases, cohort, pairs, skipped_pairs)
        else:
            pairs.extend((case, patient_id) for case in subtree)


def _is_scan_directory(directory: str) -> bool:
    """Return whether `directory` is named after a subset or a kind of scan only, such as "train" or "visit2"."""
    return SUBSET_TOKENS.issuperset(strip_scan_tokens(tokenize_name(directory)))


def _is_cohort_directory(directory: str, paths: Iterable[Tokens], sibling_count: int) -> bool:
    """Return whether the name of `directory`, or the `paths` below it, show that it holds several patients."""
    if PATIENT_PATTERN.search(directory):
        return False
    tokens = [token for token in tokenize_name(directory) if token not in SUBSET_TOKENS]
    has_few_siblings = sibling_count < NUM_FOLDS
    if all(token in DIAGNOSIS_TOKENS or is_year(token) for token in tokens) and (
        has_few_siblings or not directory.isdigit()
    ):
        return True
    if tokens[0] in COHORT_TOKENS and len(tokens) <= 2:
        return True
    matches = [match for path in paths if (match := PATIENT_PATTERN.search("_".join(path)))]
    if len({get_keyword_number(match) for match in matches if not is_ambiguous_keyword(match)}) > 1:
        return True
    numbers = {get_keyword_number(match) for match in matches if has_few_siblings or match["keyword"] == "case"}
    return len(numbers) > MAX_SCANS_PER_PATIENT


def _find_site_directories(subtrees: Mapping[str, _Paths], picture_cases: Collection[str]) -> set[str]:
    """Return the directories, such as "boston" beside "london", that divide one list of patients between them.

    They are few, have no number, and hold volumes or directories whose names follow one pattern and do not recur.
    """
    if not 1 < len(subtrees) < NUM_FOLDS or any(map(has_digit, subtrees)):
        return set()
    entries_by_directory = {}
    for directory, subtree in subtrees.items():
        directory_tokens = tokenize_name(directory)
        names = {parts[0] for case, parts in subtree.items() if len(parts) > 1 or case not in picture_cases}
        entries_by_directory[directory] = {
            tuple(token for token in strip_scan_tokens(tokenize_name(name)) if token not in directory_tokens)
            for name in names
        } - {()}
    entries = [entry for directory_entries in entries_by_directory.values() for entry in directory_entries]
    patterns = {tuple("0" if has_digit(token) else token for token in entry) for entry in entries}
    has_one_pattern = len(patterns) == 1 or not any("0" in pattern for pattern in patterns)
    has_exam_names = any(_EXAM_TOKENS.intersection(entry) for entry in entries)
    if len(set(entries)) < len(entries) or has_exam_names or not has_one_pattern:
        return set()
    return {directory for directory, entries in entries_by_directory.items() if len(entries) > MAX_SCANS_PER_PATIENT}
