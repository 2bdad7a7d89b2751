"""Score a directory of predictions against a directory of reference masks: the function behind `wtext evaluate`."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nnunet_wtext.datasets.cases import list_scans, report_skipped_files
from nnunet_wtext.datasets.dataset_json import DatasetJson, get_foreground_classes, has_regions
from nnunet_wtext.errors import DataError, ValidationIssue, WtextError, log_issues, raise_if_fatal
from nnunet_wtext.evaluation.declarations import MaskReader, build_mask_reader, find_dataset_json, find_label_table
from nnunet_wtext.evaluation.metrics import DEFAULT_NSD_TOLERANCE, Convention, Scores, score
from nnunet_wtext.io.formats import COMMON_FORMAT_NAMES, split_file_ending
from nnunet_wtext.io.label_table import LabelTable
from nnunet_wtext.io.mask_codes import format_code
from nnunet_wtext.io.masks import align_mask_to_scan, get_label_values
from nnunet_wtext.io.scan import Scan
from nnunet_wtext.utils.runtime import map_scans


def evaluate(
    references: Path,
    predictions: Path,
    *,
    cases: Sequence[str] | None = None,
    dataset_json: Path | DatasetJson | None = None,
    tolerance: float = DEFAULT_NSD_TOLERANCE,
    convention: Convention = "mm",
) -> pd.DataFrame:
    """Return a table with one row per case and label, and the columns case, label and the fields of `Scores`.

    A label is the user's value, the user's colour as "#rrggbb", or the name of a region.

    Args:
        references: The directory of reference masks.
        predictions: The directory of predicted masks.
        cases: The names of the cases to score. Without it, both directories must hold the same cases.
        dataset_json: Declares the labels, the regions and the ignore label. Defaults to the one in `predictions`,
            else the one beside `references`, else the labels that `predict` recorded.
        tolerance: The distance threshold of NSD.
        convention: How distances are computed. See `score`.
    """
    return evaluate_directories(
        references, [predictions], cases=cases, dataset_json=dataset_json, tolerance=tolerance, convention=convention
    )[0]


def evaluate_directories(
    references: Path,
    prediction_directories: Sequence[Path],
    *,
    cases: Sequence[str] | None = None,
    dataset_json: Path | DatasetJson | None = None,
    tolerance: float = DEFAULT_NSD_TOLERANCE,
    convention: Convention = "mm",
) -> list[pd.DataFrame]:
    """Return the table of `evaluate` for each of `prediction_directories`, all under one label table."""
    if cases is not None and not len(cases):
        raise WtextError("There are no cases to score: `cases`, or the test list of --split, is empty.")
    references = Path(os.path.abspath(references))  # noqa: PTH100
    directories = [Path(os.path.abspath(directory)) for directory in prediction_directories]  # noqa: PTH100
    pairs_by_directory = [_pair_masks(references, directory, cases) for directory in directories]
    if not isinstance(dataset_json, dict):
        dataset_json = find_dataset_json(references, directories, dataset_json)
    reference_paths = [reference for reference, _ in pairs_by_directory[0].values()]
    prediction_paths = [prediction for pairs in pairs_by_directory for _, prediction in pairs.values()]
    table = find_label_table(dataset_json, reference_paths, prediction_paths)

    read_reference = build_mask_reader(references, dataset_json, table, is_prediction=False)
    score_masks = partial(score, tolerance=tolerance, convention=convention)
    results = []
    for directory, pairs in zip(directories, pairs_by_directory, strict=True):
        readers = read_reference, build_mask_reader(directory, dataset_json, table, is_prediction=True)
        results.append(_score_directory(directory, pairs, readers, dataset_json, table, score_masks))

    user_values: dict[Any, int | str] = {name: name for name in get_foreground_classes(dataset_json)}
    if not has_regions(dataset_json):
        table = table or LabelTable({}, None)
        declared_labels = {labels[0] for labels in get_foreground_classes(dataset_json).values()}
        all_labels = declared_labels.union(*(scores for result in results for scores in result.values()))
        user_values = {label: table.get_user_value(label) for label in sorted(all_labels, key=table.get_code)}
    tables = []
    for result in results:
        rows = [
            (name, value, *scores.get(label, Scores()))
            for name, scores in result.items()
            for label, value in user_values.items()
        ]
        tables.append(pd.DataFrame(rows, columns=["case", "label", *Scores._fields]))
    return tables


def _score_directory(
    directory: Path,
    path_pairs: Mapping[str, tuple[Path, Path]],
    readers: tuple[MaskReader, MaskReader],
    dataset_json: DatasetJson,
    table: LabelTable | None,
    score_masks: Callable[..., Scores],
) -> dict[str, dict[Any, Scores]]:
    """Return the scores by case name, and by region or by each label that the reference or the prediction has."""
    labels = dataset_json["labels"]
    regions = get_foreground_classes(dataset_json) if has_regions(dataset_json) else {}
    reference_labels: set[int] = set()
    predicted_labels: set[int] = set()

    def score_case(name: str) -> dict[Any, Scores] | DataError:
        try:
            masks = [read(path) for read, path in zip(readers, path_pairs[name], strict=True)]
            reference_scan, prediction_scan = _align_masks(*masks)
        except DataError as error:
            return error
        reference = reference_scan.voxels[0]
        prediction = prediction_scan.voxels[0]
        if "ignore" in labels:
            prediction = np.where((reference == labels["ignore"]) | (prediction == labels["ignore"]), 0, prediction)
            reference = np.where(reference == labels["ignore"], 0, reference)
        classes: dict[Any, list[int]] = regions
        if not regions:
            reference_labels.update(in_reference := get_label_values(reference))
            predicted_labels.update(in_prediction := get_label_values(prediction))
            classes = {label: [label] for label in {*in_reference, *in_prediction}}
        return {
            label: score_masks(
                _select_labels(reference, label_values),
                _select_labels(prediction, label_values),
                reference_scan.spacing,
            )
            for label, label_values in classes.items()
        }

    scores_by_case = {}
    issues: list[ValidationIssue] = []
    for name, result in zip(path_pairs, map_scans(score_case, list(path_pairs), "Evaluating"), strict=True):
        if isinstance(result, DataError):
            issues += result.findings
        else:
            scores_by_case[name] = result
    raise_if_fatal(issues)
    if not labels:
        get_code = table.get_code if table else int
        _check_same_numbering(directory, set(map(get_code, reference_labels)), set(map(get_code, predicted_labels)))
    return scores_by_case


def _check_same_numbering(directory: Path, reference_codes: Collection[int], predicted_codes: Collection[int]) -> None:
    """Raise if undeclared predictions appear to have nnU-Net's labels, and the references other values."""
    num_classes = len(reference_codes)
    unpredicted = sorted(code for code in reference_codes if code > num_classes and code not in predicted_codes)
    unreferenced = sorted(code for code in predicted_codes if code <= num_classes and code not in reference_codes)
    if unpredicted and unreferenced:
        problem = f"has the values {unreferenced}, which no reference has, and lacks the references' values"
        problem += f" {[format_code(code) for code in unpredicted]}"
        raise DataError(ValidationIssue(directory, problem, "pass the model's dataset.json with --dataset-json"))


