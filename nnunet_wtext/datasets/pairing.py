"""Match masks to their scans by file name."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nnunet_wtext.datasets.cases import Case
from nnunet_wtext.errors import ValidationIssue, format_name_list, raise_if_fatal
from nnunet_wtext.io.dicom import DicomSeries
from nnunet_wtext.io.formats import split_file_ending

_MASK_TOKEN_PATTERN = re.compile(r"seg(mentation)?s?|masks?|labels?|labelmap|lbl|gt|truth|roi|annotations?|draft")
_IMAGE_TOKEN_PATTERN = re.compile(r"im(age|g)s?|imaging|vol(ume)?s?|scans?")
Tokens = tuple[str, ...]


def _tokenize_name(name: str) -> Tokens:
    return tuple(re.findall(r"[^\W\d_]+|\d+", name.casefold()))


def _get_match_key(name: str) -> Tokens:
    """Return the tokens of `name`, without those that only mark a file as a scan or a mask."""
    return tuple(
        token
        for token in _tokenize_name(name)
        if not (_MASK_TOKEN_PATTERN.fullmatch(token) or _IMAGE_TOKEN_PATTERN.fullmatch(token))
    )


def get_mask_name(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, without its file ending and with "_" as the separator."""
    return "_".join((*path.parent.relative_to(directory).parts, split_file_ending(path)[0]))


def is_named_as_mask(path: Path, directory: Path) -> bool:
    """Return whether `path`, relative to `directory`, contains a token such as "seg" or "label"."""
    return any(_MASK_TOKEN_PATTERN.fullmatch(token) for token in _tokenize_name(get_mask_name(path, directory)))


def is_mask_of(path: Path, case_name: str) -> bool:
    """Return whether the file name of `path` is `case_name`, apart from tokens such as "seg" and a "_0000"."""
    key = _get_match_key(split_file_ending(path)[0])
    return key in (_get_match_key(case_name), _get_match_key(f"{case_name}_0000"))


class _CaseLookup:
    """Finds the indices of the cases that a mask's name can refer to."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self.by_name: dict[str, set[int]] = defaultdict(set)
        self.by_key: dict[Tokens, set[int]] = defaultdict(set)
        self.by_key_prefix: dict[Tokens, set[int]] = defaultdict(set)
        self.by_alternative_key: dict[Tokens, set[int]] = defaultdict(set)
        for index, case in enumerate(cases):
            self.by_name[case.name].add(index)
            names = [case.name]
            if isinstance(case.images[0], DicomSeries):
                names.append("_".join(case.images[0].original_parts))
                for parts in case.images[0].alternative_parts:
                    self.by_alternative_key[_get_match_key("_".join(parts))].add(index)
            for key in map(_get_match_key, names):
                self.by_key[key].add(index)
                for length in range(1, len(key)):
                    self.by_key_prefix[key[:length]].add(index)

    def find_indices(self, mask_name: str) -> list[int]:
        """Return the matches of the strictest rule that has any."""
        key = _get_match_key(mask_name)
        indices = self.by_name[mask_name] or self.by_key[key]
        if not indices and key[-1:] == ("0000",):
            indices = self.by_key[key[:-1]]
        return sorted(indices or self.by_alternative_key[key] or self.by_key_prefix[key])


def match_masks_to_cases(cases: Sequence[Case], masks: Sequence[Path], directory: Path) -> list[Case]:
    """Return `cases` with their `masks`, which lie in `directory`. Each mask must match exactly one case.

    An equal name takes precedence, then one that differs only in tokens such as "seg", and then one that is a
    prefix of the case's name.
    """
    lookup = _CaseLookup(cases)
    matched_cases = list(cases)
    issues = []
    for mask in masks:
        indices = lookup.find_indices(get_mask_name(mask, directory))
        if len(indices) != 1:
            names = [cases[index].name for index in indices]
            problem = f"could be the mask of {format_name_list(names, 4)}" if names else "has no scan"
            example = names[0] if names else cases[0].name
            fix = f"name it after its scan, such as {example}_seg, or move it away"
            issues.append(ValidationIssue(mask, problem, fix))
            continue
        case = matched_cases[indices[0]]
        if case.mask:
            problem = f"is a second mask for the scan of {case.mask.name}"
            issues.append(ValidationIssue(mask, problem, "merge them, or keep one"))
        else:
            matched_cases[indices[0]] = replace(case, mask=mask)
    raise_if_fatal(issues)
    return matched_cases
