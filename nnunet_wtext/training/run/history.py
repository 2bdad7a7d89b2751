"""Accumulate each epoch's training metrics, and report them in the log, a table and a plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from nnunet_wtext.utils import files

# Checkpoints and progress.csv store these metric names.
PSEUDO_LABEL_FRACTION_PREFIX = "pseudo-labelled "
"""Followed by a class name: the fraction of the unlabeled voxels that the teacher assigns to that class."""
TRAINING_DICE_PREFIX = "training Dice of "
"""Followed by a class name: its Dice on the labeled batches of the warm-up."""
TEACHER_DICE_KEY = "teacher's Dice"


class MetricAccumulator:
    """The sum and count of each metric's finite values. They stay on the device, so `update` never synchronizes."""

    def __init__(self, state: Mapping[str, Sequence[float]] | None = None, device: torch.device | None = None) -> None:
        """Start empty, or from the `state` that `state_dict` returned."""
        self._sums = {name: torch.tensor(pair, device=device) for name, pair in (state or {}).items()}

    def update(self, values: Mapping[str, Tensor]) -> None:
        """Add one scalar per metric. A non-finite value is not counted."""
        stacked = torch.stack([value.detach().float() for value in values.values()])
        finite_values = stacked.nan_to_num(nan=0, posinf=0, neginf=0)
        pairs = torch.stack((finite_values, stacked.isfinite().float()), dim=1)
        for name, pair in zip(values, pairs, strict=True):
            self._sums[name] = self._sums[name] + pair if name in self._sums else pair

    def state_dict(self) -> dict[str, list[float]]:
        """Return [sum, count] by metric name."""
        return {name: pair.tolist() for name, pair in self._sums.items()}


def reduce_metrics(states: Sequence[dict[str, list[float]]]) -> dict[str, float]:
    """Return each metric's mean over the `MetricAccumulator` states of all ranks. It is NaN if never finite."""
    pairs_by_name: dict[str, list[list[float]]] = {}
    for state in states:
        for name, pair in state.items():
            pairs_by_name.setdefault(name, []).append(pair)
    means = {}
    for name, pairs in pairs_by_name.items():
        total, count = torch.tensor(pairs).sum(0)
        means[name] = float(total / count)
    return means


def format_epoch_summary(log: Mapping[str, Any], metrics: Mapping[str, float], *, is_best: bool) -> list[str]:
    """Return nnU-Net's usual log lines for the last epoch of its `log`, and lines for that epoch's `metrics`."""
    class_dice = [round(float(dice), 4) for dice in log["dice_per_class_or_region"][-1]]
    epoch_seconds = log["epoch_end_timestamps"][-1] - log["epoch_start_timestamps"][-1]
    terms = [f"{name} {value:.4g}" for name, value in metrics.items() if name != "loss"]
    lines = [
        f"train_loss {log['train_losses'][-1]:.4f}",
        f"val_loss {log['val_losses'][-1]:.4f}",
        f"Pseudo dice {class_dice}",
        f"Epoch time: {epoch_seconds:.2f} s",
        f"Terms: {', '.join(terms)}",
    ]
    missing_classes = [
        name.removeprefix(PSEUDO_LABEL_FRACTION_PREFIX)
        for name, value in metrics.items()
        if name.startswith(PSEUDO_LABEL_FRACTION_PREFIX) and value == 0
    ]
    if missing_classes:
        class_names = ", ".join(missing_classes)
        lines.append(f"WARNING: the teacher found no {class_names} in this epoch. Consider a longer `warmup`.")
    if is_best:
        lines.append(f"Yayy! New best EMA pseudo Dice: {log['ema_fg_dice'][-1]:.4f}")
    return lines


def write_progress(fold_directory: Path, history: Sequence[dict[str, float]], log: Mapping[str, Any]) -> None:
    """Write progress.csv and progress.png, from the per-epoch metrics in `history` and nnU-Net's `log`."""
    table = pd.DataFrame(history)
    fraction_columns = [name for name in table if name.startswith(PSEUDO_LABEL_FRACTION_PREFIX)]
    training_dice_columns = [name for name in table if name.startswith(TRAINING_DICE_PREFIX)]
    non_term_columns = {"loss", TEACHER_DICE_KEY, *fraction_columns, *training_dice_columns}
    term_columns = [name for name in table if name not in non_term_columns]
    validation_columns = ["pseudo Dice"]
    if TEACHER_DICE_KEY in table:
        validation_columns.append(TEACHER_DICE_KEY)

    table["validation loss"] = log["val_losses"]
    table["pseudo Dice"] = log["mean_fg_dice"]
    table["learning rate"] = log["lrs"]
    table["seconds"] = pd.Series(log["epoch_end_timestamps"]) - pd.Series(log["epoch_start_timestamps"])
    files.write_csv(fold_directory / "progress.csv", table.reset_index(names="epoch"))

    columns_by_title = {
        "Loss": ["loss", "validation loss"],
        "Loss terms, before weighting": term_columns,
        "Online validation": validation_columns,
        "Share of unlabelled voxels": fraction_columns,
        "Learning rate": ["learning rate"],
        "Epoch time": ["seconds"],
    }
    figure = _plot_columns(table, columns_by_title)
    with files.write_atomically(fold_directory / "progress.png") as temporary_path:
        figure.savefig(temporary_path, dpi=90)


def _plot_columns(table: pd.DataFrame, columns_by_title: Mapping[str, list[str]]) -> Figure:
    """Plot each non-empty list of columns against the epoch, in a subplot of its own."""
    figure = Figure(figsize=(12, 9))
    figure.subplots_adjust(left=0.07, bottom=0.06, right=0.98, top=0.96, hspace=0.35)
    titles = [title for title, columns in columns_by_title.items() if columns]
    for index, title in enumerate(titles, start=1):
        axes = figure.add_subplot(3, 2, index, title=title, xlabel="epoch", xlim=(-0.5, len(table) - 0.5))
        for column in columns_by_title[title]:
            label = column.removeprefix(PSEUDO_LABEL_FRACTION_PREFIX).replace("$", r"\$")  # "$" would start mathtext
            axes.plot(table[column], marker=".", label=label)
        axes.legend(fontsize="small")
    return figure
