"""Read the data of the field's papers as it is downloaded: HDF5 files with their lists, and ACDC."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nnunet_wtext.datasets.cases import Case, report_skipped_files
from nnunet_wtext.datasets.dataset_json import DatasetJson, is_ct
from nnunet_wtext.datasets.decathlon import Task, get_task_name
from nnunet_wtext.datasets.split_file import PAPER_SPLITS, find_list_files, get_case_names
from nnunet_wtext.errors import DataError, ValidationIssue, WtextError, find_duplicates, raise_if_fatal
from nnunet_wtext.io.formats import NIFTI_ENDINGS, split_file_ending
from nnunet_wtext.io.hdf5 import HDF5_ENDINGS, IMAGE_KEY, LABEL_KEY, Hdf5Array, has_image_array, list_hdf5_keys
from nnunet_wtext.preprocessing.label_inference import infer_labels
from nnunet_wtext.utils.files import read_json

_ACDC_FRAME_PATTERN = re.compile(r"patient\d{3}_frame\d{2}")
_ACDC_INFO_PATTERNS = ("patient*/Info.cfg", "*/patient*/Info.cfg", "database/*/patient*/Info.cfg")


def read_published_task(
    directory: Path,
    *,
    split: Path | None = None,
    spacing: Sequence[float] = (),
    modality: Sequence[str] = (),
    labels: Sequence[str] = (),
) -> Task | None:
    """Return the task in `directory` if it holds ACDC's download or HDF5 files with `image`, else None.

    Args:
        directory: Searched recursively.
        split: The split that will be applied. A paper's split supplies `spacing` and `labels` if they are empty.
        spacing: That of the HDF5 files, in mm, in the order of their arrays' axes.
        modality: The name of the channel.
        labels: The name of each class.
    """
    patient_directories = sorted(path.parent for pattern in _ACDC_INFO_PATTERNS for path in directory.glob(pattern))
    if patient_directories:
        check_spacing_is_unset(directory, spacing)
        return _read_acdc(patient_directories, has_split=split is not None, modality=modality, labels=labels)

    all_paths = _list_hdf5_files(directory)
    paths = list(filter(has_image_array, all_paths))
    if not paths:
        return None
    split_path = PAPER_SPLITS.get(str(split), split)
    paper = read_json(split_path) if split_path and split_path in PAPER_SPLITS.values() else {}
    spacing = spacing or paper.get("spacing", ())
    task = _read_hdf5_files(directory, paths, tuple(spacing), modality, labels or paper.get("classes", ()))
    skipped_paths = sorted(set(all_paths) - set(paths))
    return replace(task, warnings=report_skipped_files(directory, skipped_paths, "if any is a scan, name it `image`"))


def share_hdf5_spacing(cases: Sequence[Case]) -> list[Case]:
    """Give HDF5 files from another directory the spacing of the task's, among `cases`. Raise if there is none."""
    spacing = next((case.images[0].spacing for case in cases if isinstance(case.images[0], Hdf5Array)), ())
    updated_cases = []
    for case in cases:
        path = case.images[0]
        if isinstance(path, Hdf5Array) or not has_image_array(path):
            updated_cases.append(case)
        elif spacing:
            updated_cases.append(replace(case, images=(Hdf5Array.from_file(path, IMAGE_KEY, spacing),)))
        else:
            fix = "import it with the labelled HDF5 files: wtext import DIRECTORY --spacing MM [--unlabeled DIRECTORY]"
            raise DataError(ValidationIssue(path, "is an HDF5 file, which stores no spacing", fix))
    return updated_cases


def check_spacing_is_unset(directory: Path, spacing: Sequence[float]) -> None:
    """Raise if `spacing` is given for the scans in `directory`, which are not HDF5 files."""
    if spacing:
        raise WtextError(f"--spacing is only for HDF5 files with `image` and `label`. {directory} has none: omit it.")


