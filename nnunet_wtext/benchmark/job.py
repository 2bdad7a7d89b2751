"""Run one job of a benchmark: plan, train, predict and score. Finished stages are skipped."""

import signal
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint
from submitit.helpers import Checkpointable

from nnunet_wtext import __version__
from nnunet_wtext.benchmark import stock_schedule
from nnunet_wtext.benchmark.distill import distill
from nnunet_wtext.benchmark.grid import BENCHMARK_FORMAT, DATASET_ID, MANIFEST_FILE, Grid, Job
from nnunet_wtext.benchmark.methods import get_method
from nnunet_wtext.benchmark.splits import SPLIT_FILE
from nnunet_wtext.checkpoints.loading import load_checkpoint
from nnunet_wtext.checkpoints.names import FINAL
from nnunet_wtext.checkpoints.paths import find_checkpoint
from nnunet_wtext.checkpoints.schema import get_training_state, sum_epoch_seconds
from nnunet_wtext.datasets.layout import IMAGES_TR, IMAGES_TS, Dataset, find_dataset_directories, get_root_variables
from nnunet_wtext.errors import format_error, raise_if_fatal
from nnunet_wtext.evaluation.folders import evaluate
from nnunet_wtext.evaluation.voxel_distances import evaluate_with_voxel_distances
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.plans.dataset_analysis import resolve_mirror_axes
from nnunet_wtext.plans.plan import Plan, load_plan
from nnunet_wtext.plans.whole_volume import get_default_downsampling
from nnunet_wtext.preprocessing import planning
from nnunet_wtext.preprocessing.configure import configure
from nnunet_wtext.reporting.methods_text import get_training_settings
from nnunet_wtext.utils import files
from nnunet_wtext.utils.locks import acquire_lock
from nnunet_wtext.utils.runtime import find_device, get_peak_memory_bytes, get_thread_count, override_environment

ERROR_FILE = "error.txt"
PREDICTIONS_DIRECTORY = "predictions"
MAX_DATASET_ID = 999


class Runner(Checkpointable):
    """The callable that submitit runs. At SLURM's time limit it is requeued, and training resumes."""

    def __call__(self, grid: Grid, job: Job) -> None:
        """Run `job` unless it is finished, and write its result or its error message."""
        # submitit ignores SIGTERM. Forked workers would inherit that, and nnU-Net would wait for them forever.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        job_directory = job.get_directory(grid)
        job_directory.mkdir(parents=True, exist_ok=True)
        root_variables = get_root_variables(grid.get_data_directory(job.labels))
        with acquire_lock(job_directory / ".lock"), override_environment(**root_variables):
            try:
                if not job.is_finished(grid):
                    files.write_json(job.get_result_path(grid), _run_job(grid, job))
            except Exception as error:
                files.write_text(job_directory / ERROR_FILE, format_error(error))
                raise


class _TrainingResult(NamedTuple):
    fold_directory: Path
    seconds: float
    settings: files.Json


