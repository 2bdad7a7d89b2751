"""Orientations of voxel axes, and the axis permutations between them.

A direction is a 3x3 matrix whose columns are the x, y and z axes of the voxels in ITK's LPS frame. A permutation
is a signed permutation matrix: `direction @ permutation` is the direction after the axes are reordered and flipped.
An orientation code such as "RAS" names the anatomical direction in which each axis points.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

SIGNED_PERMUTATIONS = np.array(
    [
        np.eye(3, dtype=int)[:, order] * signs
        for order in itertools.permutations(range(3))
        for signs in itertools.product((1, -1), repeat=3)
    ]
)
"""All 48 of them, (48, 3, 3)."""
IDENTITY = SIGNED_PERMUTATIONS[0]
MIN_STACK_ANISOTROPY = 1.95
"""A scan is a stack of slices if its slice spacing is at least this many times its in-plane spacing."""
SPACING_2D_SENTINEL = 999
"""nnU-Net sets the slice spacing of a 2D image to this many times its pixel size."""
MAX_ROUNDING_SHEAR = 2e-3
"""The shear that can result from storing a matrix with three decimals."""
SHEAR_FIX = "resample it onto an orthogonal grid, for example with nibabel.processing.resample_to_output"
_TIE_BREAK = 1e-3 * np.sin(np.arange(1.0, 10) ** 2).reshape(3, 3)
"""Moves the boundary between two permutations away from round angles, where a header's rounding would decide."""


def get_direction_matrix(code: str) -> np.ndarray:
    """Return the direction of an orientation `code` such as "RAS"."""
    rows = []
    for positive, negative in ("LR", "PA", "SI"):
        rows.append([int(letter == positive) - int(letter == negative) for letter in code])
    return np.array(rows)


def get_orientation_code(direction: np.ndarray) -> str:
    """Return the orientation code that SimpleITK assigns to `direction`."""
    return sitk.DICOMOrientImageFilter_GetOrientationFromDirectionCosines(direction.ravel().astype(float).tolist())


def find_permutation_to_orientation(direction: np.ndarray, code: str) -> np.ndarray:
    """Return the permutation that SimpleITK's DICOMOrient applies to reach the orientation `code`."""
    return get_direction_matrix(get_orientation_code(direction)).T @ get_direction_matrix(code)


def orthonormalize(matrix: np.ndarray) -> np.ndarray:
    """Return the orthogonal matrix that is nearest to `matrix`."""
    left, _, right = np.linalg.svd(matrix)
    return left @ right


def compute_shear(matrix: np.ndarray) -> float:
    """Return the largest absolute cosine between two columns of a 3x3 matrix: 0 if they are orthogonal."""
    normalized = matrix / np.linalg.norm(matrix, axis=0)
    return float(np.abs(normalized.T @ normalized - np.eye(3)).max())


def find_nearest_permutation(
    direction: np.ndarray, target: np.ndarray, candidates: np.ndarray = SIGNED_PERMUTATIONS
) -> np.ndarray:
    """Return the candidate that leaves the smallest rotation from `direction` to `target`, and no reflection."""
    residuals = target.T @ direction @ candidates
    traces = (residuals * (np.eye(3) + _TIE_BREAK)).sum((1, 2))  # a larger trace is a smaller angle
    is_rotation = np.linalg.det(residuals) > 0
    return candidates[np.where(is_rotation, traces, -np.inf).argmax()]


class ScanOrientation(NamedTuple):
    """The direction and slice axis of one scan."""

    direction: np.ndarray
    slice_axis: int | None
    """The through-plane axis, as an index into (x, y, z). None unless the scan is a stack or a single slice."""

    @classmethod
    def from_grid(cls, direction: np.ndarray, spacing: Sequence[float], size: Sequence[int]) -> "ScanOrientation":
        """Derive the slice axis from `spacing` and `size`, both along (x, y, z)."""
        singleton_axes = [axis for axis in range(3) if size[axis] == 1]
        if singleton_axes:
            return cls(direction, singleton_axes[-1])
        *_, middle_axis, coarsest_axis = np.argsort(spacing).tolist()
        is_stack = spacing[coarsest_axis] >= MIN_STACK_ANISOTROPY * spacing[middle_axis]
        return cls(direction, coarsest_axis if is_stack else None)

    def permute_axes(self, permutation: np.ndarray) -> "ScanOrientation":
        """Return the orientation after `permutation` is applied to the scan's axes."""
        slice_axis = None if self.slice_axis is None else int(np.abs(permutation[self.slice_axis]).argmax())
        return ScanOrientation(self.direction @ permutation, slice_axis)


