"""Find and read DICOM series. No patient name from a header appears in a path or message that this module returns."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from nnunet_wtext.errors import DataError, ValidationIssue, format_name_list
from nnunet_wtext.io.dicom_frames import DamagedFileError, Frame, Instance, read_frames
from nnunet_wtext.io.dicom_grid import GridError, fit_slice_grid
from nnunet_wtext.io.dicom_patients import PathPseudonymizer, PatientEvidence, hash_to_digits
from nnunet_wtext.io.dicom_pixels import UndecodableFileError, read_voxels
from nnunet_wtext.io.dicom_stacks import SkippedFrames, assemble_stacks, get_secondary_reason
from nnunet_wtext.io.scan import Header, Scan, check_voxel_count
from nnunet_wtext.utils.runtime import track_progress

DICOM_ENDINGS = (".dcm", ".ima", ".dicom")
_DAMAGED_FIX = "copy or export it again; if the file is not one of its slices, delete it"


class DicomSeries(Path):
    """The virtual path of a series as one .dcm file, with any patient name in it pseudonymized."""

    frames: Sequence[Frame]
    """In no particular order: `fit_slice_grid` sorts them."""
    original_parts: tuple[str, ...]
    """The path components before pseudonymization, for matching the series with a mask."""
    alternative_parts: Sequence[tuple[str, ...]]
    """Like `original_parts`, for the other names that its mask may have: by series number, or by file."""
    damaged_files: Sequence[Path]
    """The unreadable files that may be slices of the series."""
    pseudonymize: PathPseudonymizer

    def with_segments(self, *segments: Any) -> Any:
        """Make derived paths, such as `parent`, plain `Path` objects."""
        return Path(*segments)

    @property
    def files(self) -> list[Path]:
        """The files that hold `frames`."""
        return _list_files(self.frames)

    @property
    def is_renamed(self) -> bool:
        """Whether `original_parts` or `alternative_parts` contain a patient's name."""
        return any(self.pseudonymize(parts) != list(parts) for parts in (self.original_parts, *self.alternative_parts))

    @property
    def modality(self) -> str:
        """The Modality tag, such as "CT"."""
        return self.frames[0].instance.modality

    @property
    def uid(self) -> str:
        """The SeriesInstanceUID tag. It may be empty, or shared with other stacks."""
        return self.frames[0].instance.patient.series_uid

    @property
    def patient_id(self) -> str:
        """A pseudonym that all series with the same PatientID share."""
        return self.frames[0].instance.patient.pseudonym

    @property
    def patient_evidence(self) -> PatientEvidence:
        """Codes of the tags that identify the patient."""
        return self.frames[0].instance.patient.evidence


def is_dicom(path: Path) -> bool:
    """Return whether `path` is a readable file with a DICOM file ending or magic number."""
    try:
        with path.open("rb") as stream:
            return path.suffix.lower() in DICOM_ENDINGS or stream.read(132)[128:] == b"DICM"
    except OSError:
        return False


def find_series(
    directory: Path, paths: Sequence[Path], *, selected: Path | None = None
) -> tuple[list[DicomSeries], list[Path]]:
    """Group `paths` under `directory` into series. Also returns the skipped files and series, pseudonymized.

    The series of the file `selected` is kept even if it has few slices and there are volumes beside it.
    """
    frames, unreadable_paths = _read_headers(paths)
    stacks, skipped_frames = assemble_stacks(frames)
    path_by_patient = {frame.instance.patient: frame.instance.path for frame in frames}
    pseudonymize = PathPseudonymizer((path, patient) for patient, path in path_by_patient.items())

    reasons = [get_secondary_reason(stack) for stack in stacks]
    has_volumes = not all(reasons)
    kept_stacks = []
    for stack, reason in zip(stacks, reasons, strict=True):
        if reason and has_volumes and selected not in _list_files(stack):
            skipped_frames.append(SkippedFrames(stack, reason, is_whole_series=True))
        else:
            kept_stacks.append(stack)

    damaged_paths = {path for stack in kept_stacks for path in _find_damaged_slices(stack, unreadable_paths)}
    for path in unreadable_paths:
        if path.suffix.lower() in DICOM_ENDINGS and path not in damaged_paths:  # a scan in one file
            kept_stacks.append([Frame(Instance(path))])
            damaged_paths.add(path)

    all_series = _name_series(directory, kept_stacks, pseudonymize)
    for series in all_series:
        series.damaged_files = _find_damaged_slices(series.frames, unreadable_paths)
    other_paths = sorted(set(paths) - set(_list_files(frames)) - damaged_paths)
    skipped = [directory.joinpath(*pseudonymize(path.relative_to(directory).parts)) for path in other_paths]
    skipped += [_name_skipped_frames(directory, entry, pseudonymize) for entry in skipped_frames]
    return sorted(all_series), skipped


