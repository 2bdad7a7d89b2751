"""Score validation patches, and run a fold's final validation in nnU-Net's format."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from nnunetv2.evaluation.evaluate_predictions import compute_metrics, save_summary_json
from nnunetv2.utilities.json_export import recursive_fix_for_json_export
from torch import Tensor, nn

from nnunet_wtext.datasets.layout import REFERENCE_DIRECTORY
from nnunet_wtext.datasets.preprocessed import PreprocessedCase, report_damaged_case
from nnunet_wtext.inference.masks import MaskWriter
from nnunet_wtext.inference.predictor import Predictor
from nnunet_wtext.integration import compat
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.io.reader_geometry import GEOMETRY_KEY, ReaderGeometry
from nnunet_wtext.losses.segmentation import SegmentationLoss
from nnunet_wtext.plans.labels import Region
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.training.batches.batch import Batch
from nnunet_wtext.training.run.distributed import DistributedContext
from nnunet_wtext.utils import files
from nnunet_wtext.utils.files import Json
from nnunet_wtext.utils.runtime import map_in_threads

logger = logging.getLogger(__name__)


class _CasePrediction(NamedTuple):
    name: str
    logits: Tensor
    properties: Json


def compute_validation_outputs(criterion: SegmentationLoss, logits: Tensor, batch: Batch) -> dict[str, np.ndarray]:
    """Return the loss and the per-class tp, fp and fn, as nnU-Net's `validation_step` does."""
    tp, fp, fn = criterion.get_tp_fp_fn(logits, batch.target, batch.weight)
    outputs = {"loss": criterion(logits, batch.target, batch.weight), "tp_hard": tp, "fp_hard": fp, "fn_hard": fn}
    return {name: value.cpu().numpy() for name, value in outputs.items()}


def validate_fold(
    plan: Plan,
    network: nn.Module,
    cases: Sequence[PreprocessedCase],
    output_directory: Path,
    *,
    distributed_context: DistributedContext,
    mirror_axes: Sequence[int] | None,
    save_probabilities: bool,
) -> float:
    """Write the mask of each case and summary.json, without worker processes. Return the mean foreground Dice.

    Every rank must call this function: they share the `cases`.
    """
    predictor = Predictor([network], plan, mirror_axes, distributed_context.device, plan.options.mixed_precision)
    writer = MaskWriter(plan, keep_labels=True)  # nnU-Net's own commands read this directory
    geometry = ReaderGeometry(plan.planned_reader)
    reference_directory = cases[0].directory.parent / REFERENCE_DIRECTORY
    labels = plan.labels
    classes: Sequence[Region] = labels.foreground_regions if labels.has_regions else labels.foreground_labels

    if distributed_context.rank == 0:
        files.remove_temporary_files(output_directory)  # nnU-Net would take a killed run's partial mask for a case
    distributed_context.barrier()

    def write_and_score(prediction: _CasePrediction) -> Json:
        name, logits, properties = prediction
        if geometry.is_supported and GEOMETRY_KEY not in properties:  # nnU-Net keeps one of a header's two matrices
            reference = read_scan(reference_directory / f"{name}{plan.file_ending}")
            properties = {**properties, GEOMETRY_KEY: geometry.get_properties(reference)[GEOMETRY_KEY]}
        path = writer.write_logits(logits, properties, output_directory / name, plan.file_ending, save_probabilities)
        reference_path = reference_directory / path.name
        return compute_metrics(str(reference_path), str(path), writer.reader, classes, labels.ignore_label)

    local_cases = cases[distributed_context.rank :: distributed_context.world_size]
    predictions = (_predict_case(predictor, case) for case in local_cases)
    local_results = list(map_in_threads(write_and_score, predictions, num_workers=2))
    results = []
    for rank_results in distributed_context.all_gather(local_results):
        results.extend(rank_results)

    summary = _build_summary(results, classes)
    if distributed_context.rank == 0:
        with files.write_atomically(output_directory / "summary.json") as temporary_path:
            save_summary_json(summary, str(temporary_path))
    return summary["foreground_mean"]["Dice"]


def _predict_case(predictor: Predictor, case: PreprocessedCase) -> _CasePrediction:
    logger.info("predicting %s", case.name)
    with report_damaged_case(case.directory, case.name):
        image_array, _ = compat.open_arrays(case.directory, case.name)
        image = image_array[:]
        properties = compat.load_properties(case.directory, case.name)
    logits = predictor.predict_logits(torch.tensor(image)).cpu()
    return _CasePrediction(case.name, logits, properties)


def _build_summary(results: list[Json], classes: Sequence[Region]) -> Json:
    """Return the content of nnU-Net's summary.json, from each case's result of `compute_metrics`."""
    results = sorted(results, key=lambda result: result["reference_file"])
    metric_names = list(results[0]["metrics"][classes[0]])
    class_means: dict[Region, dict[str, float]] = {}
    for region in classes:
        class_means[region] = {}
        for name in metric_names:
            class_means[region][name] = _compute_nanmean([result["metrics"][region][name] for result in results])
    foreground_mean = {}
    for name in metric_names:
        foreground_mean[name] = _compute_nanmean([class_means[region][name] for region in classes])
    for result in results:
        recursive_fix_for_json_export(result)
    recursive_fix_for_json_export(class_means)
    return {"metric_per_case": results, "mean": class_means, "foreground_mean": foreground_mean}


def _compute_nanmean(values: Sequence[float]) -> float:
    """Return the mean of the values that are not NaN. Unlike `np.nanmean`, do not warn if there is none."""
    valid_values = [value for value in values if not np.isnan(value)]
    return float(np.mean(valid_values)) if valid_values else float("nan")