def _run_job(grid: Grid, job: Job) -> files.Json:
    """Train, predict and score, and return the content of the job's result.json."""
    device = find_device(grid.device)
    dataset = Dataset.find(DATASET_ID)
    torch.set_num_threads(get_thread_count())
    torch.backends.cudnn.benchmark = True
    folds = files.read_json(grid.out / MANIFEST_FILE).get("folds")
    test_cases = files.read_json(grid.out / SPLIT_FILE)["test"]
    if folds:
        cases_by_fold = {str(index): fold["val"] for index, fold in enumerate(folds)}
        image_directory = dataset.raw / IMAGES_TR
        reference_directory = dataset.raw / "labelsTr"
    else:
        cases_by_fold = {"all": test_cases}
        image_directory = dataset.raw / IMAGES_TS
        reference_directory = dataset.raw / "labelsTs"

    trainings = []
    training_dataset = dataset
    if teacher_method := get_method(job.method).teacher:
        teacher = _train_fold(grid, job._replace(method=teacher_method), dataset, device, fold="all")
        trainings.append(teacher)
        training_dataset = _find_or_distill_dataset(grid, job, teacher.fold_directory)

    prediction_directory = job.get_directory(grid) / PREDICTIONS_DIRECTORY
    predict_seconds_per_case = 0.0
    for fold, cases in cases_by_fold.items():
        training = _train_fold(grid, job, training_dataset, device, fold)
        trainings.append(training)
        start_time = time.perf_counter()
        result = predict(
            training.fold_directory,
            image_directory,
            prediction_directory,
            cases=cases,
            device=grid.device,
            overwrite=True,
        )
        raise_if_fatal(result.findings)
        predict_seconds_per_case += (time.perf_counter() - start_time) / len(test_cases)
    scores = evaluate_with_voxel_distances(
        partial(evaluate, reference_directory, prediction_directory, cases=test_cases, tolerance=grid.tolerance)
    )

    is_cuda = device.type == "cuda"
    hardware = torch.cuda.get_device_name() if is_cuda else f"{device.type.upper()}, {get_thread_count()} thread(s)"
    return {
        "format": BENCHMARK_FORMAT,
        **job._asdict(),
        "version": __version__,
        "hardware": hardware,
        "steps": sum(training.settings["steps"] for training in trainings),
        "train_seconds": sum(training.seconds for training in trainings),
        "settings": trainings[-1].settings,
        "note": _describe_stock_budget(grid, job) if get_method(job.method).is_stock else "",
        "predict_seconds": predict_seconds_per_case,
        "peak_bytes": torch.cuda.max_memory_allocated() if is_cuda else get_peak_memory_bytes(),
        "scores": scores.astype(object).where(scores.notna(), None).to_dict("records"),  # JSON has no NaN
    }


def _find_or_distill_dataset(grid: Grid, job: Job, teacher_directory: Path) -> Dataset:
    """Return the dataset with the teacher's masks as labels. Each seed has its own dataset ID."""
    dataset_id = DATASET_ID + 1 + job.seed % (MAX_DATASET_ID - DATASET_ID)
    if find_dataset_directories(dataset_id):
        return Dataset.find(dataset_id)
    return distill(teacher_directory, DATASET_ID, dataset_id, device=grid.device)


def make_trainer(grid: Grid, job: Job, dataset: Dataset, device: torch.device, fold: str) -> Any:
    """Return the job's nnU-Net trainer for `fold`, an index or "all", resumed from its last checkpoint if any."""
    method = get_method(job.method)
    _plan_once(grid, dataset)
    _configure_and_preprocess(grid, job, dataset)
    trainer = get_trainer_from_args(
        dataset.name,
        job.configuration_name,
        int(fold) if fold.isdigit() else fold,
        method.trainer,
        continue_training=True,
        device=device,
    )
    if method.is_stock:
        _fit_stock_schedule(trainer, grid, job, dataset, fold)
        torch.manual_seed(job.seed)
    maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
    return trainer


def _fit_stock_schedule(trainer: Any, grid: Grid, job: Job, dataset: Dataset, fold: str) -> None:
    """Give a stock trainer its budget. If that is a multiple of the other methods' time, train those first."""
    method = get_method(job.method)
    settings = grid.get_settings()
    if method.own_schedule:
        stock_schedule.keep_own_schedule(trainer)
    elif minutes := method.get_minutes(settings.minutes):
        stock_schedule.fit_schedule_to_seconds(trainer, 60 * minutes)
    elif method.time_factor:
        references = [job._replace(method=name) for name in grid.list_time_references()]
        seconds = max(_train_fold(grid, reference, dataset, trainer.device, fold).seconds for reference in references)
        stock_schedule.fit_schedule_to_seconds(trainer, method.time_factor * seconds)
    else:
        num_steps = settings.epochs * settings.steps_per_epoch
        num_epochs = settings.epochs
        if grid.get_options_format() > 2 or job.method != "stock":  # format 2 ran `stock` for `epochs` epochs
            num_epochs = max(num_epochs, min(num_steps, stock_schedule.MIN_EPOCHS))
        stock_schedule.fit_schedule_to_steps(trainer, num_steps, num_epochs)


