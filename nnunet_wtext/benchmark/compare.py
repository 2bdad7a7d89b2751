"""Write the benchmark's report for models that are already trained, or for directories of masks."""

import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from nnunet_wtext.benchmark.manifest import MANIFEST_FILE
from nnunet_wtext.benchmark.methods import sort_methods
from nnunet_wtext.benchmark.validated_folds import ValidatedFold, load_shared_folds
from nnunet_wtext.datasets.case_index import CaseIndex
from nnunet_wtext.datasets.cases import Case, find_cases
from nnunet_wtext.datasets.dataset_json import DatasetJson
from nnunet_wtext.datasets.decathlon import find_groups_tables, get_task_name
from nnunet_wtext.datasets.label_table import get_class_names
from nnunet_wtext.datasets.layout import REFERENCE_DIRECTORY, Dataset
from nnunet_wtext.datasets.patient_links import read_links
from nnunet_wtext.datasets.patients import PatientMap, find_patients
from nnunet_wtext.datasets.provenance import LabelProvenance
from nnunet_wtext.errors import WtextError, find_duplicates, format_name_list
from nnunet_wtext.evaluation.declarations import find_dataset_json
from nnunet_wtext.evaluation.folders import evaluate, evaluate_directories, find_masks
from nnunet_wtext.evaluation.metrics import DEFAULT_NSD_TOLERANCE
from nnunet_wtext.io.formats import split_file_ending
from nnunet_wtext.reporting.report import METHODS_FILE, REPORT_FILE, Report, write_report
from nnunet_wtext.reporting.report_data import COST_COLUMNS, UNKNOWN_LABEL_BUDGET, ReportData, RunKey
from nnunet_wtext.utils.files import Json

_SEED = 1
"""The report identifies a run by method, label budget and seed. A comparison has one run per method."""


def compare(
    sources: Sequence[Path],
    out: Path,
    *,
    reference: Path | None = None,
    images: Path | None = None,
    cases: Sequence[str] | None = None,
    groups: Path | None = None,
    dataset_json: Path | None = None,
    tolerance: float = DEFAULT_NSD_TOLERANCE,
) -> Report:
    """Compare models on their shared validation cases, or directories of masks on `reference`, and write a report.

    Args:
        sources: Model directories, or mask directories if `reference` is given. The first is the baseline.
        out: The report's directory. It must be new, empty or an earlier comparison's.
        reference: The directory of reference masks.
        images: The directory of their scans, to draw the worst cases on.
        cases: The names of the masks to score. Requires `reference`. Defaults to all.
        groups: A CSV of case,patient.
        dataset_json: Declares the labels of the masks.
        tolerance: The NSD tolerance in mm.
    """
    if cases is not None and not reference:
        raise WtextError("Models are scored on their folds. To choose the cases, compare their masks with --reference.")
    out = Path(out)
    sources = [Path(os.path.abspath(source)) for source in sources]  # noqa: PTH100
    if len(sources) < 2 or len(set(sources)) < len(sources):
        raise WtextError(
            f"Expected two or more distinct models or mask directories, got {format_name_list([*map(str, sources)])}. "
            "The first is the baseline."
        )
    _check_output_directory(out)
    directories = dict(zip(_derive_method_names(sources), sources, strict=True))
    if reference:
        data = _score_masks(
            directories,
            Path(reference),
            image_directory=images,
            case_names=cases,
            groups_path=groups,
            dataset_json_path=dataset_json,
            tolerance=tolerance,
        )
    else:
        data = _score_models(directories, groups_path=groups, tolerance=tolerance)
    return write_report(data, out)


def _check_output_directory(directory: Path) -> None:
    """Raise unless `directory` is new, empty or holds an earlier comparison."""
    if not directory.exists():
        return
    has_report = (directory / REPORT_FILE).is_file() and (directory / METHODS_FILE).is_file()
    if has_report and not (directory / MANIFEST_FILE).exists():
        return
    if directory.is_file() or any(directory.glob("[!.]*")):
        raise WtextError(f"{directory} holds files that a comparison did not write. Pass a new --out directory.")


