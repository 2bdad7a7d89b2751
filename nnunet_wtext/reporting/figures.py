"""Plot the figures of a report. They show Dice from 0 to 100."""

from collections.abc import Collection

import pandas as pd
from matplotlib.figure import Figure

from nnunet_wtext.evaluation.statistics import average_per_patient, compute_overall_mean
from nnunet_wtext.reporting.overlays import OverlayRow, plot_overlays
from nnunet_wtext.reporting.report_data import ReportData, RunKey
from nnunet_wtext.utils.visualization import escape_mathtext

NUM_WORST_CASES = 3


def plot_label_efficiency(summary: pd.DataFrame, all_labels_methods: Collection[str] = ()) -> Figure:
    """Plot each method's Dice against the label budget. Each of `all_labels_methods` also gets a horizontal line."""
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.add_subplot(xlabel="Labelled cases", ylabel="Dice", xscale="log")
    for method, rows in summary.groupby("method", sort=False):
        dice = 100 * rows["dice"]
        seed_std = 100 * rows["dice_seed_sd"].fillna(0)
        line, _, _ = axes.errorbar(rows["labels"], dice, yerr=seed_std, marker="o", capsize=3, label=method)
        if method in all_labels_methods:
            axes.axhline(dice.iloc[0], color=line.get_color(), linestyle=":")
    budgets = sorted(set(summary["labels"]))
    axes.set_xticks(budgets, [str(budget) for budget in budgets])
    axes.set_xlim(budgets[0] / 1.3, budgets[-1] * 1.3)  # a log axis cannot autoscale to a single budget
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def plot_patient_dice(data: ReportData) -> Figure:
    """Plot a line per patient through its Dice under each method, at the smallest label budget."""
    scores_by_method = _select_smallest_budget(data.scores)
    columns = {method: average_per_patient(scores, "dice").mean(axis=1) for method, scores in scores_by_method.items()}
    dice = 100 * pd.DataFrame(columns)
    num_methods = len(columns)
    positions = range(num_methods)
    figure = Figure(figsize=(min(10, 2 + 1.8 * num_methods), 3.8), layout="constrained")
    axes = figure.add_subplot(ylabel="Dice", xlim=(-0.4, num_methods - 0.6))
    axes.plot(positions, dice.T.to_numpy(), marker="o", markersize=3, color="#8a94a3", linewidth=0.7, alpha=0.7)
    axes.plot(positions, dice.mean().to_numpy(), marker="D", color="#2563a8", linewidth=2, label="Mean")
    axes.set_xticks(positions, [escape_mathtext(method) for method in columns], rotation=20 if num_methods > 4 else 0)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    return figure


def plot_worst_cases(data: ReportData) -> Figure:
    """Plot the best method's worst cases and its median case beside the baseline, at the smallest label budget."""
    scores_by_method = _select_smallest_budget(data.scores)
    candidates = [method for method in scores_by_method if method != data.baseline] or [data.baseline]
    best_method = max(candidates, key=lambda method: (compute_overall_mean(scores_by_method[method], "dice"), method))

    case_dice = {}
    prediction_paths = {}
    for method in (data.baseline, best_method):
        if method not in scores_by_method:
            continue
        scores = scores_by_method[method]
        run = RunKey(method, labels=scores["labels"].iloc[0], seed=scores["seed"].iloc[0])
        case_dice[method] = scores[scores["seed"] == run.seed].groupby("case")["dice"].mean().dropna()
        prediction_paths[method] = data.prediction_paths[run]

    ranked_cases = list(case_dice[best_method].sort_values().index)
    titles = {case: case for case in ranked_cases[:NUM_WORST_CASES]}
    median_case = ranked_cases[len(ranked_cases) // 2]
    titles.setdefault(median_case, f"{median_case} (median)")
    rows = []
    for case, title in titles.items():
        reference_path = data.reference_paths[case]
        mask_paths = {"Reference": reference_path}
        for method, dice in case_dice.items():
            mask_paths[f"{method}: Dice {100 * dice[case]:.1f}"] = prediction_paths[method][case]
        rows.append(OverlayRow(title, data.image_paths.get(case, reference_path), mask_paths))
    return plot_overlays(rows, data.dataset_json or None)


def _select_smallest_budget(scores: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the rows of `scores` with the smallest label budget, by method."""
    rows = scores[scores["labels"] == scores["labels"].min()]
    return dict(list(rows.groupby("method", sort=False)))
