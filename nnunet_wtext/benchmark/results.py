"""Load the results of a benchmark's finished jobs as the data of its report."""

from collections.abc import Mapping, Sequence

import pandas as pd

from nnunet_wtext.benchmark.grid import BENCHMARK_FORMAT, Job, list_finished_jobs
from nnunet_wtext.benchmark.job import PREDICTIONS_DIRECTORY
from nnunet_wtext.benchmark.manifest import BenchmarkManifest
from nnunet_wtext.benchmark.methods import METHODS, get_method_sort_key
from nnunet_wtext.datasets.label_budget import describe_label_budget
from nnunet_wtext.datasets.label_table import get_class_names
from nnunet_wtext.datasets.provenance import LabelProvenance
from nnunet_wtext.datasets.split_file import PAPER_SPLITS
from nnunet_wtext.preprocessing.subsets import find_label_marks
from nnunet_wtext.reporting.report_data import ReportData, RunKey
from nnunet_wtext.utils import files

_METHOD_NOTES = {
    "self-training": "self-training gets the budget twice: for the model that labels the pool, and for its student.",
    "stock": "stock is nnUNetTrainer with its own width, optimiser and mirroring, on the same steps and patches.",
}
"""The notes of the runs whose result.json has none."""


def load_results(manifest: BenchmarkManifest, jobs: Sequence[Job]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return `ReportData.runs` and `ReportData.scores` of the finished `jobs`."""
    if not jobs:
        return pd.DataFrame(), pd.DataFrame()
    label_names = get_class_names(manifest.dataset_json)
    model_labeled = LabelProvenance.from_dataset_json(manifest.dataset_json).model_labeled
    run_rows = []
    score_rows = []
    for job in jobs:
        path = job.get_result_path(manifest.grid)
        result = files.read_json(path)
        files.check_format_version(path, result["format"], BENCHMARK_FORMAT)
        for row in result.pop("scores"):
            if row["case"] in model_labeled:  # earlier releases scored them
                continue
            row["label"] = str(label_names.get(row["label"], row["label"]))
            score_rows.append({**job._asdict(), "patient": manifest.patients.get_patient_id(row["case"]), **row})
        run_rows.append(result)
    runs = pd.DataFrame(run_rows).astype({"peak_bytes": float})
    return runs, pd.DataFrame(score_rows)


def build_report_data(manifest: BenchmarkManifest, failures: Mapping[str, str]) -> ReportData:
    """Return the report data of all finished jobs in the output directory. `failures` maps job names to errors."""
    grid = manifest.grid
    jobs = list_finished_jobs(grid)
    runs, scores = load_results(manifest, jobs)
    file_ending = manifest.dataset_json["file_ending"]
    prediction_paths = {}
    for job in jobs:
        directory = job.get_directory(grid) / PREDICTIONS_DIRECTORY
        prediction_paths[RunKey(*job)] = {name: directory / f"{name}{file_ending}" for name in manifest.split["test"]}
    methods = sorted({job.method for job in jobs}, key=get_method_sort_key)
    reference_names = find_label_marks(manifest.task, manifest.task.training).select_reference_cases(
        manifest.split["train"]
    )
    patient_ids = [manifest.patients.get_patient_id(name) for name in reference_names]
    is_paper_split = grid.split in PAPER_SPLITS.values()
    return ReportData(
        title=manifest.task.name,
        runs=runs,
        scores=scores,
        methods=methods,
        baseline=grid.baseline or next(iter(methods), "supervised"),
        design=_describe_design(manifest, jobs),
        reference_paths={case.name: case.mask for case in manifest.task.training if case.mask},
        image_paths={case.name: case.images[0] for case in manifest.task.training},
        prediction_paths=prediction_paths,
        tolerance=grid.tolerance,
        training_case_count=len(reference_names),
        budget_descriptions={
            job.labels: description
            for job in jobs
            if (description := describe_label_budget(job.labels, patient_ids, is_paper_split=is_paper_split))
        },
        ceiling=grid.ceiling,
        all_labels_methods={name for name, method in METHODS.items() if method.all_labels},
        self_training_methods={name for name, method in METHODS.items() if method.teacher},
        training_settings=_select_training_settings(runs),
        notes=_build_notes(manifest, runs),
        failures=failures,
        dataset_json=manifest.dataset_json,
    )


def _select_training_settings(runs: pd.DataFrame) -> dict[str, files.Json]:
    """Return each method's training settings at its smallest label budget."""
    runs_with_settings = [run for run in runs.to_dict("records") if isinstance(run.get("settings"), dict)]
    runs_with_settings.sort(key=lambda run: -run["labels"])
    return {run["method"]: run["settings"] for run in runs_with_settings}


def _describe_design(manifest: BenchmarkManifest, jobs: Sequence[Job]) -> str:
    """Return the sentences of `ReportData.design`."""
    if manifest.folds:
        split_text = f"All methods were cross-validated on the same {len(manifest.folds)} folds, divided by patient."
    else:
        split_text = (
            "All methods share one test set, divided by patient. Labels beyond a budget were hidden before planning."
        )
    settings = manifest.grid.get_settings()
    if settings.minutes:
        budget_text = f"wall time: {settings.minutes:g} minutes"
    else:
        budget_text = f"steps: {settings.epochs * settings.steps_per_epoch:,}"
    if exceptions := sorted({job.method for job in jobs if "@" in job.method}):
        budget_text += f", except for {', '.join(exceptions)}"
    return f"{split_text} Budgets are equal in {budget_text}."


def _build_notes(manifest: BenchmarkManifest, runs: pd.DataFrame) -> list[str]:
    if runs.empty:
        return []
    grid = manifest.grid
    options = ", ".join(f"{key}={value}" for key, value in grid.options.items())
    notes = [
        f"Configuration {grid.configuration}. Presets: {', '.join(grid.presets) or 'none'}.",
        f"Options: {options or 'none'}.",
        f"Hardware: {'; '.join(sorted(set(runs['hardware'])))}.",
        f"The jobs ran under nnunet_wtext {' and '.join(sorted(set(runs['version'])))}.",
        "Prediction time runs from files to files. Peak memory is the job's, and the GPU's if it had one.",
    ]
    if manifest.folds:
        notes.append("Steps and training time are those of all folds together.")
    for run in runs.fillna({"note": ""}).to_dict("records"):
        notes.append(run.get("note") or _METHOD_NOTES.get(run["method"], ""))
    return [note for note in dict.fromkeys(notes) if note]
