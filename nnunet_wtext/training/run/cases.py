"""The labeled cases of a run, and their split into training and validation cases."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nnunet_wtext.datasets.case_index import CaseIndex, resolve_folds
from nnunet_wtext.datasets.folds import SPLITS_FILE
from nnunet_wtext.datasets.layout import Dataset
from nnunet_wtext.datasets.leakage import list_split_directories
from nnunet_wtext.datasets.preprocessed import PreprocessedCase, list_case_names
from nnunet_wtext.datasets.provenance import LabelProvenance, list_held_out_cases
from nnunet_wtext.errors import WtextError, raise_if_fatal
from nnunet_wtext.plans.dataset_analysis import find_labeled_directory
from nnunet_wtext.plans.plan import Plan

logger = logging.getLogger(__name__)

FoldSplit = tuple[list[str], list[str]]
"""The names of a fold's training cases and validation cases."""


@dataclass(frozen=True)
class LabeledCases:
    """The preprocessed labeled cases in `directory`, with the index of the dataset's patients and content hashes."""

    directory: Path
    names: list[str]
    case_index: CaseIndex
    label_provenance: LabelProvenance

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        """Find the cases that were preprocessed for `plan`."""
        directory = find_labeled_directory(plan, exact=True)
        names = list_case_names(directory)
        dataset = Dataset(plan.dataset_name)
        case_index = CaseIndex.from_dataset(
            dataset, plan.description, labeled_names=names, extra_directory=plan.options.unlabeled
        )
        return cls(directory, names, case_index, LabelProvenance.from_directories(list_split_directories(dataset)))

    def resolve_split(self, fold: int | str, *, has_started: bool) -> FoldSplit:
        """Return the split of `fold`, an index or "all", after creating or extending the splits file.

        Args:
            fold: The fold. "all" trains on every case, and validates on those that no model labeled.
            has_started: Whether the run has a checkpoint. Fatal issues of the split are then only logged.
        """
        if fold == "all":
            train_names = self.names
            validation_names = self.label_provenance.select_reference_cases(self.names) or self.names
        else:
            train_names, validation_names = self._resolve_numbered_fold(int(fold), has_started=has_started)
        logger.info("This split has %d training and %d validation cases.", len(train_names), len(validation_names))
        if not get_held_out_cases((train_names, validation_names)):
            logger.warning("It validates on its training cases, so its Dice says nothing about new scans.")
        return train_names, validation_names

    def get_preprocessed_cases(self, names: Sequence[str]) -> list[PreprocessedCase]:
        """Return the cases that have these `names`."""
        return [PreprocessedCase(self.directory, name) for name in names]

    def can_resume_split(self, saved_split: FoldSplit, current_split: FoldSplit) -> bool:
        """Return whether the cases of `saved_split` still exist, and none has changed sides in `current_split`."""
        saved_train, saved_validation = saved_split
        current_train, current_validation = current_split
        if not {*saved_train, *saved_validation} <= set(self.names):
            return False
        if not get_held_out_cases(saved_split):
            return True
        reference_names = self.label_provenance.select_reference_cases(saved_validation)
        return set(saved_train) <= set(current_train) and set(reference_names) <= set(current_validation)

    def _resolve_numbered_fold(self, fold: int, *, has_started: bool) -> FoldSplit:
        dataset = self.case_index.dataset
        patients = self.case_index.patients
        directories = list_split_directories(dataset)
        folds, issues = resolve_folds(directories, self.names, patients, save=True)
        issues += patients.find_issues(self.names, directories[-1])
        if not has_started:
            raise_if_fatal(issues)
        for issue in issues:
            logger.warning("%s", issue)
        logger.info("%s", patients.format_summary(self.names))
        if not folds:
            raise WtextError(f"{dataset.name} has no case to validate on, and so no fold {fold}. Train the fold `all`.")
        if not 0 <= fold < len(folds):
            splits_path = dataset.preprocessed / SPLITS_FILE
            raise WtextError(f"There is no fold {fold} in {splits_path}. Use 0 to {len(folds) - 1}, or `all`.")
        return sorted(folds[fold]["train"]), sorted(folds[fold]["val"])


def get_held_out_cases(split: FoldSplit) -> list[str]:
    """Return the sorted names of the validation cases that are not training cases too."""
    train_names, validation_names = split
    return list_held_out_cases({"train": train_names, "val": validation_names})
