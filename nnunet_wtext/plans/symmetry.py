"""Find the axes along which a dataset's scans may be flipped, by comparing thumbnails. It needs no labels."""

from collections.abc import Sequence

import numpy as np

from nnunet_wtext.io.scan import compute_bounding_box

THUMBNAIL_SIDE = 16
MIN_SCAN_COUNT = 12
"""Fewer scans may be of a handful of patients, who say little about the next one."""
MIN_CORRELATION = 0.375
"""Scans with a lower mean correlation share no layout that a flip could break."""
MAX_DISTANCE_RATIO = 1.2
"""An axis is symmetric if a flip along it moves a scan at most this many times as far from the others."""
MAX_FLIPPED_FRACTION = 0.05
"""It is also symmetric if a greater fraction of the scans than this is nearer to the others when flipped."""


def make_thumbnail(image: np.ndarray) -> np.ndarray:
    """Crop a (Z, Y, X) `image` to its non-zero voxels, and average it down to `THUMBNAIL_SIDE` voxels per axis."""
    if image.any():
        image = image[compute_bounding_box(image != 0)]
    for size in image.shape:  # each product averages the first axis, and moves it to the end
        edges = np.linspace(0, size, THUMBNAIL_SIDE + 1)
        overlaps = np.diff(np.clip(edges - np.arange(size)[:, None], 0, 1))
        image = np.tensordot(image, (overlaps * THUMBNAIL_SIDE / size).astype(np.float32), axes=(0, 0))
    return image


def find_symmetric_axes(thumbnails: Sequence[np.ndarray]) -> list[int]:
    """Return the axes along which a flipped scan still resembles the others. Without evidence, return all."""
    if len(thumbnails) < MIN_SCAN_COUNT:
        return [0, 1, 2]
    stack = np.stack(thumbnails)
    distances = _compute_distances(stack, stack)
    if 1 - distances.mean() < MIN_CORRELATION:
        return [0, 1, 2]
    axes = []
    for axis in range(3):
        flipped_distances = _compute_distances(np.flip(stack, axis + 1), stack)
        is_symmetric = flipped_distances.mean() <= MAX_DISTANCE_RATIO * distances.mean()
        has_flipped_scans = np.mean(flipped_distances < distances) > MAX_FLIPPED_FRACTION
        if is_symmetric or has_flipped_scans:
            axes.append(axis)
    return axes


def _compute_distances(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return each query's mean correlation distance to all references but its own."""
    correlations = _normalize(queries) @ _normalize(references).T
    np.fill_diagonal(correlations, np.nan)
    return 1 - np.nanmean(correlations, axis=1)


def _normalize(thumbnails: np.ndarray) -> np.ndarray:
    vectors = thumbnails.reshape(len(thumbnails), -1)
    vectors = vectors - vectors.mean(axis=1, keepdims=True)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
