"""Sort the frames of a DICOM series along their normal, and fit a voxel grid to their positions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnunet_wtext.io.dicom_frames import AXIAL_ORIENTATION, DIMENSION_KEYWORDS, Frame
from nnunet_wtext.io.geometry import orthonormalize

_GEOMETRY_TOLERANCE = 1e-3
"""For direction cosines, and in mm for pixel spacings and equal positions."""
_CONVERT_FIX = "export one volume of it, or convert it with dcm2niix"
_EXPORT_FIX = "export the whole series again"


class GridError(ValueError):
    """Frames do not form one evenly spaced grid. `problem` is worded to follow "the DICOM series"."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem, fix)
        self.problem = problem
        self.fix = fix


class SliceGrid(NamedTuple):
    """The frames of a volume by z index, and the affines that map the index (x, y, z, 1) to LPS."""

    frames: list[Frame]
    affine: np.ndarray
    """Orthogonal: its z axis is the slice normal."""
    sheared_affine: np.ndarray | None
    """With a gantry tilt, the exact affine, whose z axis follows the slice positions. Otherwise None."""


def is_mosaic(frame: Frame) -> bool:
    """Return whether `frame` holds the slices of a volume as tiles, as those of Siemens and UIH may."""
    return not {"MOSAIC", "VFRAME"}.isdisjoint(frame.image_type.split("\\"))


