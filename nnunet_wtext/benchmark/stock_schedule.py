"""Fit the schedule of a stock trainer, which does not read our options, to a number of steps or seconds.

nnU-Net's schedules are functions of `current_epoch / num_epochs`: the learning rate, and PGPS's patch size. So the
number of epochs is fixed at the start, and only the length of each epoch varies.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_wtext.utils import files

SCHEDULE_FILE = "schedule.json"
"""In the fold's directory: `steps`, the length of each started epoch, and in a timed run the budget in `seconds`."""
MIN_EPOCHS = 32
"""Enough for a smooth decay, and for PGPS to reach its full patch size."""
MIN_EPOCH_SECONDS = 30.0
MAX_EPOCH_GROWTH = 10
"""Limits the error of extrapolating from a short epoch, whose batches were all prefetched."""


def keep_own_schedule(trainer: Any) -> None:
    """Record the steps of `trainer`, and change nothing else."""
    _set_epoch_lengths(trainer, lambda _: trainer.num_iterations_per_epoch, {})


def fit_schedule_to_steps(trainer: Any, num_steps: int, num_epochs: int) -> None:
    """Make `trainer` take `num_steps` steps, spread evenly over `num_epochs` epochs."""
    _set_epoch_count(trainer, num_epochs)
    epoch_lengths = np.diff(np.arange(num_epochs + 1) * num_steps // num_epochs).tolist()
    trainer.num_iterations_per_epoch = epoch_lengths[0]
    _set_epoch_lengths(trainer, lambda previous_lengths: epoch_lengths[len(previous_lengths)], {})


def fit_schedule_to_seconds(trainer: Any, seconds: float) -> None:
    """Make the epochs of `trainer` take `seconds` in all. A resumed run keeps the budget that it started with."""
    seconds = _read_schedule(Path(trainer.output_folder)).get("seconds", seconds)
    _set_epoch_count(trainer, max(MIN_EPOCHS, min(trainer.num_epochs, int(seconds / MIN_EPOCH_SECONDS))))

    def get_epoch_length(previous_lengths: list[int]) -> int:
        if not previous_lengths:
            return 1
        log = trainer.logger.get_checkpoint()
        durations = np.subtract(log["epoch_end_timestamps"], log["epoch_start_timestamps"])
        epoch_seconds = (seconds - durations.sum()) / (trainer.num_epochs - len(previous_lengths))
        return max(1, round(previous_lengths[-1] * min(epoch_seconds / durations[-1], MAX_EPOCH_GROWTH)))

    _set_epoch_lengths(trainer, get_epoch_length, {"seconds": seconds})


def count_recorded_steps(fold_directory: Path) -> int:
    """Return the steps of a finished stock training, or 0 if an earlier release ran it."""
    return sum(_read_schedule(fold_directory).get("steps", []))


def _read_schedule(fold_directory: Path) -> files.Json:
    path = fold_directory / SCHEDULE_FILE
    return files.read_json(path) if path.is_file() else {}


def _set_epoch_count(trainer: Any, num_epochs: int) -> None:
    """Set the number of epochs. A warm-up keeps its fraction of the run."""
    for name, value in list(vars(trainer).items()):
        if name.startswith("warmup_duration"):
            setattr(trainer, name, max(1, round(value * num_epochs / trainer.num_epochs)))
    trainer.num_epochs = num_epochs
    # The final checkpoint is scored, so online validation would only use up the trainer's time.
    trainer.num_val_iterations_per_epoch = 1


def _set_epoch_lengths(trainer: Any, get_epoch_length: Callable[[list[int]], int], budget: files.Json) -> None:
    """Before each epoch, set its steps to `get_epoch_length` of the earlier epochs' steps, and record them."""
    fold_directory = Path(trainer.output_folder)
    start_epoch = trainer.on_epoch_start

    def start_epoch_with_length() -> None:
        lengths = _read_schedule(fold_directory).get("steps", [])[: trainer.current_epoch]
        lengths += [trainer.num_iterations_per_epoch] * (trainer.current_epoch - len(lengths))  # an earlier release's
        trainer.num_iterations_per_epoch = get_epoch_length(lengths)
        lengths.append(trainer.num_iterations_per_epoch)
        files.write_json(fold_directory / SCHEDULE_FILE, {**budget, "steps": lengths})
        start_epoch()

    trainer.on_epoch_start = start_epoch_with_length
    trainer.save_every = 1
