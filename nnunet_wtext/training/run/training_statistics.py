"""Record statistics of the training scans, against which `wtext predict` checks new scans."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnunet_wtext.datasets.dataset_json import get_foreground_classes
from nnunet_wtext.datasets.layout import FINGERPRINT_FILE
from nnunet_wtext.datasets.preprocessed import PreprocessedCase, report_damaged_case
from nnunet_wtext.inference.storage_orientation import get_case_permutation
from nnunet_wtext.inference.training_statistics import (
    TRAINING_STATISTICS_FILE,
    TrainingStatistics,
    compute_intensity_quantiles,
    compute_voxel_volume_ml,
    measure_body_size,
)
from nnunet_wtext.integration import compat
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.training.batches.data_loader import BatchGenerator
from nnunet_wtext.utils import files

MAX_SAMPLED_CASES = 24
"""The most cases that are measured of each of the training, validation and unlabeled sets."""


def save_training_statistics(model_directory: Path, batch_generator: BatchGenerator) -> None:
    """Measure a sample of the labeled and unlabeled cases, unless another fold has written the statistics."""
    if (model_directory / TRAINING_STATISTICS_FILE).is_file():
        return
    plan = batch_generator.labeled_sampler.plan
    median_spacing = np.take(plan.source["original_median_spacing_after_transp"], plan.transpose_backward).tolist()
    _, target_spacing = plan.get_resampling_spacings(median_spacing)
    voxel_volume_ml = compute_voxel_volume_ml(target_spacing)

    samplers = [batch_generator.labeled_sampler, batch_generator.validation_sampler]
    if batch_generator.unlabeled_sampler is not None:
        samplers.append(batch_generator.unlabeled_sampler)
    intensity_quantiles = []
    body_sizes = []
    class_volumes = []
    permutations = []
    for sampler in samplers:
        for case in _subsample_cases(sampler.cases):
            image, labels = sampler.store[case].read_arrays()
            intensity_quantiles.append(compute_intensity_quantiles(image))
            body_sizes.append(measure_body_size(plan, image, median_spacing))
            if sampler is not batch_generator.unlabeled_sampler:
                class_volumes.append(_compute_class_volumes(labels, plan, voxel_volume_ml))
                with report_damaged_case(*case):
                    permutations.append(get_case_permutation(compat.load_properties(*case)))

    spacings = files.read_json(model_directory / FINGERPRINT_FILE)["spacings"]
    statistics = TrainingStatistics.from_measurements(
        plan, spacings, intensity_quantiles, class_volumes, body_sizes, permutations
    )
    statistics.write_json(model_directory)


def _subsample_cases(cases: Sequence[PreprocessedCase]) -> Sequence[PreprocessedCase]:
    stride = math.ceil(len(cases) / MAX_SAMPLED_CASES)
    return cases[::stride]


def _compute_class_volumes(labels: np.ndarray, plan: Plan, voxel_volume_ml: float) -> list[float]:
    """Return the volume of each foreground class or region in `labels`, in ml."""
    voxel_counts = np.bincount(labels[labels > 0], minlength=max(plan.labels.all_labels) + 1)
    classes = get_foreground_classes(plan.description)
    return [voxel_counts[label_values].sum() * voxel_volume_ml for label_values in classes.values()]
