"""A scan in memory: its voxels and their physical coordinates in mm."""

import itertools
import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from nnunet_wtext.errors import DataError, ValidationIssue
from nnunet_wtext.io.geometry import ScanOrientation, find_permutation_to_orientation

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
MAX_VOXELS = 2**31
CHECKSUM_KEY = "wtext"
"""The key, in `Scan.metadata` and in file headers, of a predicted mask's checksum."""


@dataclass(frozen=True)
class Header:
    """How a file stores its geometry, so that a mask can be written the same way.

    The field names are stored in the properties (.pkl) of preprocessed cases: do not rename them.
    """

    ending: str = ""
    dimensions: int = 3
    unit: float | None = 1.0
    """The file's length unit, in mm. None if it stores no spacing."""
    placed: bool = True
    """Whether the file stores an origin and a direction. False for pictures and TIFF files."""
    nifti: bytes = b""
    """The binary header of a NIfTI file."""
    second_affine: np.ndarray | None = None
    """A NIfTI file has two affines. This is the one that nibabel, FSL and MONAI use.

    For a DICOM series with a gantry tilt it is the exact, sheared affine, and `Scan.affine` is orthogonal.
    """
    sidecar: bool = False
    """Whether the spacing came from a JSON sidecar file."""
    spacing: tuple[float, ...] | None = None
    """In mm, along (x, y, z), exactly as ITK reports it."""


@dataclass(frozen=True)
class Scan:
    """An image or a mask with its geometry."""

    path: Path
    voxels: np.ndarray
    """(channels, z, y, x)."""
    affine: np.ndarray
    """Maps the index (x, y, z, 1) to mm in ITK's LPS frame."""
    header: Header = field(default_factory=Header)
    is_nnunet_readable: bool = False
    """Whether nnU-Net's own readers get exactly these voxels from the file."""
    is_sheared: bool = False
    metadata: dict[str, str] = field(default_factory=dict)
    """The header's text fields."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of voxels along (z, y, x)."""
        return self.voxels.shape[1:]

    @property
    def spacing(self) -> np.ndarray:
        """The voxel size in mm, along (z, y, x)."""
        affine_spacing = np.linalg.norm(self.affine[:3, :3], axis=0)
        # Prefer the header's values: rounding in the affine could cross nnU-Net's anisotropy threshold.
        if self.header.spacing and np.allclose(affine_spacing, self.header.spacing, rtol=1e-5, atol=0):
            return np.array(self.header.spacing)[::-1]
        return affine_spacing[::-1]

    @property
    def direction(self) -> np.ndarray:
        """The unit vectors of the x, y and z axes in LPS, as columns."""
        return self.affine[:3, :3] / self.spacing[::-1]

    @property
    def orientation(self) -> ScanOrientation:
        """The direction and the slice axis."""
        return ScanOrientation.from_grid(self.direction, self.spacing[::-1].tolist(), self.shape[::-1])

    @property
    def corners(self) -> np.ndarray:
        """The indices (x, y, z, 1) of the corner voxels, as a (4, 8) array."""
        index_bounds = [(0, size - 1) for size in self.shape[::-1]]
        return np.array(list(itertools.product(*index_bounds, [1]))).T

    def permute_axes(self, permutation: np.ndarray) -> "Scan":
        """Reorder and flip the axes by a signed `permutation`. Each voxel keeps its physical position."""
        is_flipped = permutation.sum(1) < 0
        new_to_old_index = np.eye(4)
        new_to_old_index[:3, :3] = permutation
        new_to_old_index[:3, 3] = np.where(is_flipped, np.array(self.shape[::-1]) - 1, 0)
        header = Header(
            unit=None if self.header.unit is None else 1.0,
            placed=self.header.placed,
            spacing=tuple((self.spacing[::-1] @ np.abs(permutation)).tolist()),
        )
        voxels = permute_voxel_axes(self.voxels, permutation)
        return replace(self, voxels=voxels, affine=self.affine @ new_to_old_index, header=header)

    def reorient_to_ras(self) -> "Scan":
        """Permute the axes to the RAS orientation, as SimpleITK's DICOMOrient does."""
        return self.permute_axes(find_permutation_to_orientation(self.direction, "RAS"))


def permute_voxel_axes(voxels: np.ndarray, permutation: np.ndarray) -> np.ndarray:
    """Return a view of (channels, z, y, x) `voxels` with a signed `permutation` applied. `permutation.T` undoes it."""
    reordered = voxels.T.transpose(*np.abs(permutation).argmax(0), 3)
    flipped_axes = tuple(np.flatnonzero(permutation.sum(0) < 0).tolist())
    return np.flip(reordered, flipped_axes).T


def compute_bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    """Return the bounding box of the non-zero voxels, or the full extent if there are none."""
    box = []
    for _ in range(mask.ndim):
        indices = np.flatnonzero(mask.any(tuple(range(1, mask.ndim))))
        extent = slice(int(indices[0]), int(indices[-1]) + 1) if len(indices) else slice(0, len(mask))
        box.append(extent)
        mask = np.asarray(mask[extent].any(0))
    return tuple(box)


def check_voxel_count(path: Path, shape: tuple[int, ...]) -> None:
    """Raise `DataError` if the `shape` in a file's header exceeds `MAX_VOXELS`. Call it before reading the voxels."""
    voxel_count = math.prod(map(int, shape))
    if voxel_count > MAX_VOXELS:
        problem = f"declares {voxel_count:,} voxels, over the limit of {MAX_VOXELS:,}"
        raise DataError(ValidationIssue(path, problem, "crop or downsample it; if it is smaller, correct its header"))
