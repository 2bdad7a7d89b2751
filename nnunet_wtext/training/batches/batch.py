"""The student's batch: one format for classes, regions, the ignore label and pseudo-labels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnunet_wtext.plans.labels import LabelManager
from nnunet_wtext.training.batches.augmentation import AugmentedBatch


class Batch(NamedTuple):
    """Patches with targets, on the training device."""

    image: Tensor
    """(B, C, *size). The student's input."""
    clean: Tensor
    """`image` without intensity augmentation: the teacher's input, and the super-resolution target."""
    target: Tensor
    """Boolean (B, K, *size), with one channel per class or region. Soft labels are float32 probabilities."""
    weight: Tensor
    """(B, 1, *size). Each voxel's weight in the loss: 0 where it is ignored."""


class Unlabelled(NamedTuple):
    """Patches of unlabeled scans. `image` and `clean` are as in `Batch`."""

    image: Tensor
    clean: Tensor
    valid_mask: Tensor
    """Boolean (B, 1, *size). False for the padding around a scan."""


def taken[B: (Batch, Unlabelled)](batch: B, samples: slice) -> B:
    """Slice every tensor of `batch` along the batch dimension."""
    return type(batch)(*(tensor[samples] for tensor in batch))


def joined(*batches: Batch) -> Batch:
    """Concatenate `batches` along the batch dimension."""
    return Batch(*(torch.cat(tensors) for tensors in zip(*batches, strict=True)))


def subsample_batch(batch: Batch, offset: Sequence[int], factors: Sequence[int]) -> Batch:
    """Keep the voxel at `offset` in each cell of `factors` voxels."""
    slices = [slice(start, None, factor) for start, factor in zip(offset, factors, strict=True)]
    return Batch(*(tensor[:, :, *slices].contiguous() for tensor in batch))


def sample_flip_axes(axes: Sequence[int] | None, rng: np.random.Generator) -> list[int]:
    """Select each of `axes` with probability 1/2."""
    return [axis for axis in axes or () if rng.integers(2)]


def random_flip_batch(batch: Batch, axes: Sequence[int] | None, rng: np.random.Generator) -> Batch:
    """Flip each sample along each of the spatial `axes` with probability 1/2, as nnU-Net does.

    Call it after copy-paste, so that both sources of a mixed patch have the same orientation.
    """
    if not axes:
        return batch
    dims_per_sample = []
    for _ in range(len(batch.image)):
        dims_per_sample.append([axis + 1 for axis in sample_flip_axes(axes, rng)])

    def flip_samples(tensor: Tensor) -> Tensor:
        return torch.stack([sample.flip(dims) for sample, dims in zip(tensor, dims_per_sample, strict=True)])

    return Batch(*map(flip_samples, batch))


def build_labeled_batch(patches: AugmentedBatch, label_manager: LabelManager) -> Batch:
    """Build a `Batch` whose target and weight encode `patches.labels`."""
    target, weight = encode_labels(patches.labels, label_manager)
    return Batch(image=patches.image, clean=patches.clean, target=target, weight=weight)


def encode_labels(labels: Tensor, label_manager: LabelManager) -> tuple[Tensor, Tensor]:
    """Convert a (B, 1, *size) label map to the `target` and `weight` of a `Batch`."""
    labels = labels.clamp(min=0)  # padding is background
    regions = label_manager.foreground_regions if label_manager.has_regions else label_manager.all_labels
    channels = []
    for region in regions:
        values = region if isinstance(region, tuple | list) else [region]
        mask = labels == int(values[0])
        for value in values[1:]:
            mask = mask | (labels == int(value))
        channels.append(mask)
    if label_manager.ignore_label is None:
        weight = torch.ones_like(labels, dtype=torch.float32)
    else:
        weight = (labels != label_manager.ignore_label).float()
    return torch.cat(channels, 1), weight


def enforce_region_hierarchy(masks: Tensor, label_manager: LabelManager) -> Tensor:
    """Convert region `masks` to a label map as nnU-Net does, and back, so that no region exceeds its parent."""
    labels = torch.zeros_like(masks[:, :1], dtype=torch.int16)
    for mask, value in zip(masks.split(1, 1), label_manager.regions_class_order, strict=True):
        labels.masked_fill_(mask, value)
    target, _ = encode_labels(labels, label_manager)
    return target