def _describe_stock_budget(grid: Grid, job: Job) -> str:
    """Return the report's note on the budget and the settings of a stock trainer."""
    method = get_method(job.method)
    if method.own_schedule:
        return f"{job.method} is {method.trainer} on its own schedule and nnU-Net's plans, without presets or options."
    if minutes := method.get_minutes(grid.get_settings().minutes):
        budget = f"{minutes:g} minutes"
    elif method.time_factor:
        references = ", ".join(grid.list_time_references())
        budget = f"{method.time_factor:g} times the longest training time among {references}"
    else:
        budget = "the same steps as the other methods"
    return (
        f"{job.method} is {method.trainer} for {budget}, with its learning rate decayed over that run. It has its own "
        "network, optimiser, augmentation and mirroring, and the benchmark's spacing, patch size and batch size."
    )


def _train_fold(grid: Grid, job: Job, dataset: Dataset, device: torch.device, fold: str) -> _TrainingResult:
    """Train `fold` unless it has a final checkpoint, and read its cost and settings from that checkpoint."""
    data_directory = grid.get_data_directory(job.labels)
    model_name = f"{get_method(job.method).trainer}__nnUNetPlans__{job.configuration_name}"
    fold_directory = data_directory / "nnUNet_results" / dataset.name / model_name / f"fold_{fold}"
    # Self-training shares the supervised job's model.
    with acquire_lock(data_directory / f".{job.configuration_name}.lock"):
        if not find_checkpoint(fold_directory / FINAL):
            make_trainer(grid, job, dataset, device, fold).run_training()
    checkpoint = load_checkpoint(fold_directory / FINAL)
    init_args = checkpoint["init_args"]
    plan = Plan.from_plans(init_args["plans"], job.configuration_name, init_args["dataset_json"])
    num_steps = stock_schedule.count_recorded_steps(fold_directory)
    num_steps = num_steps or checkpoint["current_epoch"] * grid.get_settings().steps_per_epoch
    return _TrainingResult(
        fold_directory=fold_directory,
        seconds=get_training_state(checkpoint).get("seconds", sum_epoch_seconds(checkpoint)),
        settings=get_training_settings(plan, checkpoint, fallback_steps=num_steps),
    )


def _plan_once(grid: Grid, dataset: Dataset) -> None:
    """Plan `dataset` unless another job has. `grid.plans` replaces the planner's plans."""
    marker_path = dataset.preprocessed / ".planned"
    with acquire_lock(dataset.raw / ".lock"):
        if marker_path.is_file():
            return
        files.remove_path(dataset.preprocessed)
        planning.plan_dataset(dataset)
        if grid.plans:
            plans = files.read_json(grid.plans) | {"dataset_name": dataset.name, "plans_name": "nnUNetPlans"}
            files.write_json(dataset.get_plans_file("nnUNetPlans"), plans)
        marker_path.touch()


def _configure_and_preprocess(grid: Grid, job: Job, dataset: Dataset) -> None:
    """Add the job's configuration to the plans, and preprocess `dataset` for it."""
    method = get_method(job.method)
    name = job.configuration_name
    options = {}
    if not method.own_schedule:
        num_dimensions = load_plan(dataset, grid.configuration).num_dimensions
        options = {**grid.merge_options(num_dimensions), **method.options, "seed": job.seed}
    configure(dataset.name, name, options, base=grid.configuration)
    if method.half_resolution:
        planning.preprocess_dataset(dataset, name)
        full_plan = load_plan(dataset, name)
        factors = get_default_downsampling(full_plan.spacing)
        options["spacing"] = [round(size * factor, 4) for size, factor in zip(full_plan.spacing, factors, strict=True)]
        # Scans at half resolution may give other mirror axes and rotations.
        options |= resolve_mirror_axes(full_plan).options.model_dump(include={"mirror_axes", "max_rotation"})
        options.pop("patch_size", None)
        configure(dataset.name, name, options, base=grid.configuration)
    planning.preprocess_dataset(dataset, name)
