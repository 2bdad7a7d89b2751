"""Augment the crops that a worker has read, on the training device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nnunet_wtext.training.batches.augmentation_pipeline import IntensityTransformParams
from nnunet_wtext.training.batches.intensity import copy_to_device, to_device

PADDING_LABEL = -1
"""The label of voxels outside the scan."""
_MAX_LABELS_PER_CHUNK = 4


class SubBatch(NamedTuple):
    """The samples at `batch_indices` of a batch."""

    batch_indices: np.ndarray
    image: Tensor
    labels: Tensor


class Crops(NamedTuple):
    """A worker's output for one batch: the voxels, and the augmentation parameters that `augment_batch` applies."""

    untransformed: SubBatch
    """The patches that are neither rotated nor scaled, at their final size."""
    affine_transformed: SubBatch
    """For each other patch, the box of its scan from which it is resampled."""
    affine_matrices: np.ndarray
    """One `affine_grid` matrix per sample of `affine_transformed`, for its last two or three axes."""
    max_label: int
    """The highest label in `affine_transformed`."""
    intensity_params: Sequence[IntensityTransformParams]
    masked_channels: Sequence[int]
    """Image channels that are set to 0 outside the scan."""


class AugmentedBatch(NamedTuple):
    """Augmented (B, C, *size) patches with their (B, 1, *size) label maps."""

    image: Tensor
    clean: Tensor
    """`image` without intensity augmentation."""
    labels: Tensor


def augment_batch(crops: Crops, device: torch.device, generator: torch.Generator) -> AugmentedBatch:
    """Copy `crops` to `device`, and apply their spatial and intensity transforms. `generator` draws the noise."""
    clean, labels = _assemble_patches(crops, device)
    image = clean.clone() if crops.intensity_params else clean
    flat_channels = image.flatten(0, 1)
    for kernel, rows, parameters in crops.intensity_params:
        indices = to_device(rows, image)
        transformed = kernel(flat_channels.index_select(0, indices), parameters, generator)
        flat_channels.index_copy_(0, indices, transformed)
    for channel in crops.masked_channels:
        is_padding = labels.select(1, 0) == PADDING_LABEL
        image.select(1, channel).masked_fill_(is_padding, 0)
        clean.select(1, channel).masked_fill_(is_padding, 0)
    return AugmentedBatch(image=image, clean=clean, labels=labels)


def _assemble_patches(crops: Crops, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the image and labels of all samples on `device`, spatially transformed and in batch order."""
    image = copy_to_device(crops.untransformed.image, device)
    labels = copy_to_device(crops.untransformed.labels, device)
    source = crops.affine_transformed
    if len(source.batch_indices) == 0:
        return image, labels
    source_image = copy_to_device(source.image, device)
    source_labels = copy_to_device(source.labels, device)
    matrices = to_device(crops.affine_matrices, source_image)
    resampled_image, resampled_labels = apply_affine_transform(
        source_image, source_labels, matrices, size=image.shape[2:], max_label=crops.max_label
    )
    batch_indices = np.concatenate((crops.untransformed.batch_indices, source.batch_indices))
    order = to_device(np.argsort(batch_indices), image)
    image = torch.cat((image, resampled_image)).index_select(0, order)
    labels = torch.cat((labels, resampled_labels)).index_select(0, order)
    return image, labels


def apply_affine_transform(
    image: Tensor, labels: Tensor, matrices: Tensor, size: Sequence[int], max_label: int
) -> tuple[Tensor, Tensor]:
    """Resample `image` and `labels` linearly to `size`, with one `affine_grid` matrix per sample.

    As in nnU-Net, each voxel takes the label whose interpolated mask is highest. 2D `matrices` on a 3D image
    transform each slice.
    """
    num_axes = matrices.shape[1]
    grid = F.affine_grid(matrices, [len(image), 1, *size[-num_axes:]], align_corners=False)

    def resample_tensor(tensor: Tensor) -> Tensor:
        resampled = F.grid_sample(tensor.flatten(1, -num_axes - 1), grid, align_corners=False)
        return resampled.view(*tensor.shape[:2], *size)

    best_label = torch.full((len(image), 1, *size), PADDING_LABEL, dtype=labels.dtype, device=image.device)
    best_score = torch.zeros_like(best_label, dtype=image.dtype)
    total_score = torch.zeros_like(best_label, dtype=image.dtype)
    for start in range(0, max_label + 1, _MAX_LABELS_PER_CHUNK):
        values = range(start, min(start + _MAX_LABELS_PER_CHUNK, max_label + 1))
        masks = torch.cat([labels == value for value in values], 1)
        scores = resample_tensor(masks.to(image.dtype))
        for value, score in zip(values, scores.split(1, 1), strict=True):
            best_label.masked_fill_(score > best_score, value)
            best_score = torch.maximum(best_score, score)
            total_score.add_(score)
    best_label.masked_fill_(1 - total_score > best_score, PADDING_LABEL)
    return resample_tensor(image), best_label
