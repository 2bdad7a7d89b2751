"""Select a representative slice of a scan for plotting."""

import math
from typing import NamedTuple

import numpy as np

MAX_SLICE_SIZE = 512
"""In pixels along each side. Larger slices are subsampled."""


class SliceOverlay(NamedTuple):
    """A 2D image with its label map."""

    title: str
    image: np.ndarray
    labels: np.ndarray
    aspect: float
    """Pixel height divided by pixel width."""


def extract_slice_overlay(
    title: str, image: np.ndarray, labels: np.ndarray, spacing: np.ndarray, selection_mask: np.ndarray | None = None
) -> SliceOverlay:
    """Extract the slice with the most foreground in `selection_mask`, which defaults to `labels`.

    The arrays are 3D, and `spacing` is in their axis order. Anisotropic volumes are sliced along the axis with the
    largest spacing, others along the shortest axis. Without foreground, the middle slice is taken.
    """
    if selection_mask is None:
        selection_mask = labels
    is_anisotropic = spacing.max() > 1.5 * spacing.min() and min(labels.shape) > 1
    slice_axis = int(spacing.argmax() if is_anisotropic else np.argmin(labels.shape))
    row_axis, column_axis = (axis for axis in range(3) if axis != slice_axis)
    foreground_counts = np.count_nonzero(selection_mask, axis=(row_axis, column_axis))
    index = foreground_counts.argmax() if foreground_counts.any() else len(foreground_counts) // 2
    stride = math.ceil(max(labels.shape[row_axis], labels.shape[column_axis]) / MAX_SLICE_SIZE)
    return SliceOverlay(
        title=title,
        image=image.take(index, slice_axis)[::stride, ::stride].copy(),
        labels=labels.take(index, slice_axis)[::stride, ::stride].copy(),
        aspect=spacing[row_axis] / spacing[column_axis],
    )