def _derive_method_names(paths: Sequence[Path]) -> list[str]:
    """Return a distinct name for each path, from the trailing components in which the paths differ."""
    max_depth = max(len(path.parts) for path in paths)
    for depth in range(1, max_depth + 1):
        tokens_by_path = [_tokenize_path(path, depth) for path in paths]
        common_tokens = set.intersection(*map(set, tokens_by_path))
        names = []
        for tokens in tokens_by_path:
            distinct_tokens = [token for token in tokens if token not in common_tokens]
            words = [token.removeprefix("nnUNetTrainer").strip("_") or token for token in distinct_tokens]
            names.append(" ".join(words))
        if all(names) and not find_duplicates(names):
            return names
    return [str(path) for path in paths]


def _tokenize_path(path: Path, depth: int) -> list[str]:
    """Split the last `depth` components of `path` at nnU-Net's separator "__"."""
    return [token for component in path.parts[-depth:] for token in component.split("__")]


def _make_run_row(method: str, label_budget: int) -> Json:
    """Return a row of `ReportData.runs` with unknown costs."""
    return {"method": method, "labels": label_budget, "seed": _SEED, **dict.fromkeys(COST_COLUMNS, math.nan)}


def _concat_scores(
    scores_by_method: Mapping[str, pd.DataFrame], label_budget: int, patients: PatientMap, dataset_json: DatasetJson
) -> pd.DataFrame:
    """Combine the tables of `evaluate` into `ReportData.scores`."""
    tables = [
        table.assign(method=method, labels=label_budget, seed=_SEED) for method, table in scores_by_method.items()
    ]
    scores = pd.concat(tables, ignore_index=True)
    label_names = get_class_names(dataset_json)
    scores = scores.assign(
        patient=scores["case"].map(patients.get_patient_id),
        label=[str(label_names.get(label, label)) for label in scores["label"]],
    )
    key_columns = ["method", "labels", "seed", "patient"]
    return scores[key_columns + [column for column in scores if column not in key_columns]]


def _score_masks(
    mask_directories: Mapping[str, Path],
    reference_directory: Path,
    *,
    image_directory: Path | None,
    case_names: Sequence[str] | None,
    groups_path: Path | None,
    dataset_json_path: Path | None,
    tolerance: float,
) -> ReportData:
    """Score each method's directory of masks against the same reference masks."""
    label_budget = UNKNOWN_LABEL_BUDGET
    baseline = next(iter(mask_directories))
    task_directory = reference_directory.resolve().parent
    reference_paths = find_masks(reference_directory)
    prediction_paths = {
        RunKey(method, label_budget, _SEED): find_masks(directory) for method, directory in mask_directories.items()
    }
    directories = list(mask_directories.values())
    dataset_json = find_dataset_json(reference_directory, directories, dataset_json_path)
    image_paths = {}
    if image_directory:
        num_channels = len(dataset_json.get("channel_names") or ()) or 1
        _, file_ending = split_file_ending(next(iter(reference_paths.values())))
        image_cases = find_cases(Path(image_directory), num_channels, file_ending, user_layout=True).cases
        image_paths = {case.name: case.images[0] for case in image_cases}
    cases = [Case(name, (image_paths.get(name, path),)) for name, path in reference_paths.items()]
    groups_tables = find_groups_tables(task_directory, groups_path)
    patients = find_patients(cases, groups_tables, stored_links=read_links(task_directory))
    patients.check_tables_match()

    provenance = LabelProvenance.from_directories([reference_directory.absolute().parent, task_directory])
    requested_names = list(reference_paths if case_names is None else case_names)
    notes = []
    if model_labeled := sorted(provenance.model_labeled.intersection(requested_names)):
        case_names = provenance.select_reference_cases(requested_names)
        notes.append(f"{format_name_list(model_labeled)} were not scored: their references are model-labelled.")
    tables = evaluate_directories(
        reference_directory, directories, cases=case_names, dataset_json=dataset_json_path, tolerance=tolerance
    )
    scores_by_method = dict(zip(mask_directories, tables, strict=True))

    return ReportData(
        title=get_task_name(task_directory),
        runs=pd.DataFrame([_make_run_row(method, label_budget) for method in mask_directories]),
        scores=_concat_scores(scores_by_method, label_budget, patients, dataset_json),
        methods=sort_methods(mask_directories),
        baseline=baseline,
        design="Each folder of masks was scored against the same reference masks.",
        reference_paths=reference_paths,
        image_paths=image_paths,
        prediction_paths=prediction_paths,
        tolerance=tolerance,
        notes=[patients.format_summary(list(case_names or reference_paths)) + ".", *notes],
        dataset_json=dataset_json,
    )


