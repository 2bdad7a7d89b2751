"""List a benchmark's jobs, and estimate their training time on this machine."""

import contextlib
import io
import itertools
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nnunet_wtext.benchmark.grid import DATASET_ID, Job
from nnunet_wtext.benchmark.job import make_trainer
from nnunet_wtext.benchmark.manifest import BenchmarkManifest
from nnunet_wtext.benchmark.methods import get_method
from nnunet_wtext.datasets.groups import GROUPS_FILE, write_groups
from nnunet_wtext.datasets.layout import Dataset, get_root_variables
from nnunet_wtext.preprocessing.importer import import_cases
from nnunet_wtext.trainers.base import BaseTrainer
from nnunet_wtext.trainers.timing import describe_hardware, measure_step_seconds
from nnunet_wtext.utils.runtime import find_device, format_duration, get_thread_count, override_environment

# The size of the temporary dataset that the timed networks are planned from.
MAX_LABELED_CASES = 10
MAX_UNLABELED_CASES = 2

NUM_PRELOADED_BATCHES = 4
EPOCH_OVERHEAD_FACTOR = 1.07
"""The duration of an epoch with its validation and checkpoint, divided by that of its steps."""


def format_job_list(manifest: BenchmarkManifest) -> list[str]:
    """Return a line with the status of each job, and a summary line."""
    jobs = manifest.list_jobs()
    pending_jobs = manifest.list_pending_jobs()
    lines = []
    for job in jobs:
        status = "to do" if job in pending_jobs else "done"
        lines.append(f"{status:6} {job.name}")
    if manifest.folds:
        evaluation = f"cross-validated in {len(manifest.folds)} folds"
    else:
        evaluation = f"scored on {len(manifest.split['test'])} test cases"
    lines.append(f"{len(pending_jobs)} of {len(jobs)} jobs to run, each {evaluation}.")
    return lines


def format_cost_estimate(manifest: BenchmarkManifest) -> str:
    """Return the job list and the estimated training time. A few steps of each method run in a temporary directory."""
    grid = manifest.grid
    settings = grid.get_settings()
    trainings = _list_pending_trainings(manifest)
    methods = {job.method: get_method(job.method) for job in trainings}
    seconds_by_method = {}
    for name, method in methods.items():
        if minutes := method.get_minutes(settings.minutes):
            seconds_by_method[name] = 60 * minutes
    factors = {
        name: method.time_factor for name, method in methods.items() if method.time_factor and not settings.minutes
    }
    references = grid.list_time_references() if factors else []
    timed_names = [name for name in dict.fromkeys([*methods, *references]) if name not in seconds_by_method | factors]

    lines = format_job_list(manifest)
    device = find_device(grid.device)
    if timed_names:
        num_labeled = min(MAX_LABELED_CASES, *(job.labels for job in trainings))
        for name, (step_seconds, num_steps) in _time_methods(manifest, timed_names, num_labeled, device).items():
            seconds_by_method[name] = EPOCH_OVERHEAD_FACTOR * step_seconds * num_steps
            duration = format_duration(seconds_by_method[name])
            lines.append(f"{name}: {step_seconds:.2g} s a step, {duration} for {num_steps:,} steps")
    for name, factor in factors.items():
        seconds_by_method[name] = factor * max(seconds_by_method[reference] for reference in references)
    duration = format_duration(sum(seconds_by_method[job.method] for job in trainings))
    lines.append(f"Cost: {len(trainings)} trainings, about {duration} in all on {describe_hardware(device)}.")
    return "\n".join(lines)


def _list_pending_trainings(manifest: BenchmarkManifest) -> list[Job]:
    """Return the pending jobs and their unfinished teachers, each once per fold."""
    jobs = set()
    for job in manifest.list_pending_jobs():
        jobs.add(job)
        if teacher := get_method(job.method).teacher:
            jobs.add(job._replace(method=teacher))
    pending_jobs = [job for job in sorted(jobs) if not job.is_finished(manifest.grid)]
    num_folds = max(1, len(manifest.folds))
    return pending_jobs * num_folds


def _time_methods(
    manifest: BenchmarkManifest, names: Sequence[str], num_labeled: int, device: torch.device
) -> dict[str, tuple[float, int]]:
    """Return the seconds per step and the number of steps of each method in `names`."""
    settings = manifest.grid.get_settings()
    torch.set_num_threads(get_thread_count())
    timings = {}
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        options = manifest.grid.merge_options() | {"warmup": 0}
        grid = manifest.grid.model_copy(update={"out": Path(directory), "options": options, "presets": ()})
        root_variables = get_root_variables(grid.get_data_directory(num_labeled))
        with override_environment(**root_variables, nnUNet_n_proc_DA="0", nnUNet_compile="0"):
            dataset = _import_timing_dataset(manifest, num_labeled, Path(directory, GROUPS_FILE))
            for name in names:
                trainer = make_trainer(grid, Job(name, num_labeled, seed=0), dataset, device, fold="all")
                num_steps = settings.epochs * settings.steps_per_epoch
                if get_method(name).own_schedule:
                    num_steps = trainer.num_epochs * trainer.num_iterations_per_epoch
                timings[name] = (_time_training_step(trainer), num_steps)
    return timings


def _import_timing_dataset(manifest: BenchmarkManifest, num_labeled: int, groups_path: Path) -> Dataset:
    """Import the first `num_labeled` training cases, with copies of a few as the unlabeled scans."""
    cases_by_name = {case.name: case for case in manifest.task.training}
    labeled = [cases_by_name[name] for name in manifest.split["train"][:num_labeled]]
    unlabeled = [replace(case, name=f"copy_{case.name}", mask=None) for case in labeled[:MAX_UNLABELED_CASES]]
    write_groups(groups_path, [(case.name, case.name) for case in labeled + unlabeled], is_verified=True)
    task = replace(manifest.task, training=labeled, test=[], unlabeled=unlabeled, split=None)
    result = import_cases(
        task, manifest.grid.task, DATASET_ID, unlabeled=None, tables=[groups_path], split=None, keep_labels=None
    )
    return result.dataset


def _time_training_step(trainer: Any) -> float:
    """Return the seconds per step of an nnU-Net trainer, in its last epoch, when PGPS has its full patch size."""
    if not isinstance(trainer, BaseTrainer):
        trainer.current_epoch = trainer.num_epochs - 1
    trainer.on_train_start()
    batches = trainer.dataloader_train
    if trainer.device.type != "cpu":  # on a GPU, loading overlaps with the steps
        batches = itertools.cycle([next(batches) for _ in range(NUM_PRELOADED_BATCHES)])
    return measure_step_seconds(lambda: float(trainer.train_step(next(batches))["loss"]))
