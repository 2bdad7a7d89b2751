"""Decide, over a whole set of masks, which of their values and colours are classes."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnunet_wtext.errors import DataError, ValidationIssue, raise_if_fatal
from nnunet_wtext.io.mask_codes import COLOR_FLAG, convert_codes_to_colors, decode_codes, list_codes
from nnunet_wtext.io.masks import WHITE_VALUES, parse_slicer_segments, read_mask, read_palette_codes
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.io.scan import compute_bounding_box
from nnunet_wtext.utils.runtime import map_scans

MIN_INTERIOR_FRACTION = 0.25
"""A code is solid if this fraction of its voxels is in uniform blocks of 2 voxels along each axis."""
MIN_BLENDED_CODES = 3
MIN_BLENDED_LEVELS = 16
"""The minimum in place of `MIN_BLENDED_CODES` for volumes that are not 0 to white, and without a solid code."""
MAX_SHADE_DISTANCE = 28
"""In RGB: 16 gray levels. In an interpolated set, a solid code this close to a more frequent one is a shade of it."""


@dataclass
class MaskSurvey:
    """The voxel counts of one mask, by code."""

    path: Path
    is_picture: bool = False
    """Whether it is a picture or a TIFF file."""
    counts: Counter[int] = field(default_factory=Counter)
    interior_counts: Counter[int] = field(default_factory=Counter)
    boundary_counts: Counter[int] = field(default_factory=Counter)
    """The voxels that are adjacent to another foreground code."""
    issues: Sequence[ValidationIssue] = ()


class MaskClasses(NamedTuple):
    """The classes of a set of masks."""

    codes: list[int]
    """Sorted, and without the background and the ignore value."""
    is_interpolated: bool = False
    background_code: int = 0


def survey_masks(paths: Sequence[Path], ignore_code: int | None = None) -> list[MaskSurvey]:
    """Read every mask. Raise one error that lists all unreadable ones."""
    surveys = map_scans(partial(_survey_mask, ignore_code=ignore_code), paths, "Reading masks")
    raise_if_fatal(issue for survey in surveys for issue in survey.issues)
    return surveys


def find_classes(surveys: Sequence[MaskSurvey], ignore_code: int | None = None, num_names: int = 0) -> MaskClasses:
    """Return the classes of the surveyed masks. If there are `num_names` codes, each of them is a class."""
    counts: Counter[int] = sum((survey.counts for survey in surveys), Counter())
    background_code = 0
    if 0 not in counts and max(counts, default=0) >= COLOR_FLAG:
        background_code = max(counts.keys() - {ignore_code}, key=counts.__getitem__, default=0)
    codes = sorted(counts.keys() - {background_code, ignore_code})
    if len(codes) == num_names:
        return MaskClasses(codes, background_code=background_code)
    if unblended_codes := _find_unblended_codes(surveys, counts, codes, background_code):
        return MaskClasses(unblended_codes, is_interpolated=True, background_code=background_code)
    if is_binary(codes) and all(survey.is_picture and len(survey.counts.keys() - {0}) <= 1 for survey in surveys):
        codes = [code for code in codes if code != 1][:1] or codes  # some were saved as 0/1 and others as 0/255
    return MaskClasses(codes, background_code=background_code)


def is_binary(codes: Collection[int]) -> bool:
    """Return whether each of `codes` is a value that binary pictures have for their foreground."""
    return set(codes) <= {1, *WHITE_VALUES}


def _survey_mask(path: Path, ignore_code: int | None) -> MaskSurvey:
    try:
        scan = read_scan(path, palette_indices=True)
        if parse_slicer_segments(scan.metadata):
            codes = read_mask(path).voxels[0]
        elif (shown_codes := read_palette_codes(scan)) is not None:
            codes = shown_codes[0]
        else:
            codes = decode_codes(scan, [ignore_code] if ignore_code else [])[0]
    except DataError as error:
        return MaskSurvey(path, issues=error.findings)
    survey = MaskSurvey(path, is_picture=not scan.header.placed, counts=_count_codes(codes))
    if num_background := codes.size - survey.counts.total():
        survey.counts[0] = num_background
    if not survey.is_picture and not _may_be_interpolated_volume(survey.counts):
        survey.interior_counts = survey.counts
        return survey

    axes = [axis for axis, size in enumerate(codes.shape) if size > 1]
    codes = np.where(codes == ignore_code, 0, codes)
    codes = np.pad(codes[compute_bounding_box(codes != 0)], [(0, int(axis in axes)) for axis in range(3)])
    is_interior = np.ones(codes.shape, bool)
    is_boundary = np.zeros(codes.shape, bool)
    for axis in axes:
        following = np.roll(codes, -1, axis)
        is_interior &= (codes == following) & np.roll(is_interior, -1, axis)
        is_contact = (codes != following) & (codes != 0) & (following != 0)
        is_boundary |= is_contact | np.roll(is_contact, 1, axis)
    survey.interior_counts = _count_codes(codes[is_interior])
    survey.boundary_counts = _count_codes(codes[is_boundary])
    return survey


def _may_be_interpolated_volume(codes: Collection[int]) -> bool:
    """Return whether a volume has many gray levels. An atlas, whose values exceed 8 bits, may have thin classes."""
    if max(codes) in WHITE_VALUES:
        return len(codes) > MIN_BLENDED_CODES
    return len(codes) > MIN_BLENDED_LEVELS and max(codes) < 256


def _count_codes(codes: np.ndarray) -> Counter[int]:
    """Return the number of voxels of each non-zero code."""
    present_codes = list_codes(codes)
    counts = np.bincount(np.searchsorted(present_codes, codes[codes != 0]))
    return Counter(dict(zip(present_codes, counts.tolist(), strict=True)))


def _find_unblended_codes(
    surveys: Sequence[MaskSurvey], counts: Counter[int], codes: Sequence[int], background_code: int
) -> list[int]:
    """Return the class codes if the masks were interpolated or drawn with a soft brush, and otherwise [].

    Blended codes outnumber the classes, have no interior, lie against other foreground and are unlike every class.
    """
    interior_counts: Counter[int] = sum((survey.interior_counts for survey in surveys), Counter())
    boundary_counts: Counter[int] = sum((survey.boundary_counts for survey in surveys), Counter())
    solid_codes = [code for code in codes if interior_counts[code] >= MIN_INTERIOR_FRACTION * counts[code]]
    class_codes: list[int] = []
    for code in sorted(solid_codes, key=lambda code: -counts[code]):
        if _is_distinct(code, [background_code, *class_codes]):
            class_codes.append(code)
    min_blended_codes = max(MIN_BLENDED_CODES, len(solid_codes) + 1)
    is_white = len(class_codes) == 1 and class_codes[0] in WHITE_VALUES
    if not (is_white or all(survey.is_picture for survey in surveys)):
        min_blended_codes = max(min_blended_codes, MIN_BLENDED_LEVELS)
        if 5 * sum(counts[code] for code in class_codes) < sum(counts[code] for code in codes):
            class_codes = []  # a few thick parcels among many thin ones
    if not class_codes and codes and codes[-1] in WHITE_VALUES:  # thin structures, such as vessels
        class_codes = [codes[-1]]
        min_blended_codes = MIN_BLENDED_LEVELS

    blended_codes = [
        code
        for code in set(codes) - set(solid_codes)
        if 2 * boundary_counts[code] >= counts[code] and _is_distinct(code, [background_code, *class_codes])
    ]
    return sorted(class_codes) if len(blended_codes) >= min_blended_codes else []


def _is_distinct(code: int, other_codes: Sequence[int]) -> bool:
    colors = convert_codes_to_colors(np.array([code, *other_codes]))
    return bool(np.linalg.norm(colors[1:] - colors[0], axis=1).min() > MAX_SHADE_DISTANCE)