def group_by_geometry(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Group the frames that have the same size, orientation and pixel spacing."""
    groups: list[list[Frame]] = []
    for frame in frames:
        for group in groups:
            if _have_same_geometry(frame, group[0]):
                group.append(frame)
                break
        else:
            groups.append([frame])
    return groups


def _have_same_geometry(first: Frame, second: Frame) -> bool:
    first_numbers = (*first.instance.shape, len(first.position), *first.orientation, *first.pixel_spacing)
    second_numbers = (*second.instance.shape, len(second.position), *second.orientation, *second.pixel_spacing)
    return len(first_numbers) == len(second_numbers) and all(
        abs(left - right) <= _GEOMETRY_TOLERANCE for left, right in zip(first_numbers, second_numbers, strict=True)
    )


def group_by_position(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Group `frames` of one geometry by their offset along the slice normal, in ascending order."""
    normal = _compute_direction(frames[0])[:, 2]
    offsets = np.array([frame.position or (0, 0, 0) for frame in frames]) @ normal
    order = np.argsort(offsets, kind="stable")
    boundaries = np.flatnonzero(np.diff(offsets[order]) >= _GEOMETRY_TOLERANCE) + 1
    return [[frames[index] for index in sorted(indices)] for indices in np.split(order, boundaries)]


def _compute_direction(frame: Frame) -> np.ndarray:
    axes = np.reshape(frame.orientation or AXIAL_ORIENTATION, (2, 3))
    return orthonormalize(np.column_stack([*axes, np.cross(*axes)]))


def fit_slice_grid(frames: Sequence[Frame]) -> SliceGrid:
    """Return the grid of `frames`. Raises `GridError`, with the cause, unless they are one evenly spaced stack."""
    _check_frames(frames)
    groups = group_by_position(frames)
    if len(groups) < len(frames):
        raise GridError(_describe_repeated_positions(max(groups, key=len)), _CONVERT_FIX)
    frames = [group[0] for group in groups]
    first = frames[0]
    direction = _compute_direction(first)
    row_spacing, column_spacing = first.pixel_spacing or (1, 1)
    affine = np.eye(4)
    affine[:3, :3] = direction * (column_spacing, row_spacing, abs(first.slice_spacing or 1))
    affine[:3, 3] = first.position or 0
    if len(frames) == 1:
        return SliceGrid(frames, affine, None)

    positions = np.array([frame.position for frame in frames])
    rounding_errors = _estimate_rounding_step(positions) * np.abs(direction).sum(0) + 1e-6
    coordinates = (positions - positions[0]) @ direction
    _check_slice_offsets(coordinates[:, 2], rounding_errors[2])
    tolerances = np.maximum(0.25 * np.array([column_spacing, row_spacing]), rounding_errors[:2])
    affine[:3, 2] = direction[:, 2] * coordinates[-1, 2] / (len(frames) - 1)
    if (np.abs(coordinates[:, :2]) <= tolerances).all():
        return SliceGrid(frames, affine, None)
    deviations = np.abs(coordinates - np.linspace(0, coordinates[-1], len(frames)))[:, :2]
    if (deviations > tolerances).any():
        problem = f"has slices that are shifted within their plane, by up to {deviations.max():.3g} mm"
        raise GridError(problem, "export each stack as a separate series")
    sheared_affine = affine.copy()
    sheared_affine[:3, 2] = (positions[-1] - positions[0]) / (len(frames) - 1)
    return SliceGrid(frames, affine, sheared_affine)


def _check_frames(frames: Sequence[Frame]) -> None:
    for frame in frames:
        if frame.instance.problem:
            raise GridError(frame.instance.problem, _CONVERT_FIX)
        if is_mosaic(frame):
            raise GridError("is a mosaic, which holds a volume's slices as tiles", "convert it with dcm2niix")
    if len(frames) == 1:
        return
    if not all(frame.position and frame.orientation for frame in frames):
        kind = "screen captures" if "Secondary Capture" in frames[0].instance.sop_class else "slices"
        problem = f"has {kind} without ImagePositionPatient or ImageOrientationPatient"
        raise GridError(problem, "export the original series, or convert it to NIfTI")
    if not all(_have_same_geometry(frame, frames[0]) for frame in frames):
        raise GridError("mixes slices of several sizes or orientations", "export each stack as a separate series")


def _describe_repeated_positions(frames: Sequence[Frame]) -> str:
    """Name the dimension in which `frames`, which share a position, differ."""
    columns = dict(
        zip(DIMENSION_KEYWORDS, zip(*(frame.dimension_values for frame in frames), strict=True), strict=True)
    )
    counts = {name: len(set(values)) for name, values in columns.items()}
    counts["image types"] = len({frame.image_type for frame in frames})
    causes = [f"{count} {name}" for name, count in counts.items() if count > 1]
    cause = " and ".join(causes) or f"{len(frames)} volumes, such as time frames or diffusion directions"
    return f"has several slices at one position: {cause}"


def _estimate_rounding_step(positions: np.ndarray) -> float:
    """Return 0.1 or 0.01 if no position has more decimals, and otherwise 0."""
    for decimals in (1, 2):
        if np.allclose(positions, positions.round(decimals), rtol=0, atol=1e-6):
            return 10.0**-decimals
    return 0.0


def _check_slice_offsets(offsets: np.ndarray, rounding_error: float) -> None:
    """Raise `GridError` unless the ascending `offsets` are evenly spaced, to a tenth of a slice or their rounding."""
    gaps = np.diff(offsets)
    deviation = np.abs(offsets - np.linspace(offsets[0], offsets[-1], len(offsets))).max()
    # Rounding could hide a missing slice from the first test alone.
    if deviation <= max(0.1 * gaps.min(), rounding_error) and gaps.max() < 1.9 * gaps.min():
        return
    single_gaps = gaps[gaps < 1.5 * gaps.min()]
    steps = np.rint(gaps / single_gaps.mean())
    are_multiples = np.abs(gaps - steps * single_gaps.mean()).max() < max(0.1 * gaps.min(), 2 * rounding_error)
    if are_multiples and steps.max() > 1 and np.median(steps) < 1.5:
        missing_count = int(steps.sum()) - len(steps)
        raise GridError(f"is missing {missing_count} slice(s), after its slice {steps.argmax() + 1}", _EXPORT_FIX)
    problem = f"has an uneven slice spacing, from {gaps.min():.3g} to {gaps.max():.3g} mm"
    raise GridError(problem, f"{_EXPORT_FIX} if slices are missing; else resample it to one spacing, as dcm2niix does")
