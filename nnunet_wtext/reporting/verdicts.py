"""State the result of each comparison with the baseline in a sentence. `summarize_scores` explains the columns."""

from typing import Any

import pandas as pd

from nnunet_wtext.reporting.report_data import UNKNOWN_LABEL_BUDGET
from nnunet_wtext.reporting.tables import format_number

MAX_REPORTED_PATIENTS = 1000
MAX_REPORTED_SEEDS = 50


def format_verdicts(summary: pd.DataFrame, baseline: str) -> list[str]:
    """Return a verdict for each comparison in `summary`: the Dice difference, its interval and its significance.

    Without any comparison, return each method's own Dice.
    """
    compared = summary.dropna(subset="difference")
    verdicts = []
    for row in compared.itertuples():
        if row.sign == 0:
            statement = _describe_inconclusive_result(row, baseline, (compared["labels"] == row.labels).sum())
        else:
            statement = _describe_win(row, baseline)
        if row.scope == "models":
            statement += (
                " This is about these two models only: a verdict on their methods needs at least two runs of each."
            )
        verdicts.append(_add_label_budget(row, statement))
    if verdicts:
        return verdicts
    for row in summary.itertuples():
        statement = f"{row.method} has a Dice of {format_number(100 * row.dice, '.2f')}."
        if row.seeds == 1:
            statement += " This rests on one seed."
        verdicts.append(_add_label_budget(row, statement))
    verdicts.append(f"Nothing is compared: no other method has finished at a budget where {baseline} has.")
    return verdicts


def _describe_win(row: Any, baseline: str) -> str:
    winner, loser = (row.method, baseline) if row.sign > 0 else (baseline, row.method)
    if row.scope == "models" and row.labels != UNKNOWN_LABEL_BUDGET:
        result = f"the model of {winner} scores higher than that of {loser}"
    elif row.sign > 0:
        result = f"{winner} beats {loser}"
    else:
        result = f"the baseline wins: {winner} beats {loser}"
    return f"{result} by {_format_magnitude(row)}{_format_interval(row)}. {_format_sample(row)} are enough to tell."


def _describe_inconclusive_result(row: Any, baseline: str, comparison_count: int) -> str:
    direction = "above" if row.difference >= 0 else "below"
    reason = f"{_format_sample(row)} cannot tell that from chance"
    if comparison_count > 1:
        reason += f" among {comparison_count} comparisons"
    sample_sizes = []
    if row.needed <= MAX_REPORTED_PATIENTS:
        sample_sizes.append(f"{row.needed:.0f} patients")
    if row.needed_seeds <= MAX_REPORTED_SEEDS:
        sample_sizes.append(f"{row.needed_seeds:.0f} seeds")
    if sample_sizes:
        reason += f": a difference of this size needs about {' or '.join(sample_sizes)}"
    difference = f"{_format_magnitude(row)} {direction} {baseline}{_format_interval(row)}"
    return f"the result is inconclusive: {row.method} is {difference}. {reason}."


def _format_magnitude(row: Any) -> str:
    return f"{100 * abs(row.difference):.1f} Dice points"


def _format_interval(row: Any) -> str:
    """Return the 95% interval in parentheses, as a range of magnitudes unless it contains zero."""
    if row.patients < 2:
        return ""
    if row.low < 0 < row.high:
        return f" (95% interval: from {-100 * row.low:.1f} below to {100 * row.high:.1f} above)"
    low, high = sorted((abs(row.low), abs(row.high)))
    return f" (95% interval {100 * low:.1f} to {100 * high:.1f})"


def _format_sample(row: Any) -> str:
    patients = "1 patient" if row.patients == 1 else f"{row.patients:.0f} patients"
    return f"{patients} and {row.seeds} seeds" if row.scope == "methods" else patients


def _add_label_budget(row: Any, statement: str) -> str:
    if row.labels == UNKNOWN_LABEL_BUDGET:
        return f"On these masks, {statement}"
    return f"With {row.labels} labelled {'case' if row.labels == 1 else 'cases'}, {statement}"