def _score_folds(
    folds: Sequence[ValidatedFold], reference_directory: Path, dataset_json: DatasetJson, tolerance: float
) -> pd.DataFrame:
    score_masks = partial(evaluate, reference_directory, dataset_json=dataset_json, tolerance=tolerance)
    return pd.concat([score_masks(fold.directory / "validation", cases=fold.scored_cases) for fold in folds])


def _describe_cross_validation(folds_by_method: Mapping[str, Sequence[ValidatedFold]], case_count: int) -> str:
    """Return the sentences of `ReportData.design`."""
    descriptions = []
    for method, folds in folds_by_method.items():
        fold_numbers = ", ".join(fold.directory.name.removeprefix("fold_") for fold in folds)
        descriptions.append(f"{method} on {folds[0].labeled_count} labelled cases (folds: {fold_numbers})")
    return (
        f"We cross-validated {', '.join(descriptions[:-1])} and {descriptions[-1]}. "
        f"The validation cases that all models share were scored (n = {case_count})."
    )


def _score_models(model_directories: Mapping[str, Path], *, groups_path: Path | None, tolerance: float) -> ReportData:
    """Score the validation masks of the cases that all models have validated."""
    folds_by_method = load_shared_folds(model_directories)
    baseline = next(iter(model_directories))
    baseline_folds = folds_by_method[baseline]
    plan = baseline_folds[0].plan
    dataset_json = plan.description
    dataset = Dataset(plan.dataset_name)
    reference_directory = dataset.preprocessed / REFERENCE_DIRECTORY
    case_names = [name for fold in baseline_folds for name in fold.scored_cases]
    patients = CaseIndex.from_dataset(dataset, dataset_json, labeled_names=case_names).patients
    if groups_path:
        patients = patients.with_table(Path(groups_path))
    labeled_counts = {folds[0].labeled_count for folds in folds_by_method.values()}
    label_budget = labeled_counts.pop() if len(labeled_counts) == 1 else UNKNOWN_LABEL_BUDGET

    runs = []
    scores_by_method = {}
    prediction_paths = {}
    for method, folds in folds_by_method.items():
        run = _make_run_row(method, label_budget)
        run["steps"] = folds[0].settings["steps"] or math.nan
        run["train_seconds"] = np.mean([fold.train_seconds for fold in folds])
        runs.append(run)
        scores_by_method[method] = _score_folds(folds, reference_directory, dataset_json, tolerance)
        prediction_paths[RunKey(method, label_budget, _SEED)] = {
            name: fold.directory / "validation" / f"{name}{fold.plan.file_ending}"
            for fold in folds
            for name in fold.scored_cases
        }

    image_paths = {}
    if dataset.has_raw:
        image_paths = {case.name: case.images[0] for case in dataset.list_labeled_cases(dataset_json)}

    return ReportData(
        title=get_task_name(Path(dataset.name)),
        runs=pd.DataFrame(runs),
        scores=_concat_scores(scores_by_method, label_budget, patients, dataset_json),
        methods=sort_methods(model_directories),
        baseline=baseline,
        design=_describe_cross_validation(folds_by_method, len(case_names)),
        reference_paths={name: reference_directory / f"{name}{plan.file_ending}" for name in case_names},
        image_paths=image_paths,
        prediction_paths=prediction_paths,
        tolerance=tolerance,
        training_settings={method: folds[0].settings for method, folds in folds_by_method.items()},
        notes=["Costs are those of one fold."],
        dataset_json=dataset_json,
    )
