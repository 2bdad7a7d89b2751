"""Measure a run's training time and step time, and decide when to save and plot."""

import math
import statistics
import time
from itertools import pairwise

SAVE_INTERVAL_SECONDS = 300
PLOT_INTERVAL_SECONDS = 120


class TrainingTimer:
    """A run's training time, summed over all resumes, and the times of its last save and plot."""

    def __init__(self, elapsed_seconds: float = 0.0) -> None:
        self.elapsed_seconds = elapsed_seconds
        """The training time up to the last checkpoint."""
        self._last_save_time = -math.inf
        self._last_plot_time = -math.inf

    def start(self) -> None:
        """Start measuring."""
        self._last_save_time = time.monotonic()

    def update_elapsed(self) -> None:
        """Add the time since the last save to `elapsed_seconds`. Call it before each save."""
        now = time.monotonic()
        self.elapsed_seconds = self.elapsed_seconds + now - self._last_save_time
        self._last_save_time = now

    def is_save_due(self) -> bool:
        """Return whether `SAVE_INTERVAL_SECONDS` have passed since the last save."""
        return time.monotonic() - self._last_save_time > SAVE_INTERVAL_SECONDS

    def poll_plot_interval(self) -> bool:
        """Return whether `PLOT_INTERVAL_SECONDS` have passed, and if so restart the interval."""
        is_due = time.monotonic() - self._last_plot_time > PLOT_INTERVAL_SECONDS
        if is_due:
            self._last_plot_time = time.monotonic()
        return is_due

    def estimate_remaining_epochs(self, budget_minutes: float, epoch_seconds: float) -> int:
        """Return how many more epochs of `epoch_seconds` fit into a total of `budget_minutes`, rounded."""
        seconds_since_save = time.monotonic() - self._last_save_time
        remaining_seconds = 60 * budget_minutes - self.elapsed_seconds - seconds_since_save
        return max(0, round(remaining_seconds / epoch_seconds))


class StepTimeEstimator:
    """Times a few steps. It skips the first ones, which set up their kernels."""

    NUM_WARMUP_STEPS = 5
    NUM_TIMED_STEPS = 15

    def __init__(self) -> None:
        self._end_times: list[float] = []

    def record_step(self) -> float | None:
        """Record the end of a step. Return the median seconds per step after the last timed one, and else None."""
        if len(self._end_times) > self.NUM_WARMUP_STEPS + self.NUM_TIMED_STEPS:
            return None
        self._end_times.append(time.monotonic())
        durations = [end - start for start, end in pairwise(self._end_times[self.NUM_WARMUP_STEPS :])]
        return statistics.median(durations) if len(durations) == self.NUM_TIMED_STEPS else None
