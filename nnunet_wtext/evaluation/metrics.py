"""Overlap and surface metrics for one pair of masks.

The surface of a mask is the set of its voxels that have a face neighbor outside it. Distances are measured between
the centers of surface voxels, as in MONAI.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from nnunet_wtext.io.scan import compute_bounding_box
from nnunet_wtext.utils.dice import compute_dice

Convention = Literal["mm", "medpy-voxels"]
DEFAULT_NSD_TOLERANCE = 2.0


class Scores(NamedTuple):
    """The metrics of one class in one case. All are NaN if both masks are empty."""

    dice: float = math.nan
    jaccard: float = math.nan
    hd95: float = math.nan
    """The larger of the 95th percentiles of the two directed surface distances."""
    asd: float = math.nan
    """The mean distance from the prediction's surface to the reference's."""
    assd: float = math.nan
    """The mean distance over the voxels of both surfaces."""
    nsd: float = math.nan
    """The fraction of the voxels of both surfaces that are within the tolerance of the other surface."""
    miss: bool = False
    """True if exactly one mask is empty. Each distance is then the image's diagonal."""


METRICS = Scores._fields[:-1]


def score(
    reference: np.ndarray,
    prediction: np.ndarray,
    spacing: Sequence[float] | np.ndarray,
    *,
    tolerance: float = DEFAULT_NSD_TOLERANCE,
    convention: Convention = "mm",
) -> Scores:
    """Compute the metrics of two boolean masks. Axes of length 1 are dropped, so a single slice counts as 2D.

    Args:
        reference: The reference mask.
        prediction: The predicted mask, of the same shape.
        spacing: The voxel size in mm along each axis of the masks.
        tolerance: The distance threshold of NSD, in the unit of `convention`.
        convention: "medpy-voxels" reproduces the papers, which use MedPy 0.4 without a spacing: distances in voxels,
            HD95 over both directions pooled, and ASSD as the mean of the two directed means.
    """
    voxel_size = np.array([value for value, size in zip(spacing, reference.shape, strict=True) if size > 1])
    if convention != "mm":
        voxel_size = np.ones(len(voxel_size))
    reference = reference.squeeze()
    prediction = prediction.squeeze()
    reference_count = np.count_nonzero(reference)
    prediction_count = np.count_nonzero(prediction)
    if not reference_count and not prediction_count:
        return Scores()
    if not reference_count or not prediction_count:
        diagonal = float(np.linalg.norm(voxel_size * reference.shape))
        return Scores(dice=0.0, jaccard=0.0, hd95=diagonal, asd=diagonal, assd=diagonal, nsd=0.0, miss=True)

    bbox = compute_bounding_box(reference | prediction)
    reference = np.pad(reference[bbox], 1)
    prediction = np.pad(prediction[bbox], 1)
    tp = np.count_nonzero(reference & prediction)
    fp = prediction_count - tp
    fn = reference_count - tp

    reference_surface = _extract_surface(reference)
    prediction_surface = _extract_surface(prediction)
    to_reference = _compute_surface_distances(prediction_surface, reference_surface, voxel_size)
    to_prediction = _compute_surface_distances(reference_surface, prediction_surface, voxel_size)
    all_distances = np.concatenate((to_reference, to_prediction))
    if convention == "mm":
        hd95 = max(np.percentile(to_reference, 95), np.percentile(to_prediction, 95))
        assd = all_distances.mean()
    else:
        hd95 = np.percentile(all_distances, 95)
        assd = (to_reference.mean() + to_prediction.mean()) / 2
    return Scores(
        dice=float(compute_dice(tp, fp, fn)),
        jaccard=float(tp / (tp + fp + fn)),
        hd95=float(hd95),
        asd=float(to_reference.mean()),
        assd=float(assd),
        nsd=float(np.mean(all_distances <= tolerance * (1 + 1e-6))),
    )


def _extract_surface(mask: np.ndarray) -> np.ndarray:
    """Return the surface voxels of a boolean `mask` that is zero-padded on every side."""
    interior = mask.copy()
    for axis in range(mask.ndim):
        interior_view = np.moveaxis(interior, axis, 0)
        mask_view = np.moveaxis(mask, axis, 0)
        interior_view[1:] &= mask_view[:-1]
        interior_view[:-1] &= mask_view[1:]
    return mask ^ interior


def _get_voxel_coordinates(mask: np.ndarray, voxel_size: np.ndarray) -> np.ndarray:
    return np.stack(np.unravel_index(np.flatnonzero(mask), mask.shape), axis=1) * voxel_size


def _compute_surface_distances(source: np.ndarray, target: np.ndarray, voxel_size: np.ndarray) -> np.ndarray:
    """Return the distance from each voxel of `source` to the nearest voxel of `target`, in arbitrary order."""
    tree = cKDTree(_get_voxel_coordinates(target, voxel_size), balanced_tree=False, compact_nodes=False)
    zero_distances = np.zeros(np.count_nonzero(source & target))
    distances, _ = tree.query(_get_voxel_coordinates(source & ~target, voxel_size))
    return np.concatenate((zero_distances, distances))
