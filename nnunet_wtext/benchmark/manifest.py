"""Record what makes a benchmark's results comparable: its split, patients, settings and content hashes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from nnunet_wtext.benchmark.grid import (
    BENCHMARK_FORMAT,
    DATASET_ID,
    MANIFEST_FILE,
    Grid,
    Job,
    list_finished_jobs,
    list_jobs,
)
from nnunet_wtext.benchmark.splits import SPLIT_FILE, BenchmarkSplit, select_folds, select_split
from nnunet_wtext.datasets.cases import Case, find_cases, read_images
from nnunet_wtext.datasets.dataset_json import DatasetJson, get_declared_labels, get_num_channels
from nnunet_wtext.datasets.decathlon import Task, find_groups_tables
from nnunet_wtext.datasets.folds import Fold
from nnunet_wtext.datasets.hash_cache import get_case_hashes
from nnunet_wtext.datasets.layout import IMAGES_TR, IMAGES_TS, IMAGES_UNLABELED
from nnunet_wtext.datasets.patient_links import read_links
from nnunet_wtext.datasets.patients import SEPARATE_PATIENTS_FIX, PatientMap, find_patients
from nnunet_wtext.errors import DataError, ValidationIssue, format_name_list, raise_if_fatal
from nnunet_wtext.io.content_hash import compute_scan_hash, compute_voxel_hash
from nnunet_wtext.io.masks import read_mask
from nnunet_wtext.preprocessing.subsets import find_label_marks
from nnunet_wtext.preprocessing.tasks import read_task
from nnunet_wtext.utils import files

_FIXED_GRID_FIELDS = {"configuration", "presets", "options", "tolerance"}
_HASH_LENGTH = 32


@dataclass(frozen=True)
class BenchmarkManifest:
    """The data and settings that all jobs of a benchmark share. benchmark.json stores them."""

    grid: Grid
    dataset_json: DatasetJson
    content_hashes: dict[str, str]
    """By case name, from `_compute_case_hashes`."""
    patients: PatientMap
    split: BenchmarkSplit
    task: Task
    folds: list[Fold]
    """Empty unless the benchmark is cross-validated. Every labeled case is then on both sides of `split`."""
    model_labeled_count: int
    """The number of training cases whose mask a model made. They come last in `split`."""

    @classmethod
    def from_grid(cls, grid: Grid, *, save_hashes: bool = True) -> Self:
        """Read the task, hash its new or changed scans, and split it. Only `save_hashes` writes a file."""
        task = read_task(grid.task, split=grid.split, spacing=grid.spacing)
        dataset_json = task.dataset_json
        unlabeled_cases = []
        if grid.unlabeled:
            num_channels = get_num_channels(dataset_json)
            file_ending = dataset_json["file_ending"]
            unlabeled_cases = find_cases(grid.unlabeled, num_channels, file_ending, user_layout=True).cases
        unlabeled_cases += task.unlabeled
        cases = {case.name: case for case in [*unlabeled_cases, *task.training]}

        compute_hashes = partial(_compute_case_hashes, dataset_json)
        hashes = get_case_hashes(grid.out / "scans.json", cases, compute_hashes, save=save_hashes)
        scan_hashes = {name: hashes[name].partition(" ")[0] for name in cases}
        groups_tables = find_groups_tables(grid.task, grid.groups)
        patients = find_patients(list(cases.values()), groups_tables, scan_hashes, read_links(grid.task))
        patients.check_tables_match()
        marks = find_label_marks(task, task.training)

        labeled_names = [case.name for case in task.training]
        unlabeled_names = [case.name for case in unlabeled_cases]
        folds = select_folds(grid, labeled_names, patients, marks)
        if folds:  # each fold excludes its own validation patients from the unlabeled scans
            split = {"train": labeled_names, "test": marks.select_reference_cases(labeled_names)}
        else:
            split = select_split(grid, task, unlabeled_cases, patients, marks)
            _check_test_leakage(split, unlabeled_names, cases, patients)
        return cls(
            grid=grid,
            dataset_json=dataset_json,
            content_hashes={name: hashes[name] for name in [*split["train"], *split["test"], *unlabeled_names]},
            patients=patients,
            split=split,
            task=task,
            folds=folds,
            model_labeled_count=len(marks.model_labeled & set(split["train"])),
        )

    def list_jobs(self) -> list[Job]:
        """Return all jobs of the grid."""
        patient_ids = [self.patients.get_patient_id(name) for name in self.split["train"]]
        return list_jobs(
            self.grid,
            patient_ids,
            has_unlabeled=bool(self.task.unlabeled),
            num_folds=len(self.folds),
            model_labeled_count=self.model_labeled_count,
        )

    def list_pending_jobs(self) -> list[Job]:
        """Return the jobs of the grid that have no result yet."""
        return [job for job in self.list_jobs() if not job.is_finished(self.grid)]

    def validate_and_save(self, *, has_pending_jobs: bool = False) -> None:
        """Write benchmark.json and split.json. Raise if the saved benchmark has other settings or data."""
        path = self.grid.out / MANIFEST_FILE
        settings = self._collect_fixed_settings()
        defaults_version = self.grid.get_options_format()
        if path.is_file():
            saved = files.read_json(path)
            if list_finished_jobs(self.grid):
                defaults_version = saved.get("defaults", 1)
            if has_pending_jobs and defaults_version != self.grid.get_options_format():
                problem = "records results under an earlier release's defaults, which new jobs would not share"
                fix = "pass a new --out directory, or request only the finished jobs"
                raise DataError(ValidationIssue(path, problem, fix))
            files.check_format_version(path, saved["format"], BENCHMARK_FORMAT)
            _check_settings_unchanged(path, saved, settings)
            self._check_content_unchanged(path, saved)
        header = {"format": BENCHMARK_FORMAT, "defaults": defaults_version}
        files.write_json(path, {**header, **settings, "content": self.content_hashes})
        files.write_json(self.grid.out / SPLIT_FILE, self.split)

    def _collect_fixed_settings(self) -> files.Json:
        """Return the settings that must not change once the benchmark has started."""
        grid = self.grid
        return {
            **grid.model_dump(mode="json", include=_FIXED_GRID_FIELDS),
            **self.split,
            "unlabeled": sorted(path.name for path in grid.unlabeled.glob("[!.]*")) if grid.unlabeled else None,
            "spacing": list(grid.spacing) or None,
            "folds": self.folds or None,
            "plans": files.compute_sha256(grid.plans) if grid.plans else None,
        }

    def _check_content_unchanged(self, path: Path, saved: files.Json) -> None:
        """Raise if a case's images or mask differ from those of the `saved` manifest."""
        saved_hashes = saved["content"].items() if "content" in saved else self._hash_imported_cases()
        # A case that was unreadable or unlabeled has fewer saved hashes, so only the prefix must match.
        changed_names = {
            name for name, hashes in saved_hashes if not self.content_hashes.get(name, "").startswith(hashes)
        }
        if changed_names:
            names = format_name_list(sorted(changed_names), 5)
            problem = f"records a benchmark on other images or masks under the names {names}"
            raise DataError(ValidationIssue(path, problem, "restore the old files or pass a new --out directory"))

    def _hash_imported_cases(self) -> Iterator[tuple[str, str]]:
        """Yield the name and hashes of each case in the imported datasets, since format 1 saved no hashes."""
        for raw_directory in self.grid.out.glob(f"data/*/nnUNet_raw/Dataset{DATASET_ID:03d}_*"):
            for subset in (IMAGES_TR, IMAGES_UNLABELED, IMAGES_TS):
                mask_directory = raw_directory / subset.replace("images", "labels")
                for case in find_cases(raw_directory / subset, get_num_channels(self.dataset_json)).cases:
                    if case.name not in self.content_hashes:
                        continue
                    mask_path = mask_directory / f"{case.name}.nii.gz"
                    imported_case = Case(case.name, case.images, mask_path if mask_path.is_file() else None)
                    yield case.name, _compute_case_hashes(self.dataset_json, imported_case)


