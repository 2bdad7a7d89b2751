"""nnU-Net's linear resampling, computed in slabs or tiles to bound memory use."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from nnunetv2.configuration import ANISO_THRESHOLD
from torch import Tensor

MAX_SLAB_BYTES = 256 * 2**20
TILE_SIZE = 48
"""The edge length of a tile in voxels: small enough for the CPU cache, and large enough to amortize call overhead."""


def get_anisotropic_axis(spacing: Sequence[float], new_spacing: Sequence[float]) -> int | None:
    """Return the axis that nnU-Net resamples with nearest-neighbor interpolation, or None.

    nnU-Net's own function is not used, since its module imports pandas.
    """
    for candidate in (list(spacing), list(new_spacing)):
        largest = max(candidate)
        if largest / min(candidate) > ANISO_THRESHOLD:
            return candidate.index(largest) if candidate.count(largest) == 1 else None
    return None


def resample_in_slabs(
    volume: Tensor, shape: Sequence[int], nearest_axis: int | None = None, budget_bytes: int = MAX_SLAB_BYTES
) -> Iterator[tuple[slice, Tensor]]:
    """Resample a (C, *spatial) `volume` linearly to the spatial `shape`, using about `budget_bytes` of memory.

    Yields:
        A slice of the first spatial axis of the output, and the float32 values in it.
    """
    voxels_per_row = math.prod(map(max, volume.shape[2:], shape[1:]))
    bytes_per_row = 4 * 4 * len(volume) * voxels_per_row  # four float32 copies exist at once
    rows_per_slab = max(1, budget_bytes // bytes_per_row)
    for start in range(0, shape[0], rows_per_slab):
        rows = slice(start, min(start + rows_per_slab, shape[0]))
        slab = _resample_axis(volume, 0, shape[0], rows, use_nearest=nearest_axis == 0)
        for axis in range(1, len(shape)):
            slab = _resample_axis(slab, axis, shape[axis], slice(0, shape[axis]), use_nearest=nearest_axis == axis)
        yield rows, slab


def _resample_axis(volume: Tensor, axis: int, new_size: int, output_range: slice, use_nearest: bool) -> Tensor:
    """Resample the spatial `axis` of a (C, *spatial) `volume` to `new_size`, computing only `output_range`."""
    dim = axis + 1
    old_size = volume.shape[dim]
    if old_size == new_size:
        return volume.narrow(dim, output_range.start, output_range.stop - output_range.start).float()
    centers = (torch.arange(output_range.start, output_range.stop, dtype=torch.float64) + 0.5) * (old_size / new_size)
    if use_nearest:
        return volume.index_select(dim, centers.long().to(volume.device)).float()
    positions = (centers - 0.5).clamp(0, old_size - 1)
    lower = volume.index_select(dim, positions.floor().long().to(volume.device))
    upper = volume.index_select(dim, positions.ceil().long().to(volume.device))
    broadcast_shape = [-1] + [1] * (volume.ndim - dim - 1)
    upper_weights = positions.frac().float().to(volume.device).reshape(broadcast_shape)
    return lower.float().lerp_(upper.float(), upper_weights)


def matmul_along_axis(volume: Tensor, axis: int, matrix: Tensor) -> Tensor:
    """Apply a (new_size, old_size) `matrix` to `axis` of `volume`, without permuting any axis."""
    leading_shape = volume.shape[:axis]
    trailing_shape = volume.shape[axis + 1 :]
    if trailing_shape:
        result = matrix @ volume.reshape(leading_shape.numel(), -1, trailing_shape.numel())
    else:
        result = volume @ matrix.T
    return result.reshape(*leading_shape, len(matrix), *trailing_shape)


def resample_and_argmax(logits: Tensor, shape: Sequence[int], nearest_axis: int | None, mask: np.ndarray) -> None:
    """Resample (C, D, H, W) `logits` linearly to `shape` and write their argmax to `mask`, one tile at a time.

    Interpolation is a convex combination of neighbors. So a class that is below another throughout a tile cannot be
    the argmax in it and is not resampled. Most tiles keep one or two classes.
    """
    tile_size = TILE_SIZE
    if shape[0] < TILE_SIZE // 2:  # keep the voxel count of a tile in thin volumes
        tile_size = round(math.sqrt(TILE_SIZE**3 / shape[0]))
    tiles_by_axis = [
        _split_axis_into_tiles(old_size, new_size, tile_size, use_nearest=axis == nearest_axis)
        for axis, (old_size, new_size) in enumerate(zip(logits.shape[1:], shape, strict=True))
    ]
    for tile in itertools.product(*tiles_by_axis):
        output_slices, input_slices, matrices = zip(*tile, strict=True)
        tile_logits = logits[:, *input_slices].to(torch.float32, memory_format=torch.contiguous_format)
        classes = torch.arange(len(tile_logits))
        if any(matrix is not None for matrix in matrices):
            classes = _find_candidate_classes(tile_logits)
            tile_logits = tile_logits[classes]
        if len(classes) == 1:
            mask[output_slices] = int(classes)
            continue
        for axis in reversed(range(len(matrices))):
            if matrices[axis] is not None:
                tile_logits = matmul_along_axis(tile_logits, axis + 1, matrices[axis])
        mask[output_slices] = _argmax_classes(tile_logits, classes)


def _find_candidate_classes(logits: Tensor) -> Tensor:
    """Return the class indices, except those that are everywhere below one of the three highest classes on average."""
    flat_logits = logits.flatten(1)
    classes = torch.arange(len(flat_logits))
    for top_class in flat_logits.mean(1).topk(min(3, len(flat_logits))).indices:
        max_margins = (flat_logits[classes] - flat_logits[top_class]).amax(1)
        classes = classes[max_margins >= 0]
    return classes


def _argmax_classes(logits: Tensor, classes: Tensor) -> np.ndarray:
    """Return `classes[logits.argmax(0)]` for ascending `classes`. On a CPU, `argmax(0)` is ten times slower."""
    max_class = int(classes[-1])
    reversed_classes = (max_class - classes).float().reshape(-1, 1, 1, 1)
    signs = (logits - logits.amax(0)).sign_()  # 0 at a maximum, -1 elsewhere
    # The score is negative except at a maximum, and highest for the first class with a maximum.
    scores = torch.add(reversed_classes, signs, alpha=max_class + 1, out=signs)
    return (max_class - scores.amax(0)).nan_to_num_(0).numpy()


def _split_axis_into_tiles(
    old_size: int, new_size: int, tile_size: int, use_nearest: bool
) -> list[tuple[slice, slice, Tensor | None]]:
    """Return each tile's output slice, input slice and interpolation matrix, which is None for equal sizes."""
    tiles = []
    for start in range(0, new_size, tile_size):
        output_slice = slice(start, min(start + tile_size, new_size))
        centers = (np.arange(output_slice.start, output_slice.stop) + 0.5) * (old_size / new_size)
        positions = np.floor(centers) if use_nearest else np.clip(centers - 0.5, 0, old_size - 1)
        input_slice = slice(math.floor(positions[0]), math.ceil(positions[-1]) + 1)
        matrix = None
        if old_size != new_size:
            distances = np.abs(positions[:, None] - np.arange(input_slice.start, input_slice.stop))
            matrix = torch.tensor(np.maximum(0, 1 - distances), dtype=torch.float32)
        tiles.append((output_slice, input_slice, matrix))
    return tiles
