"""Infer from a whole list of case names which cases belong to the same patient.

If the names are ambiguous, the interpretation with fewer patients is chosen, because it cannot cause leakage.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nnunet_wtext.datasets.name_tokens import (
    COHORT_TOKENS,
    MAX_SCANS_PER_PATIENT,
    Tokens,
    has_digit,
    is_long_id,
    is_year,
    strip_scan_tokens,
    tokenize_name,
)

NUM_FOLDS = 5
"""nnU-Net's number of folds, and so the number of patients that a full cross-validation needs."""
MIN_PATIENTS_PER_COHORT = 3
"""A value that spans this many patients is not explained by one misspelling."""

PATIENT_PATTERN = re.compile(
    r"(?<![a-z0-9])(?:(?P<bids_prefix>sub)-(?P<bids_label>[a-z0-9]+)"
    r"|(?P<keyword>patient|pat|pt|p|pid|subject|subj|sub|participant|volunteer|case|mouse|rat|animal)"
    r"(?:[-_ ]?(?:id|no|nr))?[-_ ]?(?P<number>\d+)(?!\d|[a-z]+\d+[a-z]))"
)
_ARCHIVE_ID_PATTERN = re.compile(
    r"(?<![a-z0-9])(?:tcga[-_][a-z0-9]{2}[-_][a-z0-9]{4}|\d{3}_s_\d{4}|(?:chu[mpsv]|hgj|hmr|mda)-?\d{3})(?![a-z0-9])"
)
"""The patient IDs of TCGA, ADNI and HECKTOR, which start with the code of a site."""
_AMBIGUOUS_KEYWORDS = ("p", "case")
_KEYWORD_SYNONYMS = {"pat": "patient", "pt": "patient", "subj": "subject"}


class PatientGuess(NamedTuple):
    """The patient that a case name suggests."""

    patient_id: str
    is_certain: bool
    """The name has a keyword such as "patient", before a number that differs between names."""


def guess_patients(names: Sequence[str]) -> dict[str, PatientGuess]:
    """Return a guess for each of `names`, which must be in lower case."""
    guesses = _guess_by_keyword(names)
    for name in names:
        if match := _ARCHIVE_ID_PATTERN.search(name):
            guesses[name] = PatientGuess(match[0].replace("-", "_"), is_certain=True)
    tokens_by_name = _remove_scan_tokens({name: tokenize_name(name) for name in names if name not in guesses})
    scan_counts = Counter(tokens_by_name.values())
    prefixes = _find_patient_prefixes(sorted(scan_counts), scan_counts, depth=0)
    prefixes |= _find_recurring_ids(prefixes)
    for name, tokens in tokens_by_name.items():
        guesses[name] = PatientGuess("_".join(prefixes[tokens]) or name, is_certain=False)
    return guesses


def _guess_by_keyword(names: Sequence[str]) -> dict[str, PatientGuess]:
    """Return guesses for the names that have a keyword and a number, such as "patient012" or "sub-a3"."""
    matches = _select_keyword_matches(names)
    number_counts = Counter(map(get_keyword_number, matches.values()))
    guesses = {}
    for name, match in matches.items():
        number = get_keyword_number(match)
        if is_ambiguous_keyword(match) and is_year(number) and number_counts[number] > MAX_SCANS_PER_PATIENT:
            continue
        keyword = match["bids_prefix"] or match["keyword"]
        is_certain = len(number_counts) > 1 or not is_ambiguous_keyword(match)
        guesses[name] = PatientGuess(f"{_KEYWORD_SYNONYMS.get(keyword, keyword)}{number}", is_certain)
    return guesses


def get_keyword_number(match: re.Match[str]) -> str:
    """Return the number or the BIDS label in a `match` of `PATIENT_PATTERN`, without leading zeros."""
    return (match["bids_label"] or match["number"]).lstrip("0") or "0"


def is_ambiguous_keyword(match: re.Match[str]) -> bool:
    """Return whether the keyword in a `match` of `PATIENT_PATTERN` may number something other than patients."""
    return match["keyword"] in _AMBIGUOUS_KEYWORDS


