"""The box of a scan that a rotated or scaled patch is resampled from, and the matrix that resamples it."""

from typing import NamedTuple

import numpy as np

from nnunet_wtext.training.batches.store import Volume


class Box(NamedTuple):
    """The voxels `[low, high)` of `volume`, for the sample at `batch_index`."""

    batch_index: int
    volume: Volume
    low: np.ndarray
    high: np.ndarray


def compute_source_box(patch: Box, matrix: np.ndarray) -> Box:
    """Return the bounding box, within the scan, of `patch` transformed by `matrix` about its center."""
    axes = slice(-len(matrix), None)
    low = patch.low.copy()
    high = patch.high.copy()
    center = (low + high - 1)[axes] / 2
    half_extent = np.abs(matrix) @ (high - low - 1)[axes] / 2
    low[axes] = np.clip(np.floor(center - half_extent), 0, patch.volume.shape[axes] - 1)
    high[axes] = np.clip(np.ceil(center + half_extent) + 1, low[axes] + 1, patch.volume.shape[axes])
    return patch._replace(low=low, high=high)


def to_affine_grid_matrix(
    matrix: np.ndarray, center: np.ndarray, patch_size: np.ndarray, source_size: np.ndarray
) -> np.ndarray:
    """Convert `matrix` for `affine_grid`, whose coordinates span [-1, 1] over each box and list the last axis first.

    Args:
        matrix: From patch to scan coordinates, in voxels, for the last two or three axes.
        center: The patch's center, in voxels from the origin of the source box.
        patch_size: The (z, y, x) size of the output.
        source_size: The (z, y, x) size of the tensor that holds the source box.
    """
    axes = slice(-len(matrix), None)
    linear = matrix * patch_size[axes] / source_size[axes, None]
    translation = 2 * center[axes] / source_size[axes] - 1
    return np.column_stack((linear[::-1, ::-1], translation[::-1]))
