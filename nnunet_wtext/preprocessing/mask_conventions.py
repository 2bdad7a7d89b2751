"""Detect conventions that only a whole set of masks shows: a shared palette, a white background, compression noise."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from nnunet_wtext.io.mask_codes import COLOR_FLAG, convert_codes_to_colors, decode_codes
from nnunet_wtext.io.masks import read_palette_codes
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.preprocessing.mask_survey import (
    MAX_SHADE_DISTANCE,
    MIN_INTERIOR_FRACTION,
    MaskClasses,
    MaskSurvey,
    find_classes,
    is_binary,
)

WHITE = 255
MIN_WHITE_BORDER_FRACTION = 0.98
"""White is the background if it is the most frequent code, and has this fraction of the pixels on the borders."""


def infer_classes(surveys: Sequence[MaskSurvey], ignore_code: int | None = None, num_names: int = 0) -> MaskClasses:
    """Return the result of `find_classes`, corrected for the conventions of the set. Code 0 may be a class."""
    classes = find_classes(surveys, ignore_code, num_names)
    are_all_named = len(classes.codes) == num_names
    if not all(survey.is_picture for survey in surveys):
        has_one_code_each = all(len(survey.counts.keys() - {0}) <= 1 for survey in surveys)
        if set(classes.codes) == {1, WHITE} and has_one_code_each and not are_all_named:
            return classes._replace(codes=[WHITE])
        return classes

    counts: Counter[int] = sum((survey.counts for survey in surveys), Counter())
    if not (are_all_named or classes.is_interpolated) and (codes := _find_noisy_classes(surveys, counts, classes)):
        classes = classes._replace(codes=codes, is_interpolated=True)
    if WHITE in classes.codes and _has_white_background(surveys, counts):
        codes = sorted(({*classes.codes} - {WHITE}) | ({0} & counts.keys()))
        if codes and not (are_all_named and len(codes) < num_names):
            classes = classes._replace(codes=codes, background_code=WHITE)
    return classes


def find_palette_indices(surveys: Sequence[MaskSurvey]) -> dict[int, int]:
    """Return the palette index of each code, or {} unless all masks are colour pictures that share their palette."""
    if max((code for survey in surveys for code in survey.counts), default=0) < COLOR_FLAG:
        return {}
    pairs: set[tuple[int, int]] = set()
    for survey in surveys:
        stored = read_scan(survey.path, palette_indices=True)
        codes = read_palette_codes(stored)
        if codes is None:
            return {}
        indices, offsets = np.unique(stored.voxels, return_index=True)
        pairs.update(zip(codes.ravel()[offsets].tolist(), indices.tolist(), strict=True))
    index_by_code = dict(pairs)
    return index_by_code if len(pairs) == len(set(index_by_code.values())) else {}


def _has_white_background(surveys: Sequence[MaskSurvey], counts: Counter[int]) -> bool:
    if counts.most_common(1)[0][0] != WHITE:
        return False
    white_fractions = []
    for survey in surveys:
        stored = read_scan(survey.path, palette_indices=True)
        shown_codes = read_palette_codes(stored)
        codes = decode_codes(stored, survey.counts) if shown_codes is None else shown_codes
        border = np.concatenate([codes[..., [0, -1], :].ravel(), codes[..., [0, -1]].ravel()])
        white_fractions.append(np.mean((border > WHITE - 16) & (border <= WHITE)))  # allow for compression noise
    return bool(np.mean(white_fractions) >= MIN_WHITE_BORDER_FRACTION)


def _find_noisy_classes(surveys: Sequence[MaskSurvey], counts: Counter[int], classes: MaskClasses) -> list[int]:
    """Return the class codes of masks that were once saved as JPEG, and otherwise [].

    Such masks have scattered shades of both the background and a class. No shade of the background fills an area.
    """
    interior_counts: Counter[int] = sum((survey.interior_counts for survey in surveys), Counter())
    solid_codes = {code for code in classes.codes if interior_counts[code] >= MIN_INTERIOR_FRACTION * counts[code]}
    shades = {classes.background_code: set[int]()}
    for code in sorted(classes.codes, key=lambda code: (code not in solid_codes, -counts[code])):
        colors = convert_codes_to_colors(np.array([code, *shades]))
        distances = np.linalg.norm(colors[1:] - colors[0], axis=1)
        if distances.min() <= MAX_SHADE_DISTANCE:
            shades[list(shades)[distances.argmin()]].add(code)
        elif code in solid_codes:
            shades[code] = set()
        elif not is_binary(list(shades)[1:]):
            return []  # a thin class
    background_shades = shades.pop(classes.background_code)
    has_class_noise = any(codes - solid_codes for codes in shades.values())
    return sorted(shades) if has_class_noise and background_shades and background_shades.isdisjoint(solid_codes) else []