def _select_keyword_matches(names: Sequence[str]) -> dict[str, re.Match[str]]:
    """Return the keyword and number that identify the patient, for the names that have them."""
    clear_matches = {}
    first_matches = {}
    last_matches = {}
    for name in names:
        matches = list(PATIENT_PATTERN.finditer(name))
        if clear_match := next((match for match in matches if not is_ambiguous_keyword(match)), None):
            clear_matches[name] = clear_match
        elif matches:
            first_matches[name] = matches[0]
            last_matches[name] = matches[-1]
    first_count = len(set(map(get_keyword_number, first_matches.values())))
    last_count = len(set(map(get_keyword_number, last_matches.values())))
    is_running_index = 1 < last_count < first_count == len(first_matches)  # case10_p1, case11_p1, case12_p2, ...
    ambiguous_matches = last_matches if is_running_index else first_matches
    part_names = _find_part_names(ambiguous_matches)
    return clear_matches | {name: match for name, match in ambiguous_matches.items() if name not in part_names}


def _find_part_names(matches: Mapping[str, re.Match[str]]) -> set[str]:
    """Return the names whose ambiguous keyword numbers the parts of a patient that precedes it, as in "s01_p1".

    The patient is the number with more digits, or else with more values.
    """
    numbers_by_prefix: dict[Tokens, set[str]] = defaultdict(set)
    names = set()
    for name, match in matches.items():
        prefix = strip_scan_tokens(tokenize_name(name[: match.start()]))
        if prefix and prefix[-1].isdigit() and not is_year(prefix[-1]) and COHORT_TOKENS.isdisjoint(prefix[-2:]):
            numbers_by_prefix[prefix].add(match["number"])
            names.add(name)
    if len(numbers_by_prefix) < 2:
        return set()
    numbers = set().union(*numbers_by_prefix.values())
    has_parts = len(numbers) == 1 or any(len(parts) > 1 for parts in numbers_by_prefix.values())
    prefix_size = (max(len(prefix[-1]) for prefix in numbers_by_prefix), len(numbers_by_prefix))
    return names if has_parts and prefix_size >= (max(map(len, numbers)), len(numbers)) else set()


def _remove_scan_tokens(tokens_by_name: dict[str, Tokens]) -> dict[str, Tokens]:
    """Remove the tokens that distinguish one patient's scans, unless nothing else distinguishes the names."""
    stripped_by_name = {name: strip_scan_tokens(tokens) for name, tokens in tokens_by_name.items()}
    changed = {stripped for name, stripped in stripped_by_name.items() if stripped != tokens_by_name[name]}
    result = {}
    for name, stripped in stripped_by_name.items():
        is_distinctive = any(map(has_digit, stripped)) or (stripped and len(changed) > 2)
        result[name] = stripped if is_distinctive else tokens_by_name[name]
    return result


def _find_patient_prefixes(names: list[Tokens], scan_counts: Counter[Tokens], depth: int) -> dict[Tokens, Tokens]:
    """Map each name to its prefix up to the first number that varies. `names` share their first `depth` tokens."""
    branches: dict[str, list[Tokens]] = defaultdict(list)
    for name in names:
        if len(name) > depth:
            branches[name[depth]].append(name)
    numbers = [token for token in branches if has_digit(token)]
    words = [token for token in branches if token not in numbers]
    stems = [word for word in words if _is_short_series(branches[word], depth + 1)]
    if len(branches) >= NUM_FOLDS:  # smith_knee_l, smith_knee_r, jones_knee_l, ...
        stems += [word for word in words if word not in stems and _is_unnumbered_series(branches[word], depth + 1)]
    if _has_restarting_numbers([branches[word] for word in words], depth + 1):
        stems = words
    is_cohort_level = (depth > 0 and names[0][depth - 1] in COHORT_TOKENS) or _are_site_numbers(
        [branches[number] for number in numbers], depth + 1
    )

    prefixes = {name: name for name in names}
    for token, members in branches.items():
        if token in numbers:
            num_scans = sum(scan_counts[name] for name in members)
            is_cohort_year = is_year(token) and num_scans > MAX_SCANS_PER_PATIENT
            identifies_patient = len(numbers) > 1 and not is_cohort_year
        else:
            has_many_stems = len(stems) > 2 or len(branches) >= NUM_FOLDS  # smith_1, smith_2, jones_1, ...
            identifies_patient = token in stems and has_many_stems
        if identifies_patient and not is_cohort_level:
            prefix = (*members[0][:depth], token.lstrip("0") or "0")
            prefixes |= dict.fromkeys(members, prefix)
        else:
            prefixes |= _find_patient_prefixes(members, scan_counts, depth + 1)
    return prefixes


