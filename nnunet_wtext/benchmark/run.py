"""Run a whole benchmark, from a task to its report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_wtext.benchmark.cost import format_cost_estimate, format_job_list
from nnunet_wtext.benchmark.executors import run_locally, run_on_slurm
from nnunet_wtext.benchmark.grid import DATASET_ID, Grid, Job
from nnunet_wtext.benchmark.job import ERROR_FILE
from nnunet_wtext.benchmark.manifest import BenchmarkManifest
from nnunet_wtext.benchmark.results import build_report_data
from nnunet_wtext.benchmark.splits import SPLIT_FILE
from nnunet_wtext.datasets.decathlon import find_groups_tables
from nnunet_wtext.datasets.folds import SPLITS_FILE
from nnunet_wtext.datasets.layout import Dataset, find_dataset_directories, get_root_variables
from nnunet_wtext.preprocessing.importer import import_cases
from nnunet_wtext.reporting.report import write_report
from nnunet_wtext.utils import files
from nnunet_wtext.utils.locks import acquire_lock
from nnunet_wtext.utils.runtime import override_environment, track_progress


@dataclass(frozen=True)
class BenchmarkResult:
    """The result of `run_benchmark`."""

    report: Path
    """The HTML page."""
    failures: dict[str, str]
    """The error message of each failed job, by job name."""
    verdicts: list[str]
    """A sentence for each comparison with the baseline."""


def estimate_benchmark_cost(grid: Grid) -> str:
    """Return the jobs that `run_benchmark` would run and their estimated time. Writes nothing to `grid.out`."""
    return format_cost_estimate(BenchmarkManifest.from_grid(grid, save_hashes=False))


def run_benchmark(grid: Grid, say: Callable[[str], None] = lambda _: None) -> BenchmarkResult:
    """Run the pending jobs of `grid`, then write the report of all finished jobs. `say` receives the job list."""
    manifest = BenchmarkManifest.from_grid(grid)
    say("\n".join(format_job_list(manifest)))
    grid.out.mkdir(parents=True, exist_ok=True)
    with acquire_lock(grid.out / ".lock", timeout=0, holder="Another benchmark"):
        pending_jobs = manifest.list_pending_jobs()
        manifest.validate_and_save(has_pending_jobs=bool(pending_jobs))
        for label_budget in sorted({job.labels for job in pending_jobs}):
            import_budget_dataset(manifest, label_budget)
        failures = _run_jobs(grid, pending_jobs)
        report = write_report(build_report_data(manifest, failures), grid.out)
    return BenchmarkResult(report=report.page, failures=failures, verdicts=report.verdicts)


def import_budget_dataset(manifest: BenchmarkManifest, label_budget: int) -> None:
    """Import a separate dataset with `label_budget` labeled cases, so that no hidden label reaches the fingerprint."""
    grid = manifest.grid
    data_directory = grid.get_data_directory(label_budget)
    with override_environment(**get_root_variables(data_directory)):
        if not find_dataset_directories(DATASET_ID):
            result = import_cases(
                manifest.task,
                grid.task,
                DATASET_ID,
                unlabeled=grid.unlabeled,
                tables=find_groups_tables(grid.task, grid.groups),
                split=None if manifest.folds else grid.out / SPLIT_FILE,
                keep_labels=label_budget,
            )
            files.write_text(data_directory / "warnings.txt", "".join(f"{issue}\n" for issue in result.warnings))
        if manifest.folds:
            files.write_json(Dataset.find(DATASET_ID).raw / SPLITS_FILE, manifest.folds)


def _run_jobs(grid: Grid, jobs: Sequence[Job]) -> dict[str, str]:
    """Run `jobs`, and return the error message of each failed one by job name."""
    if not jobs:
        return {}
    for job in jobs:
        (job.get_directory(grid) / ERROR_FILE).unlink(missing_ok=True)
    execute_jobs = run_locally if grid.slurm is None else run_on_slurm
    failures = {}
    for job in track_progress(execute_jobs(grid, jobs), "Jobs", len(jobs)):
        if not job.is_finished(grid):
            failures[job.name] = _read_error_message(grid, job)
    return failures


def _read_error_message(grid: Grid, job: Job) -> str:
    path = job.get_directory(grid) / ERROR_FILE
    if path.is_file():
        return files.read_text(path)
    return "The job was killed or cancelled. See the directory `logs`, then run again to resume."
