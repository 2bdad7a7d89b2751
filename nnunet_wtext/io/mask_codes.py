"""Decode the voxels of a mask file into codes: one integer for each value or colour.

A value is its own code, and so is a gray colour. Any other colour is `COLOR_FLAG` plus its 24 bits of RGB.
"""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from nnunet_wtext.errors import DataError, ValidationIssue
from nnunet_wtext.io.formats import PICTURE_ENDINGS
from nnunet_wtext.io.scan import Scan

COLOR_FLAG = 1 << 24
_CHANNEL_SHIFTS = np.array([16, 8, 0])


def parse_code(text: int | str) -> int:
    """Return the code of an integer or of a colour such as "#ff0000". Raises `ValueError` for anything else."""
    if not re.fullmatch(r"#[0-9a-fA-F]{6}", str(text)):
        return int(str(text))
    return int(_pack_colors(np.array(list(bytes.fromhex(str(text)[1:])))))


def format_code(code: int, *, as_color: bool = False) -> int | str:
    """Return a colour as "#rrggbb", and a value as it is unless `as_color` is set."""
    if code >= COLOR_FLAG or as_color:
        return "#" + bytes(convert_codes_to_colors(np.array(code)).astype(np.uint8)).hex()
    return code


def convert_codes_to_colors(codes: np.ndarray) -> np.ndarray:
    """Return the (..., 3) RGB components of `codes`. A value is a gray level."""
    codes = codes[..., None].astype(np.int64)
    return np.where(codes >= COLOR_FLAG, (codes >> _CHANNEL_SHIFTS) & 255, codes)


def list_codes(codes: np.ndarray) -> list[int]:
    """Return the non-zero elements of `codes`, sorted and without repeats."""
    foreground = codes[codes != 0]
    if codes.dtype in (np.uint8, np.uint16):
        return np.flatnonzero(np.bincount(foreground)).tolist()
    return np.unique(foreground).tolist()


def decode_codes(mask: Scan, allowed_codes: Collection[int] = ()) -> np.ndarray:
    """Return the (1, z, y, x) codes of `mask`. A negative value raises `DataError` unless it is in `allowed_codes`."""
    voxels = convert_to_integers(mask, allowed_codes)
    if not mask.header.placed and len(voxels) in (2, 4) and _is_alpha(voxels, mask.header.ending):
        voxels = _apply_alpha(mask.path, voxels[:-1], voxels[-1])
    if not mask.header.placed and len(voxels) == 3:
        if (voxels == voxels[:1]).all():
            return voxels[:1]
        if voxels.dtype == np.uint8:
            return _pack_colors(voxels)[None]
    if len(voxels) != 1:
        problem = f"is not a mask: it has {len(voxels)} channels, expected 1, or 8-bit colours in a picture or TIFF"
        raise DataError(ValidationIssue(mask.path, problem, "export it as one label map"))
    return voxels


def convert_to_integers(mask: Scan, allowed_codes: Collection[int] = ()) -> np.ndarray:
    """Return the voxels as integers. Raises `DataError` unless they are from 0 to 65535, or in `allowed_codes`."""
    voxels = mask.voxels
    is_integral = voxels.dtype.kind in "iu"
    if voxels.dtype.kind == "f" and np.isfinite(voxels).all():
        voxels = np.rint(voxels)
        max_error = np.abs(voxels - mask.voxels).max()
        # Storing labels as scaled integers shifts each label slightly, but all of its voxels equally.
        is_integral = max_error <= 0.01 or (max_error < 0.25 and len(np.unique(voxels)) == len(np.unique(mask.voxels)))
    if is_integral and (max_value := voxels.max()) < 2**16:
        if voxels.min() >= 0:
            return voxels.astype(np.uint8 if max_value < 256 else np.uint16, copy=False)
        if np.isin(voxels[voxels < 0], list(allowed_codes)).all():
            return voxels.astype(np.int32)
    problem = "is not a mask: its values must be integers from 0 to 65535"
    raise DataError(ValidationIssue(mask.path, problem, "export it as a label map, resampled by nearest neighbour"))


def snap_to_codes(codes: np.ndarray, class_codes: Collection[int]) -> np.ndarray:
    """Undo interpolation: give each voxel that is not in `class_codes` the closer code of its two nearest classes.

    The closest code overall would draw a rim of class 128 between the classes 0 and 255.
    """
    from scipy.ndimage import distance_transform_edt

    candidates = np.array(sorted(class_codes), np.int32)
    is_blended = ~np.isin(codes, candidates)
    color_differences = convert_codes_to_colors(codes[is_blended])[None] - convert_codes_to_colors(candidates)[:, None]
    color_distances = np.linalg.norm(color_differences, axis=-1)
    if len(candidates) > 2 and is_blended.any():
        distances = np.full(color_distances.shape, np.inf)
        for index in np.flatnonzero(np.isin(candidates, codes)):
            distances[index] = distance_transform_edt(codes[0] != candidates[index])[is_blended[0]]
        color_distances[distances > np.sort(distances, axis=0)[1]] = np.inf
    snapped = codes.astype(np.int32)
    snapped[is_blended] = candidates[color_distances.argmin(axis=0)]
    return snapped


def _is_alpha(voxels: np.ndarray, file_ending: str) -> bool:
    """Return whether the last channel is an opacity. In one-hot channels, it is zero wherever another is set."""
    alpha = voxels[-1]
    if file_ending in PICTURE_ENDINGS and alpha.max() > 1 and (voxels[:-1] == voxels[0]).all():
        return True
    return not alpha.any() or bool((alpha == alpha.max()).all() or alpha[voxels[:-1].any(axis=0)].any())


def _apply_alpha(path: Path, colors: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return (channels, z, y, x) `colors` on black. A class that is drawn in black on transparency becomes white."""
    corner = alpha[:, 1:, 1:]
    is_flat = (corner == alpha[:, :-1, 1:]) & (corner == alpha[:, 1:, :-1]) & (corner == alpha[:, :-1, :-1])
    counts = np.bincount(alpha.ravel())
    # An opacity that fills areas is that of a translucent class. The others are at soft edges.
    is_solid = 2 * np.bincount(corner[is_flat], minlength=len(counts)) > counts
    is_visible = alpha >= min(np.flatnonzero(is_solid[1:]) + 1, default=alpha.max()) / 2
    colors = np.where(is_visible, colors, 0)
    is_black = is_visible & ~colors.any(axis=0)
    if 0 < np.count_nonzero(is_black) < np.count_nonzero(~is_visible):
        if (colors == 255).all(axis=0).any():
            problem = "has both a black and a white class on a transparent background"
            raise DataError(ValidationIssue(path, problem, "give the black class another colour"))
        colors[:, is_black] = 255
    return colors


def _pack_colors(channels: np.ndarray) -> np.ndarray:
    """Return the codes of (3, ...) RGB components."""
    red, green, blue = channels.astype(np.int32)
    return np.where((red == green) & (red == blue), red, COLOR_FLAG | red << 16 | green << 8 | blue)
