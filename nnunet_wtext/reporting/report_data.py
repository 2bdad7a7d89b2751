"""The input of a report, from a benchmark or from models that are already trained."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from nnunet_wtext.utils.files import Json

COST_COLUMNS = ["steps", "train_seconds", "predict_seconds", "peak_bytes"]
UNKNOWN_LABEL_BUDGET = 0
"""The label budget of directories of masks, and of models with different budgets. Reports omit it."""


class RunKey(NamedTuple):
    """The columns that identify a run."""

    method: str
    labels: int
    """The label budget in cases, or `UNKNOWN_LABEL_BUDGET`."""
    seed: int


@dataclass(frozen=True, kw_only=True)
class ReportData:
    """Everything that a report shows."""

    title: str
    runs: pd.DataFrame
    """A row per run, with the columns of `RunKey` and `COST_COLUMNS`."""
    scores: pd.DataFrame
    """A row per run, case and label, with the patient and the metrics."""
    methods: Sequence[str]
    """The methods of `runs`, in the order of the summary's rows."""
    baseline: str
    design: str
    """Sentences on how the cases were split and what is equal between the methods."""
    reference_paths: Mapping[str, Path]
    """By case."""
    image_paths: Mapping[str, Path]
    """By case, where available."""
    prediction_paths: Mapping[RunKey, Mapping[str, Path]]
    """By run and case."""
    tolerance: float
    """The NSD tolerance in mm."""
    training_case_count: int | None = None
    """The label budget that counts as 100%, if known."""
    budget_descriptions: Mapping[int, str] = field(default_factory=dict)
    """By label budget, the text that replaces its percentage of the cases, such as "3 patients, 5%"."""
    ceiling: str = ""
    """The method that is the upper bound for the gap closed."""
    all_labels_methods: Collection[str] = ()
    """The methods that train on all labels, whatever the budget."""
    self_training_methods: Collection[str] = ()
    """The methods that train on the masks of a supervised model."""
    training_settings: Mapping[str, Json] = field(default_factory=dict)
    """By method, from `get_training_settings`."""
    notes: Sequence[str] = ()
    failures: Mapping[str, str] = field(default_factory=dict)
    """The error message of each failed job, by job name."""
    dataset_json: Json = field(default_factory=dict)
