"""A benchmark's settings, and the jobs that they expand to."""

import itertools
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from nnunet_wtext.benchmark.methods import expand_methods, get_method, normalize_method_name
from nnunet_wtext.datasets.label_budget import count_labeled_cases
from nnunet_wtext.datasets.split_file import PAPER_SPLITS, resolve_split
from nnunet_wtext.errors import DataError, ValidationIssue, WtextError
from nnunet_wtext.plans.options import AS_TUPLE, StrictModel, merge_presets, validate_model
from nnunet_wtext.plans.options import FORMAT as OPTIONS_FORMAT
from nnunet_wtext.preprocessing.configure import ConfigurationSettings
from nnunet_wtext.utils import files

BENCHMARK_FORMAT = 2
MANIFEST_FILE = "benchmark.json"
DATASET_ID = 1
"""The ID of the imported dataset, under the nnU-Net roots of each label budget."""
_PATH_FIELDS = ("task", "out", "split", "groups", "unlabeled", "plans")
SingleLine = Annotated[str, Field(pattern=r"^[^\r\n]*$")]


class Grid(StrictModel):
    """The settings of a benchmark: methods x label budgets x seeds on one task. Queued jobs hold it pickled."""

    task: Path
    """A Decathlon task, a directory with `images` and `masks`, a raw nnU-Net dataset, or the papers' data."""
    out: Path
    """The directory for the datasets, models, results and report. No nnU-Net variable is needed."""
    methods: Annotated[tuple[str, ...], AS_TUPLE] = ("supervised", "wtbcp", "all-labels")
    """Methods, named sets and trainers' class names."""
    labels: Annotated[tuple[PositiveInt | str, ...], AS_TUPLE] = ()
    """Label budgets, in cases or as percentages such as `"10%"`. Unset: all training cases."""
    seeds: Annotated[tuple[NonNegativeInt, ...], AS_TUPLE, Field(min_length=1)] = (1, 2, 3)
    """Each changes the initial weights and the sampling, not the labelled cases."""
    configuration: str = "3d_fullres"
    """The planned configuration to start from."""
    plans: Path | None = None
    """A plans file of that nnU-Net dataset, such as ResEnc's. Unset: nnU-Net's default planner."""
    presets: Annotated[tuple[str, ...], AS_TUPLE] = ()
    """As for `wtext configure`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """As for `wtext configure`, for every method. With `minutes`, budgets are equal in time, not steps."""
    split: Path | None = None
    """A JSON file, a directory of lists, or a paper's split by name. Unset: the task's lists or split.json, else a
    fifth of the patients, drawn once, are the test set. An nnU-Net dataset with under 25 labelled patients and no
    `labels` is cross-validated instead."""
    spacing: Annotated[tuple[PositiveFloat, ...], AS_TUPLE] = ()
    """Of HDF5 files, in mm, in the order of their arrays' axes. Unset: that of the paper's split."""
    groups: Path | None = None
    """Unset: the task's groups.csv."""
    unlabeled: Path | None = None
    """A directory of further unlabeled scans."""
    baseline: str | None = None
    """The method that the others are compared with. Unset: `supervised`, else the report's first method."""
    ceiling: str = "all-labels"
    """The method that is the upper bound for the gap closed."""
    tolerance: PositiveFloat = 2.0
    """The NSD tolerance, in mm."""
    device: str | None = None
    """Unset: CUDA where a job finds it."""
    parallel: PositiveInt | None = None
    """The number of concurrent jobs. Unset: 1 locally, all on SLURM."""
    slurm: dict[str, SingleLine | int | list[SingleLine]] | None = None
    """Run as a SLURM array, with these parameters of submitit's `SlurmExecutor`."""

    def get_options_format(self) -> int:
        """Return the format of the options whose defaults apply: 2 if that format started the benchmark."""
        path = self.out / MANIFEST_FILE
        return 2 if path.is_file() and files.read_json(path).get("defaults") == 2 else OPTIONS_FORMAT

    def merge_options(self, num_dimensions: int | None = None) -> dict[str, Any]:
        """Return the values of `presets`, overridden by `options`, for a 2D or 3D configuration."""
        num_dimensions = num_dimensions or (2 if self.configuration == "2d" else 3)
        return merge_presets(self.presets, num_dimensions, self.options, self.get_options_format())

    def get_settings(self) -> ConfigurationSettings:
        """Return the options that all methods share, with the presets applied."""
        return validate_model(ConfigurationSettings, self.merge_options(), "the benchmark's options")

    def list_time_references(self) -> list[str]:
        """Return the methods of which the slowest sets the time of a method such as `stock@4x`."""
        methods = {name: get_method(name) for name in expand_methods(self.methods)}
        return [
            name for name, method in methods.items() if not (method.is_stock or method.all_labels or method.teacher)
        ]

    def get_data_directory(self, label_budget: int) -> Path:
        """Return the parent directory of nnU-Net's three roots for one label budget."""
        return self.out / "data" / f"labels{label_budget}"


