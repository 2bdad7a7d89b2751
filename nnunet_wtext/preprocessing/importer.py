"""Convert a task, or directories of scans and masks, to a raw nnU-Net dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nnunet_wtext.datasets import transaction
from nnunet_wtext.datasets.case_index import GENERATED_FOLDS_FILE
from nnunet_wtext.datasets.cases import Case
from nnunet_wtext.datasets.dataset_json import DATASET_JSON, read_dataset_json
from nnunet_wtext.datasets.decathlon import Task, find_groups_tables, get_task_name
from nnunet_wtext.datasets.folds import SPLITS_FILE, make_folds
from nnunet_wtext.datasets.groups import GROUPS_FILE, read_groups, write_groups
from nnunet_wtext.datasets.layout import IMAGES_TR, IMAGES_TS, IMAGES_UNLABELED, Dataset, make_new_dataset
from nnunet_wtext.datasets.patient_links import read_links, write_links
from nnunet_wtext.datasets.patients import PatientMap, find_links, find_patients
from nnunet_wtext.datasets.provenance import MODEL_LABELED_KEY, TRAINING_ONLY_KEY
from nnunet_wtext.errors import (
    DataError,
    ValidationIssue,
    WtextError,
    format_name_list,
)
from nnunet_wtext.io.dicom import DicomSeries
from nnunet_wtext.io.formats import WRITABLE_ENDINGS
from nnunet_wtext.preprocessing.checks import list_dataset_cases
from nnunet_wtext.preprocessing.conversion import convert_cases, select_reader_name
from nnunet_wtext.preprocessing.directory_importer import make_no_scans_issue
from nnunet_wtext.preprocessing.inspection import (
    CaseInspection,
)
from nnunet_wtext.preprocessing.subsets import assign_subsets
from nnunet_wtext.preprocessing.tasks import read_directories, read_task
from nnunet_wtext.preprocessing.unlabeled_search import (
    collect_unlabeled_cases,
    filter_by_modality,
    find_unlabeled_cases,
)
from nnunet_wtext.utils import files

_MARK_KEYS = (MODEL_LABELED_KEY, TRAINING_ONLY_KEY)


@dataclass(frozen=True)
class ImportResult:
    """The result of an import. `labelled`, `unlabelled` and `test` count the cases of the dataset."""

    dataset: Dataset
    labelled: int
    unlabelled: int
    test: int
    patients: str
    """A sentence with the number of patients and how they were identified."""
    warnings: list[ValidationIssue]
    found: Sequence[str] = ()
    """Sentences that report what was inferred from the files."""


def import_task(
    source: Path,
    dataset_id: int,
    *,
    unlabeled: Path | None = None,
    groups: Path | None = None,
    split: Path | None = None,
    keep_labels: int | str | None = None,
    spacing: Sequence[float] = (),
    ignore_value: int | str | None = None,
) -> ImportResult:
    """Create a dataset under nnUNet_raw. On failure, raise one error that lists every issue, and leave no files.

    Args:
        source: A Decathlon task, a raw nnU-Net dataset, or a directory with images/ and masks/.
        dataset_id: The ID of the new dataset.
        unlabeled: A directory of additional unlabeled scans.
        groups: A table that maps cases to patients. Defaults to a groups.csv in `source`.
        split: Selects the test and validation cases, and orders the training cases. See `read_split`.
        keep_labels: Only this many training cases stay labeled, or a percentage such as "10%". The masks of the
            later ones are never used.
        spacing: The spacing of HDF5 files, in mm, in the order of their arrays' axes.
        ignore_value: The value, or a colour such as "#ffffff", of the voxels that are not annotated.
    """
    source = Path(source)
    task = read_task(source, split=split, spacing=spacing, ignore_value=ignore_value)
    groups_tables = find_groups_tables(source, groups)
    return import_cases(task, source, dataset_id, unlabeled, groups_tables, split, keep_labels)


def import_folders(
    images: Path,
    masks: Path,
    dataset_id: int,
    *,
    unlabeled: Path | None = None,
    modality: Sequence[str] = (),
    labels: Sequence[str] = (),
    name: str | None = None,
    groups: Path | None = None,
    split: Path | None = None,
    keep_labels: int | str | None = None,
    spacing: Sequence[float] = (),
    ignore_value: int | str | None = None,
) -> ImportResult:
    """Create a dataset from the directories `images` and `masks`, which need no dataset.json.

    `modality` names the channels, `labels` the classes and `name` the dataset; by default they are inferred. `groups`
    defaults to a groups.csv in or beside `images`. See `import_task` for the other parameters.
    """
    images = Path(images)
    task = read_directories(
        images, Path(masks), split=split, spacing=spacing, modality=modality, labels=labels, ignore_value=ignore_value
    )
    if name or _has_dicom(task.training):  # a DICOM directory may be named after a patient
        task = replace(task, name=get_task_name(Path(name or "Scans")))
    groups_tables = find_groups_tables(images, groups) or find_groups_tables(images.resolve().parent)
    return import_cases(task, images, dataset_id, unlabeled, groups_tables, split, keep_labels)


def import_cases(
    task: Task,
    source: Path,
    dataset_id: int,
    unlabeled: Path | None,
    tables: Sequence[Path],
    split: Path | None,
    keep_labels: int | str | None,
) -> ImportResult:
    """Create a dataset from `task`, which was read from `source`, with the groups `tables`. See `import_task`."""
    dataset = make_new_dataset(dataset_id, task.name)
    extra_cases, unlabeled_warnings = collect_unlabeled_cases(task, unlabeled)
    source_patients = find_patients([*task.training, *extra_cases, *task.test], tables, stored_links=read_links(source))
    subsets = assign_subsets(task, extra_cases, source_patients, split or task.split, keep_labels)
    marks = subsets.marks
    dataset_json = {key: value for key, value in task.dataset_json.items() if key not in _MARK_KEYS} | marks.to_json()
    labeled_names = [case.name for case in subsets.labeled]

    with files.write_atomically(dataset.raw) as temporary_directory:
        inspections, patients, case_warnings = convert_cases(
            subsets.list_cases(), [], dataset_json, tables, source_patients.links, temporary_directory, source
        )
        (temporary_directory / IMAGES_UNLABELED).mkdir(exist_ok=True)
        if dataset_json["file_ending"] != ".png" and "overwrite_image_reader_writer" not in dataset_json:
            dataset_json["overwrite_image_reader_writer"] = select_reader_name(inspections)
        dataset_json["numTraining"] = len(labeled_names)
        files.write_json(temporary_directory / DATASET_JSON, dataset_json)
        if unmarked_names := marks.select_unmarked_cases(labeled_names):
            folds = make_folds(unmarked_names, patients, subsets.validation_names)
            for file_name in (SPLITS_FILE, GENERATED_FOLDS_FILE):
                files.write_json(
                    temporary_directory / file_name, marks.add_marked_cases(folds, labeled_names, patients)
                )
        if tables:
            write_groups(temporary_directory / GROUPS_FILE, read_groups(tables))
        write_links(temporary_directory, patients.links)
        make_new_dataset(dataset_id, task.name)  # raises if a concurrent import has taken the ID

    warnings = subsets.warnings + task.warnings
    notes = list(task.inferred_notes)
    if not notes:
        warnings += task.report_unlisted_scans({path.resolve() for case in subsets.unlabeled for path in case.images})
    if marks.model_labeled:
        notes.append(f"Model-labelled, so only trained on: {format_name_list(sorted(marks.model_labeled), 5)}.")
    return _build_result(dataset, inspections, patients, warnings + unlabeled_warnings + case_warnings, notes)


def _build_result(
    dataset: Dataset,
    inspections: Sequence[CaseInspection],
    patients: PatientMap,
    warnings: list[ValidationIssue],
    notes: Sequence[str] = (),
) -> ImportResult:
    subsets = [inspection.subset for inspection in inspections]
    labeled_names = [inspection.case.name for inspection in inspections if inspection.subset == IMAGES_TR]
    return ImportResult(
        dataset,
        labelled=len(labeled_names),
        unlabelled=subsets.count(IMAGES_UNLABELED),
        test=subsets.count(IMAGES_TS),
        patients=patients.format_summary(labeled_names),
        warnings=warnings,
        found=notes,
    )


def add_unlabeled(id_or_name: int | str, folder: Path, *, groups: Path | None = None) -> ImportResult:
    """Add the scans in `folder` to the unlabeled scans of an existing dataset. On an error, none is added.

    `groups` is a table that maps the new cases to patients. Concurrent calls run one after the other.
    """
    dataset = Dataset.find(id_or_name)
    if not dataset.has_raw:
        raise WtextError(f"{dataset.name} is not under nnUNet_raw. Import the scans where the raw dataset is.")
    with transaction.lock_dataset(dataset.raw):
        return _add_unlabeled_cases(dataset, Path(folder), groups)


def _add_unlabeled_cases(dataset: Dataset, directory: Path, groups: Path | None) -> ImportResult:
    dataset_json = read_dataset_json(dataset.raw / DATASET_JSON)
    unlabeled_directory = dataset.raw / IMAGES_UNLABELED
    if dataset_json["file_ending"] not in WRITABLE_ENDINGS:
        raise WtextError(
            f"file_ending '{dataset_json['file_ending']}' cannot be written. Copy the files to {unlabeled_directory}."
        )
    old_cases, _ = list_dataset_cases(dataset, dataset_json)
    new_cases, search_warnings = find_unlabeled_cases(directory, dataset_json)
    new_cases, modality_warnings = filter_by_modality(new_cases, dataset_json)
    groups_tables = dataset.find_groups_tables()
    if groups:
        groups_tables.append(Path(groups))
    group_rows = read_groups(groups_tables)
    links = find_links([*(case for _, case in old_cases), *new_cases], read_links(dataset.raw))

    with transaction.stage_transaction(dataset.raw) as staging_directory:
        inspections, patients, case_warnings = convert_cases(
            [(IMAGES_UNLABELED, case) for case in new_cases],
            old_cases,
            dataset_json,
            groups_tables,
            links,
            output_directory=staging_directory,
            source_directory=dataset.raw,
        )
        if len(inspections) == len(old_cases):
            raise DataError(*modality_warnings, *case_warnings, make_no_scans_issue(directory))
        write_links(staging_directory, patients.links)
        if groups:
            _back_up_groups_table(dataset.raw / GROUPS_FILE, staging_directory)
            write_groups(staging_directory / GROUPS_FILE, group_rows)
    return _build_result(dataset, inspections, patients, search_warnings + modality_warnings + case_warnings)


def _has_dicom(cases: Sequence[Case]) -> bool:
    return any(isinstance(case.images[0], DicomSeries) for case in cases)


def _back_up_groups_table(path: Path, output_directory: Path) -> None:
    """Copy a groups table with another header than that of `write_groups`, whose other columns would be lost."""
    if path.is_file() and not path.read_bytes().startswith((b"case,patient\n", b"case,patient,verified\n")):
        files.copy_file(path, output_directory / f"groups-{files.compute_sha256(path)[:8]}.csv")
