"""Keep only the largest connected component of pseudo-labels, for classes that have one in the labeled cases."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from nnunet_wtext.datasets.dataset_json import get_foreground_classes
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.training.batches.batch import encode_labels
from nnunet_wtext.training.batches.sampling import PatchSampler

logger = logging.getLogger(__name__)

MAX_GRID_SIZE = {2: 64, 3: 32}
"""Cells per axis of the grid on which components are found, in 2D and 3D. Components that nearly touch merge."""
MAX_CALIBRATION_CASES = 100
"""Number of labeled cases, and of their patches, that decide which classes are safe to filter."""
NUM_MERGE_ITERATIONS = 8
MAX_CHANGED_FRACTION = 0.03
"""Fraction of labeled patches that a safe filter may change: a patch's border can split one object in two."""


def keep_largest_component(masks: Tensor) -> Tensor:
    """Keep the largest connected component in each sample and channel of boolean (B, K, *size) `masks`.

    The number of device operations is fixed, so the host never synchronizes with the GPU.
    """
    shape = masks.shape[2:]
    cell_size = [math.ceil(side / MAX_GRID_SIZE[len(shape)]) for side in shape]
    avg_pool = F.avg_pool2d if len(shape) == 2 else F.avg_pool3d
    voxel_counts = avg_pool(masks.float(), cell_size, ceil_mode=True, divisor_override=1)
    occupied = (voxel_counts > 0).flatten(2)
    # Shiloach-Vishkin: each cell points to a parent. Adjacent trees are merged, then the paths are compressed.
    parent = torch.arange(occupied.shape[2], device=masks.device).expand_as(occupied)
    for _ in range(NUM_MERGE_ITERATIONS):
        neighbor_max = _dilate_grid((parent * occupied).view_as(voxel_counts)).flatten(2) * occupied
        parent = parent.maximum(neighbor_max).scatter_reduce(2, parent, neighbor_max, "amax")
        for _ in range(2):
            parent = parent.gather(2, parent)
    component_sizes = torch.zeros_like(voxel_counts).flatten(2).scatter_add_(2, parent, voxel_counts.flatten(2))
    is_largest = (parent == component_sizes.argmax(2, keepdim=True)).view_as(voxel_counts)
    for dim, (side, cell_side) in enumerate(zip(shape, cell_size, strict=True), start=2):
        is_largest = is_largest.index_select(dim, torch.arange(side, device=masks.device) // cell_side)
    return masks & is_largest


def _dilate_grid(grid: Tensor) -> Tensor:
    """Return the maximum over each cell's 3x3 or 3x3x3 neighborhood."""
    for dim in range(2, grid.ndim):
        source = grid
        grid = source.clone()
        length = source.shape[dim] - 1
        for start in (0, 1):
            grid.narrow(dim, start, length).clamp_(min=source.narrow(dim, 1 - start, length))
    return grid


def _compute_changed_fraction(batches: Iterable[Tensor]) -> Tensor:
    """Return the fraction of non-empty masks that filtering changes, for the whole foreground and for each class.

    It is NaN for a class that no sample contains.
    """
    is_changed = []
    is_present = []
    for foreground in batches:
        masks = torch.cat((foreground.any(1, keepdim=True), foreground), 1)
        is_changed.append((keep_largest_component(masks) != masks).flatten(2).any(2))
        is_present.append(masks.flatten(2).any(2))
    return torch.cat(is_changed).sum(0) / torch.cat(is_present).sum(0)


def _iter_volume_labels(sampler: PatchSampler) -> Iterator[Tensor]:
    for case in sampler.cases[:MAX_CALIBRATION_CASES]:
        yield torch.tensor(sampler.store[case].read_subsampled_labels())


def _iter_patch_labels(sampler: PatchSampler) -> Iterator[Tensor]:
    num_patches = MAX_CALIBRATION_CASES
    if sampler.samples_whole_volumes:
        num_patches = min(len(sampler.cases), num_patches)
    for index in range(num_patches):
        (spec,) = sampler.sample_patches([0], num_patches, range(index, index + 1), oversample_fraction=1)
        yield sampler.crop_patches([spec], spec.size).untransformed.labels[0]


@dataclass(frozen=True)
class ComponentFilter:
    """Keeps the largest component of the whole foreground if `filter_foreground`, then of each of `class_indices`."""

    filter_foreground: bool = False
    class_indices: tuple[int, ...] = ()

    @classmethod
    def from_reference_masks(cls, volumes: Iterable[Tensor], patches: Iterable[Tensor]) -> "ComponentFilter":
        """Build the filter that changes none of `volumes`, and less than `MAX_CHANGED_FRACTION` of `patches`.

        Both yield boolean (B, K, *size) masks of the K foreground classes.
        """
        preserves_volumes = _compute_changed_fraction(volumes) == 0
        preserves_patches = _compute_changed_fraction(patches) < MAX_CHANGED_FRACTION
        is_foreground_safe, *is_class_safe = (preserves_volumes & preserves_patches).tolist()
        class_indices = tuple(index for index, is_safe in enumerate(is_class_safe) if is_safe)
        return cls(filter_foreground=is_foreground_safe, class_indices=class_indices)

    @classmethod
    def from_plan(cls, plan: Plan, labeled_sampler: PatchSampler) -> "ComponentFilter":
        """Build the filter that the option `component_filter` selects. "safe" is calibrated on the labeled cases."""
        class_names = list(get_foreground_classes(plan.description))
        if plan.options.component_filter == "always":
            return cls(class_indices=tuple(range(len(class_names))))
        if plan.options.component_filter != "safe":
            return cls()

        def encode_foreground(labels: Tensor) -> Tensor:
            target, _ = encode_labels(labels[None], plan.labels)
            return target[:, -len(class_names) :]

        sampler = PatchSampler(labeled_sampler.cases, plan, padding_spec=labeled_sampler.padding_spec)
        component_filter = cls.from_reference_masks(
            volumes=map(encode_foreground, _iter_volume_labels(sampler)),
            patches=map(encode_foreground, _iter_patch_labels(sampler)),
        )
        filtered_names = [class_names[index] for index in component_filter.class_indices]
        if component_filter.filter_foreground:
            filtered_names.insert(0, "the whole foreground")
        logger.info("Pseudo-labels keep only the largest component of: %s.", ", ".join(filtered_names) or "nothing")
        return component_filter

    def __call__(self, foreground: Tensor) -> Tensor:
        """Filter the boolean (B, K, *size) masks of the K foreground classes."""
        if self.filter_foreground:
            foreground = foreground & keep_largest_component(foreground.any(1, keepdim=True))
        if not self.class_indices:
            return foreground
        channels = list(foreground.split(1, 1))
        filtered = keep_largest_component(torch.cat([channels[index] for index in self.class_indices], 1))
        for index, channel in zip(self.class_indices, filtered.split(1, 1), strict=True):
            channels[index] = channel
        return torch.cat(channels, 1)
