"""Add the papers' distances, in voxels, to the scores in mm."""

from collections.abc import Callable

import pandas as pd

VOXEL_METRICS = {"hd95_voxels": "hd95", "asd_voxels": "asd"}
"""By column name, the metric that the column holds under the convention "medpy-voxels"."""


def evaluate_with_voxel_distances(evaluate_masks: Callable[..., pd.DataFrame]) -> pd.DataFrame:
    """Return the scores in mm, with the further columns `VOXEL_METRICS`.

    Args:
        evaluate_masks: `evaluate`, with every argument bound but `convention`.
    """
    scores = evaluate_masks(convention="mm")
    voxel_scores = evaluate_masks(convention="medpy-voxels")
    return scores.assign(**{column: voxel_scores[metric] for column, metric in VOXEL_METRICS.items()})
