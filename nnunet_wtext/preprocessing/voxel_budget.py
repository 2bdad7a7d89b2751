"""Choose a spacing and a patch size for a budget of voxels, so that a step costs about the same on any dataset."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnunet_wtext.datasets.layout import Dataset
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.plans.topology import Architecture, fit_architecture
from nnunet_wtext.preprocessing.coarse_grid import compute_dice_upper_bounds

SPACING_FACTORS = (1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
"""Multiples of the finest planned spacing. Few steps let similar datasets get the same."""
MIN_PATCH_COVERAGE = 0.5
"""The spacing grows until a patch holds this fraction of the median scan."""
MIN_ROUND_TRIP_DICE = 0.95
"""It stops earlier if a class's masks would keep less Dice than this on the coarser grid."""
MAX_CHECKED_MASKS = 6


def select_spacing(plan: Plan, patch_voxels: int) -> list[float]:
    """Return the spacing at which `patch_voxels` voxels give enough context, and lose no thin structure.

    Without the raw dataset, no other spacing can be preprocessed, so it is that of `plan`.
    """
    dataset = Dataset(plan.dataset_name)
    spacing = plan.spacing
    if not dataset.has_raw:
        return spacing
    mask_paths = [case.mask for case in dataset.list_labeled_cases(plan.description) if case.mask]
    mask_paths = mask_paths[:: math.ceil(len(mask_paths) / MAX_CHECKED_MASKS)]
    for factor in SPACING_FACTORS:
        if patch_voxels >= MIN_PATCH_COVERAGE * _compute_median_shape(plan, spacing).prod():
            break
        candidate = [max(size, round(factor * min(plan.spacing), 4)) for size in plan.spacing]
        upper_bounds = compute_dice_upper_bounds(mask_paths, replace(plan, spacing=candidate))
        if min(upper_bounds.values(), default=1) < MIN_ROUND_TRIP_DICE:
            break
        spacing = candidate
    return spacing


def select_patch_size(plan: Plan, spacing: Sequence[float], patch_voxels: int) -> list[int]:
    """Shrink the median scan at `spacing`, longest side in mm first, until it has at most `patch_voxels` voxels."""
    size = np.ceil(_compute_median_shape(plan, spacing)).astype(int)
    while True:
        architecture, patch_size = fit_architecture(plan.architecture, spacing, size.tolist())
        if count_weighted_voxels(architecture, patch_size) <= patch_voxels:
            return patch_size
        lengths = np.where(size > 1, size * np.array(spacing), 0)
        size[lengths.argmax()] -= 1


def count_weighted_voxels(architecture: Architecture, patch_size: Sequence[int]) -> int:
    """Return a patch's voxels, doubled for each axis that the first stride leaves out, since a step then costs that."""
    first_stride = architecture["arch_kwargs"]["strides"][:2][-1]
    return math.prod(patch_size) * 2 ** first_stride.count(1)


def _compute_median_shape(plan: Plan, spacing: Sequence[float]) -> np.ndarray:
    return np.array(plan.configuration_manager.median_image_size_in_voxels) * plan.spacing / spacing