def _is_short_series(names: list[Tokens], depth: int) -> bool:
    """Return whether `names` are few, and have only a small number, a letter or nothing after `depth` tokens."""
    if len(names) > MAX_SCANS_PER_PATIENT:
        return False
    return all(re.fullmatch(r"0?\d|[a-z]|", "".join(name[depth:])) for name in names)


def _is_unnumbered_series(names: list[Tokens], depth: int) -> bool:
    """Return whether `names` are few, and do not continue with different numbers after `depth` tokens."""
    next_tokens = {"".join(name[depth : depth + 1]) for name in names}
    return len(names) <= MAX_SCANS_PER_PATIENT and (len(next_tokens) == 1 or not all(map(has_digit, next_tokens)))


def _are_site_numbers(branches: Sequence[list[Tokens]], depth: int) -> bool:
    """Return whether large `branches` continue with an ID that does not restart and a small scan number.

    In "tcia02_606_1", 02 is such a branch: it numbers a site, and 606 the patient.
    """
    suffixes = [name[depth:] for names in branches for name in names]
    if not all(len(suffix) == 2 and suffix[0].isdigit() and re.fullmatch(r"\d", suffix[1]) for suffix in suffixes):
        return False
    id_counts = [len({name[depth] for name in names}) for names in branches]
    distinct_id_count = len({suffix[0] for suffix in suffixes})
    return max(id_counts, default=0) > MAX_SCANS_PER_PATIENT and distinct_id_count > 0.75 * sum(id_counts)


def _has_restarting_numbers(branches: Sequence[list[Tokens]], depth: int) -> bool:
    """Return whether `branches` are many, and each numbers its names anew after `depth` tokens, as in "adams_001"."""
    numbers = [name[-1] for names in branches for name in names]
    has_one_stem = all(len({name[:-1] for name in names}) == 1 and len(names[0]) > depth for names in branches)
    are_numbered = has_one_stem and all(map(str.isdigit, numbers))
    return len(branches) >= NUM_FOLDS and are_numbered and 2 * len(set(numbers)) <= len(numbers)


def _find_recurring_ids(prefixes: Mapping[Tokens, Tokens]) -> dict[Tokens, Tokens]:
    """Map names to their last long ID where it recurs under several `prefixes`, as in "017_4007919" and "018_4007919".

    The prefix is then a running index, a time or a kind of scan.
    """
    names_by_id: dict[str, list[Tokens]] = defaultdict(list)
    for name in prefixes:
        if long_ids := list(filter(is_long_id, name)):
            names_by_id[long_ids[-1]].append(name)
    if len(names_by_id) < MIN_PATIENTS_PER_COHORT:
        return {}
    name_counts = Counter(prefixes.values())
    recurring_ids = [long_id for long_id, names in names_by_id.items() if len({prefixes[name] for name in names}) > 1]
    values = list(map(int, names_by_id))
    is_sparse = max(values) - min(values) > 2 * len(values)  # unlike the slice numbers 100001, 100002, ...
    if is_sparse and len(name_counts) < len(names_by_id) <= 2 * len(recurring_ids):
        patient_ids = list(names_by_id)
    else:  # only join names that are alone under their prefix, which separates nothing
        patient_ids = [
            long_id
            for long_id in recurring_ids
            if all(name_counts[prefixes[name]] == 1 for name in names_by_id[long_id])
        ]
    return {name: (long_id,) for long_id in patient_ids for name in names_by_id[long_id]}
