"""Put the scores of all runs on the same rows, so that means and paired differences cover the same masks."""

import pandas as pd

from nnunet_wtext.errors import WtextError
from nnunet_wtext.evaluation.metrics import METRICS
from nnunet_wtext.evaluation.voxel_distances import VOXEL_METRICS
from nnunet_wtext.reporting.report_data import RunKey

REPORTED_METRICS = (*METRICS, *VOXEL_METRICS)
_OVERLAP_METRICS = ("dice", "jaccard", "nsd")
_RUN_COLUMNS = list(RunKey._fields)


def align_scores(scores: pd.DataFrame) -> pd.DataFrame:
    """Return `scores` with a row for every run, shared case and label, and with the column both_empty.

    `evaluate` gives NaN, or no row, if the reference and the prediction both lack a label. If another run predicts
    that label in that case, the empty prediction is scored as perfect: overlaps 1, distances 0. If no run does, the
    row stays NaN for all, since it would raise every mean without telling the runs apart. A metric that a run did not
    store stays NaN.
    """
    runs = scores[_RUN_COLUMNS].drop_duplicates()
    run_counts = scores.drop_duplicates([*_RUN_COLUMNS, "case"]).groupby("case")["case"].transform("size")
    cases = scores.loc[run_counts.index[run_counts == len(runs)], ["patient", "case"]].drop_duplicates()
    rows = runs.merge(cases, how="cross").merge(scores[["label"]].drop_duplicates(), how="cross")
    aligned = rows.merge(scores, how="left").reindex(columns=[*rows.columns, *REPORTED_METRICS, "miss"])
    aligned = aligned.astype(dict.fromkeys(REPORTED_METRICS, float))
    aligned["miss"] = aligned["miss"].eq(True)
    aligned["both_empty"] = aligned["dice"].isna()
    if aligned["both_empty"].all():
        raise WtextError("There is nothing to score: every reference and prediction is empty. Check the masks' labels.")

    is_scored = aligned.groupby(["case", "label"], sort=False)["dice"].transform("count") > 0
    stored_counts = aligned.groupby(_RUN_COLUMNS)[list(REPORTED_METRICS)].transform("count")
    for metric in REPORTED_METRICS:
        is_stored = (stored_counts[metric] > 0) | (stored_counts["dice"] == 0)
        aligned.loc[aligned["both_empty"] & is_scored & is_stored, metric] = float(metric in _OVERLAP_METRICS)
    return aligned
