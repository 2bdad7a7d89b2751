"""Format the summaries of a report as tables of text, and render them as Markdown or LaTeX."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from nnunet_wtext.evaluation.statistics import average_per_patient, compute_overall_mean
from nnunet_wtext.reporting.report_data import UNKNOWN_LABEL_BUDGET
from nnunet_wtext.utils import files

TextTable = list[list[str]]
"""Rows of cells. The first row is the header."""

_ACCURACY_HEADER = [
    "Labels",
    "Method",
    "Dice",
    "Difference (95% interval)",
    "Gap closed",
    "HD95 (mm)",
    "ASSD (mm)",
    "NSD",
    "Misses",
    "Both empty",
]
_COST_HEADER = ["Labels", "Method", "Seeds", "Steps", "Training (min)", "Prediction (s per scan)", "Peak memory (GB)"]
_PER_CLASS_COLUMNS = {"Dice": ("dice", 100), "HD95 (mm)": ("hd95", 1), "ASSD (mm)": ("assd", 1), "NSD": ("nsd", 100)}
"""The metric and its scale factor, by column title."""
_PAPER_COLUMNS = {
    "Dice": ("dice", 100),
    "Jaccard": ("jaccard", 100),
    "HD95 (mm)": ("hd95", 1),
    "ASD (mm)": ("asd", 1),
    "HD95 (voxels)": ("hd95_voxels", 1),
    "ASD (voxels)": ("asd_voxels", 1),
}
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "\n": " ",
}


def format_number(value: float, format_spec: str = ".1f", unit: str = "") -> str:
    """Format `value` with its `unit`, or return "n/a" for NaN."""
    return "n/a" if math.isnan(value) else f"{value:{format_spec}}{unit}"


def format_summary_tables(summary: pd.DataFrame, scores: pd.DataFrame) -> dict[str, TextTable]:
    """Return the tables of accuracy, Dice per label and, if known, cost, by title."""
    tables = {
        "Accuracy": [_ACCURACY_HEADER, *map(_format_accuracy_row, summary.itertuples())],
        "Dice per label": _format_label_dice_table(summary, scores),
    }
    if summary["train_seconds"].any():
        tables["Cost"] = [_COST_HEADER, *map(_format_cost_row, summary.itertuples())]
    return {title: _drop_blank_columns(table) for title, table in tables.items()}


def _format_accuracy_row(row: Any) -> list[str]:
    dice = format_number(100 * row.dice)
    if row.seeds > 1:
        dice += f" ± {100 * row.dice_seed_sd:.1f}"
    difference = ""
    gap_closed = ""
    if not math.isnan(row.difference):
        low = format_number(100 * row.low, "+.1f")
        high = format_number(100 * row.high, "+.1f")
        difference = f"{100 * row.difference:+.1f} ({low} to {high})"
        gap_closed = format_number(100 * row.gap_closed, ".0f", unit="%")
    return [
        str(row.labels),
        row.method,
        dice,
        difference,
        gap_closed,
        format_number(row.hd95, ".2f"),
        format_number(row.assd, ".2f"),
        format_number(100 * row.nsd),
        f"{row.misses:.3g}",
        f"{row.both_empty:.3g}",
    ]


def _format_cost_row(row: Any) -> list[str]:
    return [
        str(row.labels),
        row.method,
        str(row.seeds),
        format_number(row.steps, ",.0f"),
        format_number(row.train_seconds / 60),
        format_number(row.predict_seconds, ".2f"),
        format_number(row.peak_bytes / 1e9),
    ]


def _format_label_dice_table(summary: pd.DataFrame, scores: pd.DataFrame) -> TextTable:
    label_names = list(scores["label"].unique())
    dice = {key: compute_overall_mean(group, "dice") for key, group in scores.groupby(["labels", "method", "label"])}
    table = [["Labels", "Method", *label_names]]
    for row in summary.itertuples():
        cells = [format_number(100 * dice[row.labels, row.method, name]) for name in label_names]
        table.append([str(row.labels), row.method, *cells])
    return table


def format_paper_table(
    summary: pd.DataFrame,
    scores: pd.DataFrame,
    training_case_count: int | None,
    budget_descriptions: Mapping[int, str] | None = None,
) -> TextTable:
    """Return the papers' table: four metrics by label budget and method, with ± the standard deviation over seeds.

    Args:
        summary: The result of `summarize_scores`.
        scores: The result of `align_scores`.
        training_case_count: The label budget that counts as 100%. None omits the percentages.
        budget_descriptions: By label budget, the text that replaces its percentage.
    """
    groups = dict(list(scores.groupby(["labels", "method"])))
    table = [["Labels", "Method", *_PAPER_COLUMNS]]
    for row in summary.to_dict("records"):
        budget = str(row["labels"])
        if budget_descriptions and row["labels"] in budget_descriptions:
            budget += f" ({budget_descriptions[row['labels']]})"
        elif training_case_count:
            budget += f" ({round(100 * row['labels'] / training_case_count, 1):g}%)"
        cells = [budget, row["method"]]
        for metric, scale in _PAPER_COLUMNS.values():
            cell = format_number(scale * row[metric], ".2f")
            if row["seeds"] > 1 and not math.isnan(row[metric]):
                seed_means = average_per_patient(groups[row["labels"], row["method"]], metric).mean()
                cell += f" ± {scale * seed_means.std():.2f}"
            cells.append(cell)
        table.append(cells)
    return _drop_blank_columns(table)


def format_per_class_table(per_class: pd.DataFrame) -> TextTable:
    """Return the output of `summarize_per_class` as a table of mean ± standard deviation."""
    table = [["Labels", "Method", "Class", *_PER_CLASS_COLUMNS]]
    for row in per_class.to_dict("records"):
        cells = [str(row["labels"]), row["method"], str(row["class"])]
        for metric, scale in _PER_CLASS_COLUMNS.values():
            mean = format_number(scale * row[metric])
            standard_deviation = format_number(scale * row[f"{metric}_sd"])
            cells.append(f"{mean} ± {standard_deviation}")
        table.append(cells)
    return _drop_blank_columns(table)


def _drop_blank_columns(table: TextTable) -> TextTable:
    columns = []
    for title, *cells in zip(*table, strict=True):
        blank_values = {"", "n/a"}
        if title == "Labels":
            blank_values.add(str(UNKNOWN_LABEL_BUDGET))
        if set(cells) - blank_values:
            columns.append([title, *cells])
    return [list(row) for row in zip(*columns, strict=True)]


def render_markdown(table: TextTable) -> str:
    """Return `table` as a Markdown table, with its cells escaped."""
    rows = [[files.escape_markdown(cell) for cell in row] for row in table]
    rows.insert(1, ["---"] * len(table[0]))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def render_latex(table: TextTable) -> str:
    """Return `table` as a LaTeX tabular for the booktabs package, with its cells escaped."""
    escapes = str.maketrans(_LATEX_ESCAPES)
    header, *body = [" & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in table]
    alignments = "".join("l" if title in ("Method", "Class") else "r" for title in table[0])
    lines = [
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        header,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
