"""One round of offline self-training: any model labels the unlabeled scans, and a default nnU-Net trains on them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from nnunet_wtext.datasets.case_index import CaseIndex, resolve_folds
from nnunet_wtext.datasets.cases import Case, find_cases
from nnunet_wtext.datasets.dataset_json import DATASET_JSON, DatasetJson, get_num_channels, read_dataset_json
from nnunet_wtext.datasets.folds import SPLITS_FILE, Fold
from nnunet_wtext.datasets.groups import GROUPS_FILE, write_groups
from nnunet_wtext.datasets.label_table import match_model_labels, translate_prediction
from nnunet_wtext.datasets.layout import IMAGES_TR, IMAGES_UNLABELED, Dataset, make_new_dataset
from nnunet_wtext.datasets.leakage import anonymize_runs, find_leaked_cases, infer_runs
from nnunet_wtext.datasets.patients import PatientMap
from nnunet_wtext.datasets.provenance import LabelProvenance, TeacherRecord, TrainingProvenance, list_held_out_cases
from nnunet_wtext.errors import (
    DataError,
    ValidationIssue,
    find_duplicates,
    format_name_list,
    log_issues,
    raise_if_fatal,
)
from nnunet_wtext.inference.model import Model
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.io.formats import ITK_IO_BY_ENDING, NIFTI_ENDINGS
from nnunet_wtext.preprocessing.conversion import select_reader_name, write_case
from nnunet_wtext.preprocessing.inspection import CaseInspection, inspect_case
from nnunet_wtext.utils import files
from nnunet_wtext.utils.runtime import map_scans


def distill(model: Path, id_or_name: int | str, new_id: int, *, device: str | None = None) -> Dataset:
    """Write raw dataset `new_id`: the labeled cases of dataset `id_or_name`, and its unlabeled scans, model-labelled.

    It has the source's folds. Each is taught by those folds of `model` that have seen none of its validation patients,
    so a scan is copied once per teacher. A fold that has no such teacher trains on the source's labels alone.
    """
    source = Dataset.find(id_or_name)
    target = make_new_dataset(new_id, f"{source.name.partition('_')[2]}Distilled")
    dataset_json = read_dataset_json(source.raw / DATASET_JSON)
    loaded_model = Model.from_path(model)
    model_json = loaded_model.plan.description
    match_model_labels(model_json, dataset_json)
    labeled_cases = source.list_labeled_cases(dataset_json)
    labeled_names = [case.name for case in labeled_cases]
    dataset_json.pop("dataset", None)
    file_ending = dataset_json["file_ending"]
    unlabeled_directory = source.raw / IMAGES_UNLABELED
    unlabeled_cases, warnings = find_cases(unlabeled_directory, get_num_channels(dataset_json), file_ending)
    case_index = CaseIndex.from_dataset(source, dataset_json)

    if duplicate_names := find_duplicates(labeled_names + [case.name for case in unlabeled_cases]):
        problem = f"shares the names {duplicate_names} with imagesTr"
        raise DataError(ValidationIssue(unlabeled_directory, problem, "rename or remove them"))
    if copy_names := _find_labeled_copies(case_index, labeled_names, unlabeled_cases):
        problem = f"skipped {format_name_list(copy_names)}, which are labeled already under other names"
        warnings.append(ValidationIssue(unlabeled_directory, problem, "none needed", fatal=False))
    unlabeled_cases = [case for case in unlabeled_cases if case.name not in copy_names]
    if not unlabeled_cases:
        fix = f"add scans with `wtext import --id {source.number} --unlabeled DIRECTORY`"
        raise DataError(ValidationIssue(unlabeled_directory, "holds no scans to label", fix))

    folds, fold_issues = resolve_folds([source.preprocessed, source.raw], labeled_names, case_index.patients)
    raise_if_fatal(fold_issues)
    warnings += fold_issues
    runs_by_model_fold = {
        fold: runs or infer_runs(loaded_model.plan.dataset_name, fold) for fold, runs in loaded_model.provenance.items()
    }
    teachers, teacher_warnings = _select_teachers(Path(model), runs_by_model_fold, folds, case_index)
    marks = LabelProvenance.from_dataset_json(dataset_json)
    cases = list(labeled_cases)
    patient_ids = {name: case_index.patients.get_patient_id(name) for name in labeled_names}

    with files.write_atomically(target.raw) as temporary_directory:
        prediction_directory = temporary_directory / "predicted"
        for index, model_folds in enumerate(teachers):
            result = predict(
                model,
                unlabeled_directory,
                prediction_directory / str(index),
                cases=[case.name for case in unlabeled_cases],
                folds=model_folds,
                device=device,
            )
            raise_if_fatal(result.findings)
            names = []
            for case in unlabeled_cases:
                translate_prediction(result.masks[case.name], model_json, dataset_json)
                name = case.name if len(teachers) == 1 else f"{case.name}_teacher{index}"
                names.append(name)
                cases.append(replace(case, name=name, mask=result.masks[case.name]))
                patient_ids[name] = case_index.patients.get_patient_id(case.name)
            runs = [run for fold in model_folds for run in runs_by_model_fold[fold]]
            teacher = TeacherRecord(
                cases=names, seen_cases=find_leaked_cases(runs, labeled_names, case_index), seen=anonymize_runs(runs)
            )
            marks = replace(marks, model_labeled=marks.model_labeled.union(names), teachers=(*marks.teachers, teacher))
        if duplicate_names := find_duplicates([case.name for case in cases]):
            problem = f"has the cases {duplicate_names}, whose names are needed for copies of unlabeled scans"
            raise DataError(ValidationIssue(source.raw / IMAGES_TR, problem, "rename them"))

        inspections = _write_training_cases(cases, dataset_json, temporary_directory)
        files.remove_path(prediction_directory)
        if file_ending in (*NIFTI_ENDINGS, *ITK_IO_BY_ENDING):  # the unlabeled scans may have other orientations
            dataset_json["overwrite_image_reader_writer"] = select_reader_name(inspections)
        dataset_json |= {"numTraining": len(cases), **marks.to_json()}
        files.write_json(temporary_directory / DATASET_JSON, dataset_json)
        write_groups(temporary_directory / GROUPS_FILE, patient_ids.items(), is_verified=True)
        patients = PatientMap(patient_ids, [temporary_directory / GROUPS_FILE])
        new_names = patient_ids.keys() - set(labeled_names)
        if folds:
            files.write_json(temporary_directory / SPLITS_FILE, marks.add_marked_cases(folds, new_names, patients))
    log_issues(warnings + teacher_warnings)
    return target


def _find_labeled_copies(case_index: CaseIndex, labeled_names: list[str], unlabeled_cases: list[Case]) -> list[str]:
    """Return the names of the unlabeled cases whose content hash is that of a labeled case."""
    hashes = case_index.content_hashes
    labeled_hashes = {hashes.get((IMAGES_TR, name)) for name in labeled_names} - {"", None}
    return [case.name for case in unlabeled_cases if hashes.get((IMAGES_UNLABELED, case.name)) in labeled_hashes]


def _select_teachers(
    model: Path, runs_by_model_fold: dict[str, list[TrainingProvenance]], folds: list[Fold], case_index: CaseIndex
) -> tuple[list[list[str]], list[ValidationIssue]]:
    """Return the distinct ensembles of model folds that teach `folds`, and warnings.

    If no fold has a teacher, the only ensemble is the whole model, for the fold "all".
    """
    teachers = []
    untaught_folds = []
    for index, fold in enumerate(folds):
        held_out_names = list_held_out_cases(fold)
        model_folds = [
            model_fold
            for model_fold, runs in runs_by_model_fold.items()
            if not find_leaked_cases(runs, held_out_names, case_index)
        ]
        if not model_folds:
            untaught_folds.append(str(index))
        elif model_folds not in teachers:
            teachers.append(model_folds)

    warnings = []
    if untaught_folds:
        problem = (
            f"has seen validation patients of fold(s) {', '.join(untaught_folds)}, "
            "which therefore train without its labels"
        )
        fix = "none needed for the fold `all`; to teach those folds, train the model on them too"
        warnings.append(ValidationIssue(model, problem, fix, fatal=False))
    if not all(runs_by_model_fold.values()):
        problem = "has no record of its training scans, and its dataset is not on this machine"
        fix = "none needed if it never saw these patients; otherwise export it again where its dataset is"
        warnings.append(ValidationIssue(model, problem, fix, fatal=False))
    return teachers or [list(runs_by_model_fold)], warnings


def _write_training_cases(cases: list[Case], dataset_json: DatasetJson, directory: Path) -> list[CaseInspection]:
    """Validate `cases` and write them to imagesTr and labelsTr under `directory`."""
    write_valid_case = partial(write_case, directory, dataset_json["file_ending"])
    inspections = map_scans(
        lambda case: inspect_case(IMAGES_TR, case, dataset_json, write_valid_case), cases, "Writing"
    )
    raise_if_fatal(issue for inspection in inspections for issue in inspection.issues)
    return inspections
