"""Sub-pixel upsampling: linear interpolation of a coarse grid, plus a predicted correction for each voxel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


class SubPixelOutput(NamedTuple):
    """A full-resolution tensor, stored on a coarse grid whose cells span `factors` voxels along each axis."""

    coarse: Tensor
    """(B, C, *coarse_shape)."""
    corrections: Tensor
    """(B, voxels per cell * C, *coarse_shape)."""

    def to_full_resolution(self, factors: Sequence[int]) -> Tensor:
        """Return the (B, C, *full_shape) tensor, where `full_shape` is `coarse_shape` times `factors`."""
        batch_size, num_channels, *coarse_shape = self.coarse.shape
        num_axes = len(factors)
        full_shape = [size * factor for size, factor in zip(coarse_shape, factors, strict=True)]
        if num_axes == 2:
            interpolated = F.interpolate(self.coarse, full_shape, mode="bilinear")
        else:
            interpolated = F.interpolate(self.coarse.contiguous(), full_shape, mode="trilinear")
        # Pixel shuffle: (B, *factors, C, *coarse_shape) to (B, C, size 0, factor 0, size 1, factor 1, ...).
        corrections = self.corrections.reshape(batch_size, *factors, num_channels, *coarse_shape)
        dim_order = [0, 1 + num_axes]
        for axis in range(num_axes):
            dim_order += [2 + num_axes + axis, 1 + axis]
        return interpolated + corrections.permute(*dim_order).reshape(batch_size, num_channels, *full_shape)

    def sample_at_offset(self, offset: Sequence[int], factors: Sequence[int]) -> Tensor:
        """Return the voxel at `offset` in each cell of `to_full_resolution`, without computing the other voxels."""
        x = self.coarse.float().contiguous()
        for dim, (index, factor) in enumerate(zip(offset, factors, strict=True), start=2):
            shift = (index + 0.5) / factor - 0.5  # from the cell's center, in cells
            if shift != 0:
                x = x.lerp(_get_neighbors(x, dim, is_next=shift > 0), abs(shift))
        num_channels = x.shape[1]
        first_channel = num_channels * int(np.ravel_multi_index(offset, factors))
        return x + self.corrections.narrow(1, first_channel, num_channels)


def _get_neighbors(x: Tensor, dim: int, *, is_next: bool) -> Tensor:
    """Return the next or the previous element of each element along `dim`, replicating the border."""
    last = x.shape[dim] - 1
    if is_next:
        return torch.cat([x.narrow(dim, 1, last), x.narrow(dim, last, 1)], dim)
    return torch.cat([x.narrow(dim, 0, 1), x.narrow(dim, 0, last)], dim)