def _read_acdc(
    patient_directories: Sequence[Path], *, has_split: bool, modality: Sequence[str], labels: Sequence[str]
) -> Task:
    """Read the end-diastolic and end-systolic frames. Without a split, the directory `testing` is the test set."""
    cases = [case for directory in patient_directories for case in _list_acdc_frames(directory)]
    labeled = [case for case in cases if case.mask]
    test = [case for case in cases if case.images[0].parents[1].name == "testing"]
    if has_split or set(test) >= set(labeled):
        test = []
    training = [case for case in labeled if case not in test]
    class_names = labels or read_json(PAPER_SPLITS["acdc-paper"])["classes"]
    return Task(
        name="ACDC",
        dataset_json=_build_dataset_json(patient_directories[0].parent, training, modality or ["MRI"], class_names),
        training=training,
        test=test,
        unlabeled=[case for case in cases if not case.mask and case not in test],
        inferred_notes=[f"ACDC: {len(cases)} frames of {len(patient_directories)} patients, without the 4D files."],
    )


def _list_acdc_frames(directory: Path) -> list[Case]:
    """Return the frames of one patient. A decompressed copy beside its .nii.gz file is ignored."""
    paths_by_stem = {}
    for path in sorted(directory.iterdir()):
        stem, file_ending = split_file_ending(path)
        if file_ending in NIFTI_ENDINGS:
            paths_by_stem[stem] = path
    return [
        Case(stem, (path,), paths_by_stem.get(f"{stem}_gt"))
        for stem, path in paths_by_stem.items()
        if _ACDC_FRAME_PATTERN.fullmatch(stem)
    ]


def _list_hdf5_files(directory: Path) -> list[Path]:
    """Return the visible HDF5 files, without a subdirectory `slices`, in which SSL4MIS repeats its volumes."""
    paths = []
    visited = set()  # symbolic links may form a cycle
    for parent, directory_names, file_names in directory.walk(follow_symlinks=True):
        if parent.resolve() in visited:
            directory_names.clear()
            continue
        visited.add(parent.resolve())
        volumes = [parent / name for name in file_names if name.lower().endswith(HDF5_ENDINGS) and name[0] != "."]
        directory_names[:] = [name for name in directory_names if name[0] != "." and not (volumes and name == "slices")]
        paths += volumes
    return sorted(paths)


def _read_hdf5_files(
    directory: Path, paths: Sequence[Path], spacing: tuple[float, ...], modality: Sequence[str], labels: Sequence[str]
) -> Task:
    """Read one case per file. A file without `label` is an unlabeled case."""
    if not spacing:
        fix = "pass it in mm, in the order of the arrays' axes, such as --spacing 0.625 or --spacing 10,1.5,1.5"
        raise DataError(ValidationIssue(directory, "holds HDF5 files, which store no spacing", fix))
    if not all(0 < length < math.inf for length in spacing):
        raise WtextError(f"--spacing must be positive and finite, got {list(spacing)}.")
    names = get_case_names(paths)
    raise_if_fatal(
        ValidationIssue(directory, f"holds two HDF5 files for the case '{name}'", "pass the directory of one set")
        for name in find_duplicates(names)
    )
    cases = []
    for name, path in zip(names, paths, strict=True):
        mask = Hdf5Array.from_file(path, LABEL_KEY, spacing) if LABEL_KEY in list_hdf5_keys(path) else None
        cases.append(Case(name, (Hdf5Array.from_file(path, IMAGE_KEY, spacing),), mask))
    training = [case for case in cases if case.mask]
    # The lists lie in a directory above the files, which may be the parent of `directory`.
    parents = [parent for parent in paths[0].absolute().parents if parent.is_relative_to(directory.absolute().parent)]
    return Task(
        name=get_task_name(directory),
        dataset_json=_build_dataset_json(directory, training, modality or ["image"], labels),
        training=training,
        test=[],
        unlabeled=[case for case in cases if not case.mask],
        inferred_notes=[f"{len(cases)} HDF5 files, at a spacing of {' x '.join(f'{mm:g}' for mm in spacing)} mm."],
        split=next(filter(find_list_files, parents), None),
    )


def _build_dataset_json(
    directory: Path, labeled_cases: Sequence[Case], modality: Sequence[str], labels: Sequence[str]
) -> DatasetJson:
    if not labeled_cases:
        raise DataError(ValidationIssue(directory, "holds no masks", "pass the directory of the training set"))
    return {
        "channel_names": {str(index): "CT" if is_ct(name) else name for index, name in enumerate(modality)},
        **infer_labels([case.mask for case in labeled_cases if case.mask], labels),
        "file_ending": ".nii.gz",
    }
