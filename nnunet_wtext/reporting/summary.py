"""Aggregate the scores of a report. The column names are stored in summary.csv and per_class.csv."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from nnunet_wtext.evaluation.metrics import METRICS
from nnunet_wtext.evaluation.statistics import (
    SIGNIFICANCE_LEVEL,
    average_per_patient,
    compute_gap_closed,
    compute_overall_mean,
    compute_paired_difference,
    decide_verdicts,
)
from nnunet_wtext.reporting.alignment import REPORTED_METRICS
from nnunet_wtext.reporting.report_data import COST_COLUMNS

_COMPARISON_COLUMNS = (
    "difference",
    "low",
    "high",
    "sign",
    "gap_closed",
    "patients",
    "needed",
    "needed_seeds",
    "p_adjusted",
    "scope",
)


def summarize_scores(
    runs: pd.DataFrame, scores: pd.DataFrame, *, methods: Sequence[str], baseline: str, ceiling: str
) -> pd.DataFrame:
    """Return a row per label budget and method, with its metrics, its Dice difference from `baseline` and its cost.

    `scores` is the result of `align_scores`. The other arguments are the fields of `ReportData` with the same names.
    Means are over patients, then seeds. The columns from `difference` on are NaN in the baseline's own row, and at a
    budget without a run of the baseline. These columns follow a convention:

    - `labels`: the label budget in cases. 0 is `UNKNOWN_LABEL_BUDGET`, not a training without labels.
    - `difference`, `low`, `high`: the method's Dice minus the baseline's, from -1 to 1, and its 95% interval.
    - `sign`: the verdict, not the sign of `difference`. 1 if the method wins, -1 if the baseline wins, and 0 if the
      result is inconclusive, which is when `p_adjusted` is at least 0.05.
    - `scope`: what `sign` applies to. "methods" if both sides have several runs, else "models".
    - `needed`, `needed_seeds`: if `sign` is 0, the patient count or the seed count that would detect `difference`.
    """
    groups = dict(list(scores.groupby(["labels", "method"])))
    patient_dice = {key: average_per_patient(group, "dice") for key, group in groups.items()}
    rows = {}
    for budget, method in sorted(groups, key=lambda key: (key[0], methods.index(key[1]))):
        group = groups[budget, method]
        group_runs = runs[(runs["labels"] == budget) & (runs["method"] == method)]
        num_seeds = len(group_runs)
        rows[budget, method] = {
            "labels": budget,
            "method": method,
            "seeds": num_seeds,
            "dice_seed_sd": patient_dice[budget, method].mean().std(),
            **{metric: compute_overall_mean(group, metric) for metric in REPORTED_METRICS},
            "misses": group["miss"].sum() / num_seeds,
            "both_empty": group["both_empty"].sum() / num_seeds,
            **group_runs[COST_COLUMNS].mean().to_dict(),
            **dict.fromkeys(_COMPARISON_COLUMNS, math.nan),
        }

    ceiling_budget = max((budget for budget, method in groups if method == ceiling), default=0)
    for budget in {budget for budget, method in groups if method == baseline}:
        dice_by_method = {method: dice for (labels, method), dice in patient_dice.items() if labels == budget}
        for method, comparison in _compare_with_baseline(dice_by_method, baseline).items():
            row = rows[budget, method]
            row |= comparison
            if ceiling_budget > budget:
                ceiling_dice = rows[ceiling_budget, ceiling]["dice"]
                row["gap_closed"] = compute_gap_closed(row["dice"], rows[budget, baseline]["dice"], ceiling_dice)
    return pd.DataFrame(list(rows.values()))


def _compare_with_baseline(patient_dice: Mapping[str, pd.DataFrame], baseline: str) -> dict[str, dict[str, Any]]:
    """Return the comparison columns of each other method. `patient_dice` holds the methods of one label budget."""
    methods = [method for method in patient_dice if method != baseline]
    differences = [compute_paired_difference(patient_dice[method], patient_dice[baseline]) for method in methods]
    comparisons = {}
    for method, difference, verdict in zip(methods, differences, decide_verdicts(differences), strict=True):
        comparisons[method] = {
            "difference": difference.mean,
            "low": difference.low,
            "high": difference.high,
            "sign": verdict.sign,
            "patients": difference.variances.patient_count,
            "p_adjusted": verdict.adjusted_p_value,
            "scope": "methods" if difference.compares_methods else "models",
        }
        if verdict.sign == 0:
            strictest_level = SIGNIFICANCE_LEVEL / len(methods)
            comparisons[method]["needed"] = difference.estimate_required_patients(strictest_level)
            comparisons[method]["needed_seeds"] = difference.estimate_required_runs(strictest_level)
    return comparisons


def summarize_per_class(scores: pd.DataFrame) -> pd.DataFrame:
    """Return a row per label budget, method and class, with each metric's mean and standard deviation over patients."""
    rows = []
    for (budget, method, label), group in scores.groupby(["labels", "method", "label"], sort=False):
        row = {"labels": budget, "method": method, "class": label}
        for metric in METRICS:
            row[metric] = compute_overall_mean(group, metric)
            row[f"{metric}_sd"] = average_per_patient(group, metric).mean(axis=1).std()
        rows.append(row)
    return pd.DataFrame(rows)
