"""Load the validated folds of trained models, and select the validation cases that the models share."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nnunet_wtext.checkpoints.loading import load_checkpoint
from nnunet_wtext.checkpoints.model_directory import PLANS_FILE
from nnunet_wtext.checkpoints.names import FINAL
from nnunet_wtext.checkpoints.schema import get_training_state, sum_epoch_seconds
from nnunet_wtext.datasets.dataset_json import DATASET_JSON
from nnunet_wtext.datasets.layout import Dataset
from nnunet_wtext.datasets.leakage import list_split_directories
from nnunet_wtext.datasets.provenance import LabelProvenance
from nnunet_wtext.errors import DataError, ValidationIssue, WtextError, format_name_list, log_issues
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.reporting.methods_text import get_training_settings
from nnunet_wtext.utils import files


@dataclass(frozen=True)
class ValidatedFold:
    """A `fold_N` directory with a final checkpoint and validation masks."""

    directory: Path
    plan: Plan
    scored_cases: list[str]
    """The validation cases that are compared."""
    labeled_count: int
    """The number of labeled cases that the folds divided, without the model-labelled ones."""
    settings: files.Json
    train_seconds: float

    @classmethod
    def from_directory(cls, directory: Path, scored_cases: list[str]) -> Self:
        """Read the fold's final checkpoint and its model's plans. Raise if it trained on one of `scored_cases`."""
        checkpoint = load_checkpoint(directory / FINAL)
        plans = files.read_json(directory.parent / PLANS_FILE)
        dataset_json = files.read_json(directory.parent / DATASET_JSON)
        plan = Plan.from_plans(plans, checkpoint["init_args"]["configuration"], dataset_json)
        provenance = LabelProvenance.from_dataset_json(dataset_json)
        if split := get_training_state(checkpoint).get("split"):
            training_cases, validation_cases = split
            if set(scored_cases) & set(training_cases):
                raise DataError(ValidationIssue(directory, "validates on its training cases", "label a second patient"))
            labeled_count = len(provenance.select_reference_cases({*training_cases, *validation_cases}))
        else:  # nnU-Net's own trainers do not record their cases
            labeled_count = dataset_json["numTraining"] - len(provenance.model_labeled)
        return cls(
            directory=directory,
            plan=plan,
            scored_cases=scored_cases,
            labeled_count=labeled_count,
            settings=get_training_settings(plan, checkpoint, fallback_steps=None),
            train_seconds=sum_epoch_seconds(checkpoint),
        )


def load_shared_folds(model_directories: Mapping[str, Path]) -> dict[str, list[ValidatedFold]]:
    """Return, by model name, the folds that hold the cases which every model has validated.

    Model-labelled cases are omitted. Raise if no case remains, or if the models' labels differ.
    """
    fold_by_case = {model: _find_validating_folds(directory) for model, directory in model_directories.items()}
    provenance = _load_label_provenance(model_directories)
    cases_by_model = {model: set(provenance.select_reference_cases(folds)) for model, folds in fold_by_case.items()}
    shared_cases = set.intersection(*cases_by_model.values())
    if not shared_cases:
        available = "; ".join(
            f"{model} has {format_name_list(sorted(cases)) or 'none'}" for model, cases in cases_by_model.items()
        )
        raise WtextError(
            f"The models share no validation case, not counting model-labelled ones: {available}. Either the folds "
            "differ or they are not validated. Train the same folds of one splits_final.json, not `all`, or predict a "
            "test set and compare the masks with --reference."
        )

    folds_by_model = {}
    for model, directory in model_directories.items():
        if skipped_cases := sorted(cases_by_model[model] - shared_cases):
            problem = f"skipped {format_name_list(skipped_cases)}, which another model has not validated"
            fix = "to score them, validate every model on them"
            log_issues([ValidationIssue(directory, problem, fix, fatal=False)])
        cases_by_fold: dict[Path, list[str]] = {}
        for case in sorted(shared_cases):
            cases_by_fold.setdefault(fold_by_case[model][case], []).append(case)
        folds_by_model[model] = [ValidatedFold.from_directory(*item) for item in sorted(cases_by_fold.items())]
    baseline, *others = (folds[0] for folds in folds_by_model.values())
    for fold in others:
        _check_same_labels(fold, baseline)
    return folds_by_model


def _find_validating_folds(model_directory: Path) -> dict[str, Path]:
    """Return, by case name, the directory of the first fold that has validated the case."""
    if not (model_directory / PLANS_FILE).is_file():
        problem = "is not a model directory: it has no plans.json"
        raise DataError(ValidationIssue(model_directory, problem, "for directories of masks, add --reference"))
    file_ending = files.read_json(model_directory / DATASET_JSON)["file_ending"]
    fold_by_case: dict[str, Path] = {}
    for path in sorted(model_directory.glob("fold_[0-9]*/validation/summary.json")):
        for case in files.read_json(path)["metric_per_case"]:
            file_name = re.split(r"[/\\]", case["prediction_file"])[-1]
            fold_by_case.setdefault(file_name.removesuffix(file_ending), path.parents[1])
    return fold_by_case


def _load_label_provenance(model_directories: Mapping[str, Path]) -> LabelProvenance:
    """Return the marks of the baseline's dataset as it is now, which holds the references, and those of each model."""
    directories = list(model_directories.values())
    dataset = Dataset(files.read_json(directories[0] / PLANS_FILE)["dataset_name"])
    return LabelProvenance.from_directories([*directories, *list_split_directories(dataset)])


def _check_same_labels(fold: ValidatedFold, baseline: ValidatedFold) -> None:
    labels = fold.plan.description["labels"]
    expected_labels = baseline.plan.description["labels"]
    if labels != expected_labels:
        problem = f"has other labels than {baseline.directory}: expected {expected_labels}, got {labels}"
        fix = "predict a test set with each, and compare the masks with --reference"
        raise DataError(ValidationIssue(fold.directory, problem, fix))
