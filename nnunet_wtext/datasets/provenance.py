"""The records of what a model has seen, and of where a dataset's labels came from. All their keys are stored."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, Self, TypedDict

from nnunet_wtext.datasets.dataset_json import DATASET_JSON, DatasetJson
from nnunet_wtext.datasets.folds import Fold
from nnunet_wtext.datasets.patients import PatientMap
from nnunet_wtext.utils.files import read_json

MODEL_LABELED_KEY = "model_labelled"
TRAINING_ONLY_KEY = "training_only"
TEACHERS_KEY = "teachers"


class TrainingProvenance(TypedDict):
    """The scans that one run trained on."""

    dataset: str
    labelled: list[str]
    """Case names."""
    unlabelled: list[str]
    """Case names."""
    identities: list[str]
    """The content hashes of all scans of those cases' patients."""
    salt: NotRequired[str]
    """In an export, which has no names: the salt of `identities`."""


class TeacherRecord(TypedDict):
    """A model that labeled cases of a distilled dataset."""

    cases: list[str]
    """The cases that it labeled."""
    seen_cases: list[str]
    """The other labeled cases whose patients it had seen."""
    seen: list[TrainingProvenance]


def list_held_out_cases(fold: Fold) -> list[str]:
    """Return the sorted names of the validation cases of `fold` that are not training cases too."""
    return sorted(set(fold["val"]) - set(fold["train"]))


@dataclass(frozen=True)
class LabelProvenance:
    """The marks in dataset.json that limit how labeled cases are used.

    Folds are drawn over the unmarked cases, and the marked ones are then added to them.
    """

    model_labeled: frozenset[str] = frozenset()
    """The cases whose mask a model made. They are never validated or tested on."""
    training_only: frozenset[str] = frozenset()
    """The cases from the pool. They are validated on only together with an unmarked case of their patient."""
    teachers: tuple[TeacherRecord, ...] = ()

    @classmethod
    def from_dataset_json(cls, *dataset_jsons: DatasetJson) -> Self:
        """Return the marks that any of `dataset_jsons` holds."""
        return cls(
            model_labeled=frozenset(name for item in dataset_jsons for name in item.get(MODEL_LABELED_KEY, ())),
            training_only=frozenset(name for item in dataset_jsons for name in item.get(TRAINING_ONLY_KEY, ())),
            teachers=tuple(teacher for item in dataset_jsons for teacher in item.get(TEACHERS_KEY, ())),
        )

    @classmethod
    def from_directories(cls, directories: Iterable[Path]) -> Self:
        """Return the marks in the dataset.json of any of `directories`, which need not have one."""
        paths = [directory / DATASET_JSON for directory in directories]
        return cls.from_dataset_json(*(read_json(path) for path in paths if path.is_file()))

    def to_json(self) -> DatasetJson:
        """Return the keys of dataset.json that hold the marks, without empty ones."""
        values = {
            MODEL_LABELED_KEY: sorted(self.model_labeled),
            TRAINING_ONLY_KEY: sorted(self.training_only),
            TEACHERS_KEY: list(self.teachers),
        }
        return {key: value for key, value in values.items() if value}

    def select_reference_cases(self, cases: Iterable[str]) -> list[str]:
        """Return those of `cases` that may be scored: all but the model-labelled ones."""
        return [name for name in cases if name not in self.model_labeled]

    def select_unmarked_cases(self, cases: Iterable[str]) -> list[str]:
        """Return those of `cases` that folds are drawn over."""
        return [name for name in self.select_reference_cases(cases) if name not in self.training_only]

    def select_trainable_cases(
        self, cases: Iterable[str], held_out_cases: Collection[str], patients: PatientMap
    ) -> list[str]:
        """Return those of `cases` that are not of a held-out patient, and not labeled by a teacher that saw one."""
        cases = list(cases)
        excluded = set(patients.select_related_cases(cases, held_out_cases))
        return [name for name in self._exclude_leaking_labels(cases, held_out_cases, patients) if name not in excluded]

    def get_teacher_runs(self, cases: Collection[str]) -> list[TrainingProvenance]:
        """Return the runs behind the labels of `cases`. A model that trains on those labels inherits them."""
        runs = []
        for teacher in self.teachers:
            if not set(teacher["cases"]).isdisjoint(cases):
                runs += [run for run in teacher["seen"] if run not in runs]
        return runs

    def remove_marked_cases(self, folds: Sequence[Fold]) -> list[Fold]:
        """Return `folds` without the marked cases. It is the inverse of `add_marked_cases`."""
        return [{subset: self.select_unmarked_cases(fold[subset]) for subset in ("train", "val")} for fold in folds]

    def add_marked_cases(self, folds: Sequence[Fold], cases: Iterable[str], patients: PatientMap) -> list[Fold]:
        """Append to each of `folds` the marked ones of `cases` that it lacks, wherever they leak nothing."""
        marked_cases = sorted((self.model_labeled | self.training_only).intersection(cases))
        extended_folds = []
        for fold in folds:
            existing_cases = {*fold["train"], *fold["val"]}
            new_cases = [name for name in marked_cases if name not in existing_cases]
            held_out_cases = list_held_out_cases(fold)
            train = self.select_trainable_cases(new_cases, held_out_cases, patients)
            val = patients.select_related_cases(self.select_reference_cases(new_cases), held_out_cases)
            extended_folds.append({"train": [*fold["train"], *train], "val": [*fold["val"], *val]})
        return extended_folds

    def restrict_user_folds(self, folds: Sequence[Fold], patients: PatientMap) -> list[Fold]:
        """Return `folds` without model-labelled validation cases, and without labels whose teacher saw the others."""
        restricted_folds = []
        for fold in folds:
            val = self.select_reference_cases(fold["val"])
            train = self._exclude_leaking_labels(fold["train"], list_held_out_cases(fold | {"val": val}), patients)
            restricted_folds.append({"train": train, "val": val})
        return restricted_folds

    def _exclude_leaking_labels(
        self, cases: Sequence[str], held_out_cases: Collection[str], patients: PatientMap
    ) -> list[str]:
        """Return `cases` without those whose teacher has seen the patient of one of `held_out_cases`."""
        known_cases = set(patients.cases)
        excluded: set[str] = set()
        for teacher in self.teachers:
            seen_cases = known_cases.intersection(teacher["seen_cases"])
            if patients.select_related_cases(known_cases.intersection(held_out_cases), seen_cases):
                excluded.update(teacher["cases"])
        return [name for name in cases if name not in excluded]
