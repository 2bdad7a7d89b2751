"""Convert a label budget between a percentage and a number of cases."""

import math
import re
from collections.abc import Sequence
from fractions import Fraction

from nnunet_wtext.errors import WtextError


def parse_percentage(budget: str) -> Fraction:
    """Return the fraction that a budget such as "10%" stands for."""
    match = re.fullmatch(r"\s*(\d*\.?\d+)\s*%\s*", budget)
    if not match or not 0 < Fraction(match[1]) <= 100:
        raise WtextError(f"A label budget must be a number of cases, or a percentage up to 100%, got '{budget}'.")
    return Fraction(match[1]) / 100


def count_labeled_cases(budget: int | str, patient_ids: Sequence[str], model_labeled_count: int = 0) -> int:
    """Return how many of the first training cases keep their labels.

    A percentage is rounded down to whole patients, as in the papers, but keeps at least one patient.

    Args:
        budget: A number of cases, or a percentage such as "10%".
        patient_ids: The patient of each training case, in the order in which budgets take them.
        model_labeled_count: The number of last cases whose mask a model made. Only 100% includes them.
    """
    if isinstance(budget, int):
        return budget
    fraction = parse_percentage(budget)
    if fraction == 1:
        return len(patient_ids)
    num_cases = len(patient_ids) - model_labeled_count
    max_count = math.floor(fraction * num_cases)
    counts = [count for count in range(1, num_cases) if patient_ids[count] != patient_ids[count - 1]]
    counts.append(num_cases)
    return max((count for count in counts if count <= max_count), default=counts[0])


def describe_label_budget(case_count: int, patient_ids: Sequence[str], *, is_paper_split: bool) -> str:
    """Return a text such as "3 patients, 5%" for a budget, or "" if its percentage of the cases says it all.

    Args:
        case_count: The budget.
        patient_ids: The patient of each training case that is not model-labelled, in the order of the budgets.
        is_paper_split: Name the budget after the multiple of 5% that gives it, as the papers do.
    """
    if case_count > len(patient_ids):
        return f"100% and {case_count - len(patient_ids)} model-labelled"
    percentages = range(5, 101, 5) if is_paper_split else ()
    nominal = next(
        (value for value in percentages if count_labeled_cases(f"{value}%", patient_ids) == case_count), None
    )
    if len(set(patient_ids)) == len(patient_ids):
        return f"{nominal}%" if nominal else ""
    patient_count = len(set(patient_ids[:case_count]))
    percentage = nominal or round(100 * case_count / len(patient_ids), 1)
    return f"{patient_count} patient{'s' if patient_count > 1 else ''}, {percentage:g}%"