@dataclass(frozen=True)
class ReferenceOrientation:
    """The mean orientation of the labeled scans. Every scan's axes are permuted to match it as closely as possible."""

    code: str
    rotation: tuple[int, ...] = (0, 0, 0)
    """Relative to the orientation `code`, as a rotation vector in degrees."""
    slice_axis: int | None = None
    is_2d: bool = False
    """The scans are single slices."""

    @classmethod
    def from_mean(cls, orientations: Sequence[ScanOrientation], is_2d: bool = False) -> "ReferenceOrientation":
        """Average `orientations` in their current axis order."""
        mean_direction = np.mean([orientation.direction for orientation in orientations], 0)
        direction = orthonormalize(mean_direction + 1e-6 * orientations[0].direction)  # the mean may be singular
        code = get_orientation_code(direction)
        rotation = _compute_rotation_vector(direction @ get_direction_matrix(code).T)
        return cls(
            code=code,
            rotation=tuple(round(degrees) for degrees in rotation),
            slice_axis=_find_common_slice_axis(orientations),
            is_2d=is_2d,
        )

    @classmethod
    def from_unaligned(cls, orientations: Sequence[ScanOrientation], is_2d: bool = False) -> "ReferenceOrientation":
        """Align and average `orientations` in any axis order. The result has the axis order nearest to RAS."""
        near_ras = [_permute_toward_ras(orientation) for orientation in orientations]
        slice_axis = _find_common_slice_axis(near_ras)
        initial = next((orientation for orientation in near_ras if orientation.slice_axis == slice_axis), near_ras[0])
        reference = cls.from_mean([initial], is_2d)
        for _ in range(3):
            aligned = [
                orientation.permute_axes(reference.find_axis_permutation(orientation)) for orientation in near_ras
            ]
            reference = cls.from_mean(aligned, is_2d)
        mean_orientation = ScanOrientation(reference.direction, reference.slice_axis)
        return cls.from_mean([_permute_toward_ras(mean_orientation)], is_2d)

    @property
    def direction(self) -> np.ndarray:
        """The direction matrix of `code`, rotated by `rotation`."""
        return _compute_rotation_matrix(self.rotation) @ get_direction_matrix(self.code)

    @property
    def is_upright(self) -> bool:
        """Whether the rotation is far from the 45 degrees at which nnU-Net's reorientation swaps two axes."""
        return bool(np.linalg.norm(self.rotation) <= 15)

    def find_axis_permutation(self, orientation: ScanOrientation) -> np.ndarray:
        """Return the permutation that best aligns a scan with this reference.

        If both have a slice axis, the one is mapped to the other however far the scan is tilted.
        """
        candidates = SIGNED_PERMUTATIONS
        if self.slice_axis is not None and orientation.slice_axis is not None:
            candidates = candidates[candidates[:, orientation.slice_axis, self.slice_axis] != 0]
        return find_nearest_permutation(orientation.direction, self.direction, candidates)


def _permute_toward_ras(orientation: ScanOrientation) -> ScanOrientation:
    return orientation.permute_axes(find_nearest_permutation(orientation.direction, get_direction_matrix("RAS")))


def _find_common_slice_axis(orientations: Sequence[ScanOrientation]) -> int | None:
    """Return the most frequent slice axis, or None if fewer than half of the scans have one."""
    counts = Counter(orientation.slice_axis for orientation in orientations if orientation.slice_axis is not None)
    if 2 * counts.total() < len(orientations):
        return None
    return counts.most_common(1)[0][0]


# SciPy's Rotation differs from the next two functions in the last bits. For tilts of exactly 45 degrees or n + 0.5
# degrees, that changes the reader name stored in the plans.
def _compute_rotation_matrix(rotation_vector: Sequence[float]) -> np.ndarray:
    """Apply Rodrigues' formula to a `rotation_vector` in degrees."""
    x, y, z = np.radians(rotation_vector)
    skew = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    angle = np.hypot(np.hypot(x, y), z)
    return np.eye(3) + np.sinc(angle / np.pi) * skew + np.sinc(angle / 2 / np.pi) ** 2 / 2 * skew @ skew


def _compute_rotation_vector(matrix: np.ndarray) -> np.ndarray:
    """Return the rotation vector of `matrix` in degrees. The angle must be well below 180 degrees."""
    axis_times_sine = (matrix - matrix.T)[[2, 0, 1], [1, 2, 0]] / 2
    angle = np.arctan2(np.linalg.norm(axis_times_sine), (np.trace(matrix) - 1) / 2)
    return np.degrees(axis_times_sine / np.sinc(angle / np.pi))
