"""Quality control of predictions: the measurements and flags of a mask, and overlays.pdf."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any

import cc3d
import numpy as np
import torch
from torch import Tensor

from nnunet_wtext.datasets.dataset_json import get_foreground_classes
from nnunet_wtext.errors import ValidationIssue
from nnunet_wtext.inference.model import Model, PreprocessedInput
from nnunet_wtext.inference.postprocessing import select_labels
from nnunet_wtext.inference.training_statistics import compute_voxel_volume_ml, subsample_volume
from nnunet_wtext.io.scan import compute_bounding_box
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.utils import files
from nnunet_wtext.utils.slice_overlay import SliceOverlay, extract_slice_overlay

OVERLAYS_FILE = "overlays.pdf"
_OVERLAYS_PER_PAGE = 12
_OVERLAYS_PER_ROW = 4
_MAX_CAPTION_LENGTH = 45
_VOXELS_PER_CHUNK = 2**22
_CONFIDENCE_SAMPLE_VOXELS = 500_000
_PDF_CREATOR = "nnunet_wtext"


@dataclass(frozen=True)
class QualityReport:
    """The quality control results of one case."""

    flags: list[str]
    """The reasons to review the mask."""
    measurements: dict[str, Any] = field(default_factory=dict)
    """The confidence, and each class's volume and component count, by column of summary.csv."""
    overlay: SliceOverlay | None = None


def assess_prediction(
    model: Model, preprocessed: PreprocessedInput, logits: Tensor, mask: np.ndarray, *, with_overlay: bool
) -> QualityReport:
    """Measure each class in `mask`, and flag the differences from the training scans of `model`."""
    image, properties = preprocessed
    plan = model.plan
    measurements: dict[str, Any] = {}
    volumes_ml = {}
    counts = _count_voxels_and_components(mask, get_foreground_classes(plan.description))
    for name, (voxel_count, component_count) in counts.items():
        volumes_ml[name] = voxel_count * compute_voxel_volume_ml(properties["spacing"])
        measurements[f"{name} ml"] = volumes_ml[name]
        measurements[f"{name} components"] = component_count
    measurements["confidence"] = compute_confidence(logits, plan.labels.has_regions)
    flags = model.training_statistics.find_outlier_flags(plan, image.numpy(), properties, volumes_ml)
    overlay = _build_overlay(plan, preprocessed, mask) if with_overlay else None
    return QualityReport(flags, measurements, overlay)


def _count_voxels_and_components(mask: np.ndarray, classes: Mapping[str, list[int]]) -> dict[str, tuple[int, int]]:
    """Return the voxel count and the connected component count of each class."""
    mask = mask[compute_bounding_box(mask)]
    counts: dict[str, tuple[int, int]] = {}
    if any(len(label_values) > 1 for label_values in classes.values()):  # regions overlap, so each is counted alone
        for name, label_values in classes.items():
            region_mask = select_labels(mask, label_values).view(np.uint8)
            counts |= _count_voxels_and_components(region_mask, {name: [1]})
        return counts

    mask = np.ascontiguousarray(mask)
    component_ids, num_components = cc3d.connected_components(mask, connectivity=26, return_N=True)
    component_labels = np.zeros(num_components + 1, mask.dtype)
    component_sizes = np.zeros(num_components + 1, np.int64)
    for start in range(0, mask.size, _VOXELS_PER_CHUNK):  # in chunks, because indexing copies the IDs to 64 bits
        chunk = slice(start, start + _VOXELS_PER_CHUNK)
        labels = mask.ravel()[chunk]
        is_foreground = labels > 0
        foreground_ids = component_ids.ravel()[chunk][is_foreground]
        component_labels[foreground_ids] = labels[is_foreground]
        component_sizes += np.bincount(foreground_ids, minlength=num_components + 1)
    for name, (label_value,) in classes.items():
        is_in_class = component_labels == label_value
        counts[name] = (int(component_sizes[is_in_class].sum()), int(is_in_class.sum()))
    return counts


@torch.inference_mode()
def compute_confidence(logits: Tensor, has_regions: bool) -> float:
    """Return the soft Dice of the probabilities and their own mask, averaged over the predicted classes, or 0."""
    sample = subsample_volume(logits, _CONFIDENCE_SAMPLE_VOXELS).float().flatten(1)
    if has_regions:
        probabilities = sample.sigmoid()
        prediction = sample > 0
    else:
        probabilities = sample.softmax(0)[1:]
        prediction = (sample == sample.amax(0))[1:]
    dice = 2 * (probabilities * prediction).sum(1) / (probabilities.sum(1) + prediction.sum(1))
    return float(dice[prediction.any(1)].mean().nan_to_num(0))


def _build_overlay(plan: Plan, preprocessed: PreprocessedInput, mask: np.ndarray) -> SliceOverlay:
    """Overlay `mask` on the network input, to whose grid it is resampled by nearest neighbor."""
    image, properties = preprocessed
    crop = tuple(slice(*bounds) for bounds in properties["bbox_used_for_cropping"])
    cropped_mask = mask.transpose(plan.transpose_forward)[crop]
    nearest_indices = [
        ((np.arange(image_size) + 0.5) * mask_size / image_size).astype(int)
        for mask_size, image_size in zip(cropped_mask.shape, image.shape[1:], strict=True)
    ]
    resampled_mask = cropped_mask[np.ix_(*nearest_indices)]
    _, network_spacing = plan.get_resampling_spacings(properties["spacing"])
    return extract_slice_overlay("", image[0].numpy(), resampled_mask, np.array(network_spacing))


def make_kept_file_warning(path: Path) -> ValidationIssue:
    """Return the warning for a report at `path` that may hold the user's work."""
    problem = "was not written by wtext, or has been changed since, so it was kept"
    return ValidationIssue(path, problem, "move it, or add --overwrite", fatal=False)


def write_overlays(directory: Path, reports: Mapping[str, QualityReport], overwrite: bool) -> list[ValidationIssue]:
    """Write overlays.pdf: flagged cases first, then by ascending confidence. Return a warning if the file is kept."""
    from matplotlib.backends.backend_pdf import PdfPages

    from nnunet_wtext.utils.visualization import plot_montage

    path = directory / OVERLAYS_FILE
    if path.exists() and not overwrite and f"/Creator ({_PDF_CREATOR})".encode() not in path.read_bytes():
        return [make_kept_file_warning(path)]
    names = sorted(reports, key=lambda name: (not reports[name].flags, reports[name].measurements.get("confidence", 0)))
    overlays = []
    for name in names:
        report = reports[name]
        if report.overlay:
            confidence = report.measurements["confidence"]
            caption = "; ".join(report.flags)[:_MAX_CAPTION_LENGTH] or f"confidence {confidence:.3f}"
            overlays.append(report.overlay._replace(title=f"{name}\n{caption}"))
    if overlays:
        with (
            files.write_atomically(path) as temporary_path,
            PdfPages(temporary_path, metadata={"Creator": _PDF_CREATOR}) as pdf,
        ):
            for page_overlays in batched(overlays, _OVERLAYS_PER_PAGE):
                pdf.savefig(plot_montage(page_overlays, _OVERLAYS_PER_ROW))
    return []