def find_series_of_file(path: Path, siblings: Sequence[Path]) -> DicomSeries:
    """Return the series among `siblings`, which include `path`, that has a frame of `path` or its exact copy."""
    ordered_paths = sorted(siblings, key=lambda sibling: sibling != path)  # of two copies, the first is kept
    all_series, _ = find_series(path.parent, ordered_paths, selected=path)
    for series in all_series:
        if path in series.files or path in series.damaged_files:
            return series
    problem = "is not a slice of a scan: it is a scout, a screen capture, a report or a segmentation, or is damaged"
    raise DataError(ValidationIssue(path, problem, "name a file of the scan's series"))


def read_dicom(path: Path) -> Scan:
    """Read a `DicomSeries`, or the frames of one file. Raises `DataError` unless they are one evenly spaced stack."""
    series = path if isinstance(path, DicomSeries) else find_series_of_file(path, [path])

    def make_error(problem: str, fix: str) -> DataError:
        subject = f"the DICOM series {series.uid}".rstrip()
        return DataError(ValidationIssue(path, f"{subject} {problem}", fix))

    if series.damaged_files:
        names = series.pseudonymize(damaged.name for damaged in series.damaged_files)
        raise make_error(f"has an empty or damaged file: {format_name_list(names, 5)}", _DAMAGED_FIX)
    try:
        grid = fit_slice_grid(series.frames)
        check_voxel_count(path, (len(grid.frames), *grid.frames[0].instance.shape))
        voxels = read_voxels(grid.frames)
    except GridError as error:
        raise make_error(error.problem, error.fix) from None
    except UndecodableFileError as error:
        (name,) = series.pseudonymize([error.instance.path.name])
        raise make_error(f"has a file, {name}, that {error}", "export it again, uncompressed") from None
    unit = 1.0 if grid.frames[0].pixel_spacing else None
    header = Header(ending=".dcm", unit=unit, second_affine=grid.sheared_affine)
    return Scan(path=path, voxels=voxels, affine=grid.affine, header=header)


def _read_headers(paths: Sequence[Path]) -> tuple[list[Frame], list[Path]]:
    """Return the frames in `paths`, and the files that may be damaged DICOM files."""
    frames = []
    candidates = [path for path in paths if is_dicom(path)]
    unreadable_paths = [path for path in set(paths) - set(candidates) if _is_blank(path)]
    for path in track_progress(candidates, "Reading DICOM headers", len(candidates)):
        try:
            frames += read_frames(path)
        except DamagedFileError:
            unreadable_paths.append(path)
    return frames, sorted(unreadable_paths)


def _is_blank(path: Path) -> bool:
    """Return whether `path` cannot be opened, or is empty or starts with zeros, as an interrupted copy leaves it."""
    try:
        with path.open("rb") as stream:
            return not any(stream.read(132))
    except OSError:
        return True


def _list_files(frames: Iterable[Frame]) -> list[Path]:
    return list(dict.fromkeys(frame.instance.path for frame in frames))


