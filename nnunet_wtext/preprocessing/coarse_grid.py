"""The coarse grid of a whole-volume plan: its upper bound on Dice, and preprocessing on it."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape

from nnunet_wtext.datasets.dataset_json import get_foreground_classes
from nnunet_wtext.datasets.layout import REFERENCE_DIRECTORY, Dataset
from nnunet_wtext.errors import WtextError
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.preprocessing.cache import PreprocessingCache
from nnunet_wtext.preprocessing.resampling import get_anisotropic_axis, resample_in_slabs
from nnunet_wtext.utils.dice import compute_dice
from nnunet_wtext.utils.runtime import map_in_threads

logger = logging.getLogger(__name__)

MIN_ROUND_TRIP_DICE = 0.5
MAX_CASES_PER_CLASS = 20


def compute_round_trip_dice(mask: np.ndarray, spacing: Sequence[float], grid_spacing: Sequence[float]) -> float:
    """Return the Dice of the boolean `mask` with itself after resampling from `spacing` to `grid_spacing` and back."""
    grid_shape = np.maximum(compute_new_shape(mask.shape, spacing, grid_spacing), 1).tolist()
    nearest_axis = get_anisotropic_axis(spacing, grid_spacing)
    reference = torch.from_numpy(np.ascontiguousarray(mask))
    resampled = reference
    for shape in (grid_shape, mask.shape):
        slabs = resample_in_slabs(resampled[None], shape, nearest_axis)
        resampled = torch.cat([slab[0] >= 0.5 for _, slab in slabs])
    tp = (resampled & reference).count_nonzero()
    fp = resampled.count_nonzero() - tp
    fn = reference.count_nonzero() - tp
    return float(compute_dice(tp, fp, fn))


def compute_dice_upper_bounds(mask_paths: Sequence[Path], plan: Plan) -> dict[str, float]:
    """Return the mean round-trip Dice by class name, over the first `MAX_CASES_PER_CLASS` masks with that class."""
    classes = get_foreground_classes(plan.description)
    scores_by_class: dict[str, list[float]] = {name: [] for name in classes}
    reader = plan.plans_manager.image_reader_writer_class()
    for segmentation, properties in map_in_threads(lambda path: reader.read_seg(str(path)), mask_paths, num_workers=1):
        spacing, grid_spacing = plan.get_resampling_spacings(properties["spacing"])
        for name, label_values in classes.items():
            if len(scores_by_class[name]) == MAX_CASES_PER_CLASS:
                continue
            mask = np.isin(segmentation[0], label_values).transpose(plan.transpose_forward)
            if mask.any():
                scores_by_class[name].append(compute_round_trip_dice(mask, spacing, grid_spacing))
        if all(len(scores) == MAX_CASES_PER_CLASS for scores in scores_by_class.values()):
            break
    return {name: float(np.mean(scores)) for name, scores in scores_by_class.items() if scores}


def check_dice_upper_bounds(plan: Plan) -> None:
    """Log each class's upper bound on Dice at the spacing of `plan`. Raise if one is below `MIN_ROUND_TRIP_DICE`."""
    dataset = Dataset(plan.dataset_name)
    mask_paths = sorted((dataset.preprocessed / REFERENCE_DIRECTORY).glob(f"[!.]*{plan.file_ending}"))
    upper_bounds = compute_dice_upper_bounds(mask_paths, plan)
    logger.info("Best Dice on this grid: %s", ", ".join(f"{name} {dice:.3f}" for name, dice in upper_bounds.items()))
    erased_classes = [name for name, dice in upper_bounds.items() if dice < MIN_ROUND_TRIP_DICE]
    if erased_classes:
        raise WtextError(
            f"A grid of {plan.spacing} mm erases {', '.join(erased_classes)} "
            f"(Dice below {MIN_ROUND_TRIP_DICE} after resampling). Train on patches, with nnUNetTrainerSupervised. "
            "Or allow a finer grid, with as much memory as your GPU has: "
            f"`wtext configure {dataset.number} finer memory_gb=40`."
        )


def preprocess_on_coarse_grid(plan: Plan) -> None:
    """Preprocess the labeled cases for `plan`. Without raw scans, check that they are already preprocessed."""
    dataset = Dataset(plan.dataset_name)
    cache = PreprocessingCache(dataset.preprocessed / plan.data_identifier, plan)
    cases = dataset.list_labeled_cases(plan.description) if dataset.has_raw else []
    if cases:
        cache.sync_cases(cases)
    else:
        cache.read_digests()  # raises if the cache is incomplete
