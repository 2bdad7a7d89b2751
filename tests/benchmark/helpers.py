"""Helpers for the tests of benchmarks."""

from contextlib import suppress

from nnunet_wtext.benchmark.grid import load_grid
from nnunet_wtext.benchmark.job import Runner

FAST_OPTIONS = {"epochs": 1, "steps_per_epoch": 2, "base_features": 4, "test_mirroring": False}


def make_grid(task, **flags):
    """Return a grid with 2 labeled cases, one seed and `FAST_OPTIONS`, unless `flags` override them."""
    defaults = {"task": task, "out": task.parent / "out", "labels": 2, "seeds": 1, "options": FAST_OPTIONS}
    return load_grid(None, defaults | flags)


def patch_local_executor(monkeypatch):
    """Make `run_benchmark` run its jobs in this process and without progress.png, which saves seconds a job."""

    def run_in_process(grid, jobs):
        for job in jobs:
            with suppress(Exception):  # the runner has saved the message, and the benchmark reports it
                Runner()(grid, job)
            yield job

    monkeypatch.setattr("nnunet_wtext.benchmark.run.run_locally", run_in_process)
    monkeypatch.setattr("nnunet_wtext.trainers.lifecycle.LifecycleTrainer.save_progress", lambda *_: None)