def _get_name_pattern(path: Path) -> tuple[Path, str]:
    """Return the directory, and the name with a wildcard for each word that has a digit."""
    return path.parent, re.sub(r"[^\W_]*\d[^\W_]*", "*", path.name)


def _find_damaged_slices(stack: Sequence[Frame], unreadable_paths: Sequence[Path]) -> list[Path]:
    """Return the `unreadable_paths` that lie among the slice files of `stack` and are named like them."""
    files = _list_files(stack)
    if not unreadable_paths or len(files) == 1:
        return [path for path in files if path in unreadable_paths]
    patterns = set(map(_get_name_pattern, files))
    directories = {path.parent for path in files}
    return [
        path
        for path in unreadable_paths
        if _get_name_pattern(path) in patterns or (path.parent in directories and path.suffix.lower() in DICOM_ENDINGS)
    ]


def _name_skipped_frames(directory: Path, skipped: SkippedFrames, pseudonymize: PathPseudonymizer) -> Path:
    """Return a virtual path that names the series or the files of `skipped`, and gives the reason."""
    instance = skipped.frames[0].instance
    if skipped.is_whole_series:
        name = f"series {instance.series_number}"
    elif instance.frame_count > len(skipped.frames):
        name = f"{len(skipped.frames)} frame(s) of {pseudonymize([instance.path.name])[0]}"
    else:
        name = format_name_list(pseudonymize(path.name for path in _list_files(skipped.frames)), 3)
    parts = pseudonymize(instance.path.parent.relative_to(directory).parts)
    return directory.joinpath(*parts, f"{name} ({skipped.reason})")


def _name_series(directory: Path, stacks: Sequence[list[Frame]], pseudonymize: PathPseudonymizer) -> list[DicomSeries]:
    """Return a series with a unique path for each of `stacks`."""
    first_instances = [min((frame.instance for frame in stack), key=_get_walk_order) for stack in stacks]
    instances_by_directory = defaultdict(list)
    for instance in first_instances:
        instances_by_directory[instance.path.parent].append(instance)
    study_directories = {path for path, instances in instances_by_directory.items() if _are_one_study(instances)}

    series_by_path: dict[Path, DicomSeries] = {}
    for stack, instance in sorted(zip(stacks, first_instances, strict=True), key=lambda pair: _get_walk_order(pair[1])):
        relative_parts = instance.path.parent.relative_to(directory).parts
        directory_parts = relative_parts or (directory.resolve().name,)
        candidates = [(*directory_parts[:-1], f"{directory_parts[-1]}_series{instance.series_number}")]
        if len(instances_by_directory[instance.path.parent]) == 1:
            candidates = [directory_parts]
        if len(_list_files(stack)) == 1:
            stem = instance.path.stem if instance.path.suffix.lower() in DICOM_ENDINGS else instance.path.name
            rank = 1 if instance.path.parent in study_directories else 0
            candidates.insert(rank, (*relative_parts, stem))

        *parents, name = pseudonymize(candidates[0])
        unique_name = name
        attempt = 0
        while directory.joinpath(*parents, f"{unique_name}.dcm") in series_by_path:
            unique_name = f"{name}_{hash_to_digits(instance.patient.series_uid + '.' * attempt)}"
            attempt += 1
        series = DicomSeries(directory, *parents, f"{unique_name}.dcm")
        series.frames = stack
        series.original_parts = candidates[0]
        series.alternative_parts = candidates[1:]
        series.pseudonymize = pseudonymize
        series_by_path[Path(series)] = series
    return list(series_by_path.values())


def _get_walk_order(instance: Instance) -> tuple[tuple[str, ...], str]:
    """Return a sort key that puts the files of a directory before those of its subdirectories."""
    return instance.path.parent.parts, instance.path.name


def _are_one_study(instances: Sequence[Instance]) -> bool:
    """Return whether the series of `instances` belong to one study, and each has a series number of its own."""
    studies = {(instance.patient.patient_id, instance.patient.study_uid) for instance in instances}
    return len(studies) == 1 and len({instance.series_number for instance in instances}) == len(instances)