def _select_labels(mask: np.ndarray, label_values: Sequence[int]) -> np.ndarray:
    selection = mask == label_values[0]
    for value in label_values[1:]:
        selection |= mask == value
    return selection


def _align_masks(reference: Scan, prediction: Scan) -> tuple[Scan, Scan]:
    """Return the reference and the prediction on the grid of the larger, since either may be cropped to its extent."""
    if prediction.voxels.size > reference.voxels.size:
        return align_mask_to_scan(reference, prediction), prediction
    return reference, align_mask_to_scan(prediction, reference)


def find_masks(directory: Path) -> dict[str, Path]:
    """Return the mask paths in `directory` by case name. Masks in subdirectories are named as `predict` names them."""
    paths, skipped_paths = list_scans(directory)
    if not paths:
        paths, skipped_paths = list_scans(directory, recursive=True)
    path_by_name: dict[str, Path] = {}
    for path in paths:
        stem = split_file_ending(path)[0].removesuffix(".seg")
        name = "_".join((*path.parent.relative_to(directory).parts, stem))
        first_path = path_by_name.setdefault(name, path)
        if first_path != path:
            raise DataError(ValidationIssue(path, f"is the same case as {first_path.name}", "remove one of the two"))
    fix = f"if any is a mask, save it as {COMMON_FORMAT_NAMES} beside the others"
    warnings = report_skipped_files(directory, skipped_paths, fix)
    if not path_by_name:
        fix = f"pass a directory of {COMMON_FORMAT_NAMES} files"
        raise DataError(*warnings, ValidationIssue(directory, "holds no masks", fix))
    log_issues(warnings)
    return path_by_name


def _pair_masks(references: Path, predictions: Path, cases: Sequence[str] | None) -> dict[str, tuple[Path, Path]]:
    """Return the reference path and the prediction path of each case. Raise if one of them is missing."""
    reference_paths = find_masks(references)
    prediction_paths = find_masks(predictions)
    names = list(reference_paths if cases is None else cases)
    issues = []
    for name in names:
        if name not in reference_paths:
            issues.append(ValidationIssue(references / name, "is listed but has no reference mask", "add it"))
    for name in names:
        if name not in prediction_paths:
            fix = "predict it, or list the cases with --split"
            issues.append(ValidationIssue(predictions / name, "has no prediction", fix))
    if cases is None:
        for name, path in prediction_paths.items():
            if name not in reference_paths:
                fix = "remove it if it is left over from another split, or list the cases with --split"
                issues.append(ValidationIssue(path, "has no reference mask", fix))
    raise_if_fatal(issues)
    return {name: (reference_paths[name], prediction_paths[name]) for name in names}
