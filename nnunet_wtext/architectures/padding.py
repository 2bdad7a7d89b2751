"""The shape to which a scan is padded for a whole-volume network.

Instance norm includes padding in its statistics, so training and prediction must pad a scan identically.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class PaddingSpec(NamedTuple):
    """A network's constraints on the spatial shape of its input, in voxels per axis."""

    multiples: Sequence[int]
    """Each size must be divisible by its entry."""
    min_shape: Sequence[int]
    """A network that was trained on uncropped scans has seen no smaller input."""

    def compute_padded_shape(self, shape: Sequence[int]) -> list[int]:
        """Return the smallest valid shape that contains `shape`."""
        padded_shape = []
        for size, multiple, min_size in zip(shape, self.multiples, self.min_shape, strict=True):
            bottleneck_size = math.ceil(max(size, min_size) / multiple)
            padded_shape.append(max(2, bottleneck_size) * multiple)  # instance norm needs more than one voxel
        return padded_shape

    def compute_crop_margins(self, image: Tensor) -> list[int]:
        """Return the margins that crop `image` (B, C, ...) to the padded shape of its nonzero bounding box.

        They are in the order of `F.pad`: before and after each axis, last axis first.
        """
        starts, lengths = _find_nonzero_bbox(image)
        padded_shape = self.compute_padded_shape(lengths)
        margins: list[int] = []
        for size, start, length, padded_size in zip(image.shape[2:], starts, lengths, padded_shape, strict=True):
            excess = max(0, size - padded_size)
            centered_start = start - (padded_size - length) // 2
            before = min(max(0, centered_start), excess)
            margins = [before, excess - before, *margins]
        return margins


def _find_nonzero_bbox(image: Tensor) -> tuple[list[int], list[int]]:
    """Return the start and the length of the nonzero voxels along each spatial axis. Both are 0 if there are none."""
    is_nonzero = image != 0
    starts = []
    lengths = []
    for dim in range(2, image.ndim):
        other_dims = [other for other in range(image.ndim) if other != dim]
        indices = is_nonzero.any(other_dims).nonzero().flatten().tolist()
        starts.append(indices[0] if indices else 0)
        lengths.append(indices[-1] + 1 - indices[0] if indices else 0)
    return starts, lengths