def _compute_case_hashes(dataset_json: DatasetJson, case: Case) -> str:
    """Return the scan hash, the hash of the voxels with their spacing, and that of the mask, separated by spaces."""
    scans = read_images(case, get_num_channels(dataset_json))
    spacing = tuple(np.round(scans[0].spacing, 3).tolist())
    channels = (channel for scan in scans for channel in scan.voxels)
    hashes = [compute_scan_hash(scans), compute_voxel_hash(channels, (*scans[0].shape, *spacing))]
    if case.mask:
        mask = read_mask(case.mask, reference=scans[0], labels=get_declared_labels(dataset_json))
        hashes.append(compute_voxel_hash(mask.voxels, mask.shape))
    return " ".join(digest[:_HASH_LENGTH] for digest in hashes)


def _check_test_leakage(
    split: BenchmarkSplit, unlabeled_names: list[str], cases: dict[str, Case], patients: PatientMap
) -> None:
    """Raise if a training or unlabeled case belongs to a test patient."""
    training_names = [name for name in [*split["train"], *unlabeled_names] if name not in split["test"]]
    leaked_names = patients.select_related_cases(training_names, split["test"])
    problem = "would be trained on, but belongs to a test case's patient"
    fix = f"correct the split; {SEPARATE_PATIENTS_FIX}"
    raise_if_fatal(ValidationIssue(cases[name].images[0], problem, fix) for name in leaked_names)


def _check_settings_unchanged(path: Path, saved: files.Json, settings: files.Json) -> None:
    """Raise if one of `settings` differs from its value in the `saved` manifest."""
    issues = []
    for key, value in settings.items():
        if value == saved.get(key):
            continue
        problem = f"`{key}` differs from the saved benchmark"
        if key in _FIXED_GRID_FIELDS:  # the other values are long lists of cases, or a hash
            problem += f": saved {saved.get(key)!r}, got {value!r}"
        issues.append(ValidationIssue(path, problem, "restore the saved value or pass a new --out directory"))
    raise_if_fatal(issues)