class Job(NamedTuple):
    """One method at one label budget and seed. The field names are stored in result.json."""

    method: str
    labels: int
    seed: int

    @property
    def name(self) -> str:
        """The name of the job's directory."""
        return f"{self.method}-labels{self.labels}-seed{self.seed}"

    @property
    def configuration_name(self) -> str:
        """The name of the job's configuration in the plans."""
        return re.sub(r"[^A-Za-z0-9]{2,}|[^\w.-]", "-", f"{self.method}-seed{self.seed}", flags=re.ASCII)

    def get_directory(self, grid: Grid) -> Path:
        """Return the directory of the job's result, predictions and error message."""
        return grid.out / "runs" / self.name

    def get_result_path(self, grid: Grid) -> Path:
        """Return the path of the job's result.json."""
        return self.get_directory(grid) / "result.json"

    def is_finished(self, grid: Grid) -> bool:
        """Return whether the job has written its result."""
        return self.get_result_path(grid).is_file()


def load_grid(path: Path | None = None, flags: Mapping[str, Any] | None = None) -> Grid:
    """Load and validate a benchmark's settings.

    Args:
        path: A TOML file. Its paths are relative to its directory.
        flags: Settings that override the file's. Tables, such as `options`, are merged key by key.
    """
    values = _read_toml(path) if path else {}
    for key, value in (flags or {}).items():
        if isinstance(value, dict) and isinstance(values.get(key), dict):
            values[key] = values[key] | value
        else:
            values[key] = value
    grid = validate_model(Grid, values, str(path or "the benchmark's flags"))
    if grid.split:
        grid = grid.model_copy(update={"split": resolve_split(grid.split)})
    absolute_paths = {key: getattr(grid, key).resolve() for key in _PATH_FIELDS if getattr(grid, key)}
    method_names = {
        key: normalize_method_name(getattr(grid, key)) for key in ("baseline", "ceiling") if getattr(grid, key)
    }
    grid = grid.model_copy(update=absolute_paths | method_names)

    methods = expand_methods(grid.methods)
    settings = grid.get_settings()
    if settings.unlabeled or settings.seed is not None:
        raise WtextError(
            "`unlabeled` and `seed` are not options of a benchmark. Remove them from `options`, "
            "and use its settings `unlabeled` and `seeds`."
        )
    for name in methods:
        if get_method(name).time_factor and not (settings.minutes or grid.list_time_references()):
            raise WtextError(f"{name} needs a time to multiply. Add a method such as wtbcp, or set `minutes`.")
    return grid


def _read_toml(path: Path) -> dict[str, Any]:
    """Return the file's settings, with lowercase keys and with paths joined to its directory."""
    try:
        document = tomllib.loads(files.read_text(path))
    except tomllib.TOMLDecodeError as error:
        fix = "correct that line; write Windows paths with / or in 'single quotes'"
        raise DataError(ValidationIssue(path, f"is not valid TOML: {error}", fix)) from error
    values = {key.lower(): value for key, value in document.items()}
    for key in _PATH_FIELDS:
        is_paper_split = key == "split" and str(values.get(key)) in PAPER_SPLITS
        if isinstance(values.get(key), str) and not is_paper_split:
            values[key] = path.parent / Path(values[key]).expanduser()
    return values


def list_jobs(
    grid: Grid,
    patient_ids: Sequence[str],
    *,
    has_unlabeled: bool = False,
    num_folds: int = 0,
    model_labeled_count: int = 0,
) -> list[Job]:
    """Return the distinct jobs of `grid`. Raise if one of them cannot run.

    Args:
        grid: The benchmark's settings.
        patient_ids: The patient of each training case, in the order in which label budgets take them.
        has_unlabeled: Whether the task has unlabeled scans of its own.
        num_folds: The number of cross-validation folds, or 0 with a test set.
        model_labeled_count: The number of last training cases whose mask a model made.
    """
    num_training_cases = len(patient_ids)
    budgets = sorted(
        {
            count_labeled_cases(budget, patient_ids, model_labeled_count)
            for budget in grid.labels or [num_training_cases]
        }
    )
    if budgets[-1] > num_training_cases:
        raise WtextError(f"labels={budgets[-1]} exceeds the {num_training_cases} training cases. Lower `labels`.")
    jobs = []
    for seed, budget, name in itertools.product(grid.seeds, budgets, expand_methods(grid.methods)):
        if num_folds and name == "all-labels" and "supervised" in grid.methods:  # both would be the same training
            continue
        method = get_method(name)
        job = Job(name, num_training_cases if method.all_labels else budget, seed)
        if num_folds and method.teacher:
            raise WtextError(f"{name} cannot be cross-validated. Remove it from `methods`, or set `split`.")
        has_unlabeled_scans = job.labels < num_training_cases or has_unlabeled or grid.unlabeled
        if not has_unlabeled_scans and method.needs_unlabeled_scans:
            raise WtextError(f"{name} needs unlabeled scans. Set `labels` below {num_training_cases}, or `unlabeled`.")
        if job not in jobs:
            jobs.append(job)
    # A job whose time is a multiple of the others' needs their trainings first.
    return sorted(jobs, key=lambda job: get_method(job.method).time_factor is not None)


def list_finished_jobs(grid: Grid) -> list[Job]:
    """Return every job with a result in `grid.out`, including those that `grid` no longer lists."""
    jobs = []
    for path in sorted(grid.out.glob("runs/*/result.json")):
        result = files.read_json(path)
        jobs.append(Job(result["method"], result["labels"], result["seed"]))
    return jobs
