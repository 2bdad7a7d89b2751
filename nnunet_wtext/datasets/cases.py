"""Group the files of a directory into cases, and read and validate a single case."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnunet_wtext.datasets.dataset_json import DATASET_JSON
from nnunet_wtext.datasets.groups import GROUPS_FILE
from nnunet_wtext.errors import DataError, ValidationIssue, format_name_list, raise_if_fatal
from nnunet_wtext.io.dicom import DicomSeries, find_series, find_series_of_file, is_dicom
from nnunet_wtext.io.formats import (
    COMMON_FORMAT_NAMES,
    PICTURE_ENDINGS,
    READABLE_ENDINGS,
    SIDECAR_ENDINGS,
    split_file_ending,
)
from nnunet_wtext.io.grid_alignment import GridMismatchError, align_to_reference_grid
from nnunet_wtext.io.read import count_channels, exclude_predicted_masks, read_scan
from nnunet_wtext.io.scan import Scan

_CHANNEL_SUFFIX_PATTERN = re.compile(r"(.+)_(\d{4})")
_LUMINANCE_WEIGHTS = (2125, 7154, 721)
"""Of red, green and blue, as in ITK."""
_METADATA_FILES = (
    "summary.csv",
    "overlays.pdf",
    DATASET_JSON,
    "plans.json",
    "summary.json",
    "predict_from_raw_data_args.json",
    GROUPS_FILE,
)


@dataclass(frozen=True)
class Case:
    """The files of one scan, and its mask if it is labeled."""

    name: str
    images: tuple[Path, ...]
    """One file per channel, or one file with all channels."""
    mask: Path | None = None

    @property
    def files(self) -> list[Path]:
        """Every file on disk, with each slice of a DICOM series."""
        paths: list[Path] = []
        for image in self.images:
            if isinstance(image, DicomSeries):
                paths.extend(image.files)
            else:
                paths.append(image)
        if self.mask:
            paths.append(self.mask)
        return paths


class ScanListing(NamedTuple):
    """The result of `list_scans`."""

    scans: list[Path]
    skipped: list[Path]
    """All other visible entries, except sidecar and metadata files."""


class CaseSearchResult(NamedTuple):
    """The result of `find_cases`."""

    cases: list[Case]
    warnings: list[ValidationIssue]


def list_scans(
    directory: Path, file_ending: str = "", *, recursive: bool = False, exclude: Path | None = None
) -> ScanListing:
    """List the scans in `directory`. A picture beside volumes is taken for a screenshot, and skipped.

    Args:
        file_ending: That of the dataset or model. If it is a picture format, pictures are always scans.
        recursive: Search subdirectories too, and assemble DICOM series.
        exclude: A subdirectory to ignore.
    """
    paths = _list_visible_paths(directory, recursive=recursive, exclude=exclude)
    scan_endings = (*READABLE_ENDINGS, file_ending) if file_ending else READABLE_ENDINGS
    scans = [path for path in paths if split_file_ending(path)[1] in scan_endings and not path.is_dir()]
    skipped = sorted(set(paths) - set(scans))
    series: list[DicomSeries] = []
    if recursive:
        series, skipped = find_series(directory, skipped)

    pictures = [path for path in scans if split_file_ending(path)[1] in PICTURE_ENDINGS]
    has_volumes = bool(series) or len(pictures) < len(scans)
    if has_volumes and file_ending not in PICTURE_ENDINGS:
        scans = [path for path in scans if split_file_ending(path)[1] not in PICTURE_ENDINGS]
        if series and pictures:
            skipped.append(directory / f"{len(pictures)} picture(s)")
        else:
            skipped.extend(pictures)
    scans.extend(series)

    scan_stems = {path.with_name(stem) for path in scans for stem in (split_file_ending(path)[0], _get_case_name(path))}
    return ScanListing(scans, [path for path in sorted(skipped) if not _is_metadata(path, scan_stems)])


def _list_visible_paths(directory: Path, *, recursive: bool, exclude: Path | None) -> list[Path]:
    """List the files at any depth if `recursive`, and otherwise the files and directories of the top level."""
    paths: list[Path] = []
    visited = {directory.resolve()}  # symbolic links may form a cycle
    if exclude:
        visited.add(exclude.resolve())
    for parent, directory_names, file_names in os.walk(directory, followlinks=True):
        subdirectories = [Path(parent, name) for name in sorted(directory_names) if _is_visible(name)]
        subdirectories = [path for path in subdirectories if path.resolve() not in visited]
        visited.update(path.resolve() for path in subdirectories)
        paths.extend(Path(parent, name) for name in sorted(file_names) if _is_visible(name))
        if not recursive:
            return paths + subdirectories
        directory_names[:] = [path.name for path in subdirectories]
    return paths


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "Thumbs.db", "desktop.ini")


def _is_metadata(path: Path, scan_stems: set[Path]) -> bool:
    stem, file_ending = split_file_ending(path)
    return path.name in _METADATA_FILES or (file_ending in SIDECAR_ENDINGS and path.with_name(stem) in scan_stems)


def report_skipped_files(directory: Path, paths: Sequence[Path], fix: str = "") -> list[ValidationIssue]:
    """Return one warning that names all `paths` relative to `directory`, or no warning if there are none."""
    if not paths:
        return []
    names = []
    for path in paths:
        name = path.relative_to(directory).as_posix()
        names.append(f"{name}/" if path.is_dir() else name)
    fix = fix or f"if any is a scan, save it as {COMMON_FORMAT_NAMES}"
    return [ValidationIssue(directory, f"skipped {format_name_list(names)}", fix, fatal=False)]


def find_cases(
    directory: Path, num_channels: int, file_ending: str = "", *, user_layout: bool = False, exclude: Path | None = None
) -> CaseSearchResult:
    """Find the cases in a directory of NAME_0000, NAME_0001, ... files, or of one file per case.

    With `user_layout`, the directory need not follow nnU-Net's conventions. Its subdirectories are searched, and
    prefix the names of their cases. Numbered files are then separate cases if each has all `num_channels`
    channels, or if there is no NAME_0000. `file_ending` and `exclude` are as in `list_scans`.
    """
    scans, skipped = list_scans(directory, file_ending, recursive=user_layout, exclude=exclude)
    scans, mask_warnings = _exclude_predictions(scans, directory, num_channels)
    cases = group_files_by_case(scans, directory, num_channels, user_layout=user_layout)
    fix = "" if user_layout else f"if any is a scan, save it as {COMMON_FORMAT_NAMES} directly in this directory"
    return CaseSearchResult(cases, report_skipped_files(directory, skipped, fix) + mask_warnings)


def _exclude_predictions(
    paths: Sequence[Path], directory: Path, num_channels: int
) -> tuple[list[Path], list[ValidationIssue]]:
    """Drop the masks that wtext predicted, but for those that serve as a further input channel, such as NAME_0001."""
    scans, warnings = exclude_predicted_masks(paths, directory)
    if not warnings or num_channels == 1:
        return scans, warnings
    case_paths = {path.with_name(_get_case_name(path)) for path in scans if _is_first_channel(path)}
    channels = {
        path
        for path in paths
        if _get_channel_index(split_file_ending(path)[0]) and path.with_name(_get_case_name(path)) in case_paths
    }
    scans, warnings = exclude_predicted_masks([path for path in paths if path not in channels], directory)
    kept = channels.union(scans)
    return [path for path in paths if path in kept], warnings


def find_case(path: Path, num_channels: int) -> Case:
    """Return the case of one file, with its other channels from the same directory. A DICOM file selects its series."""
    directory = path.parent
    siblings = sorted(directory.iterdir())
    if is_dicom(path):
        series = find_series_of_file(path, [sibling for sibling in siblings if sibling.is_file()])
        return group_files_by_case([series], directory, num_channels, user_layout=True)[0]
    name = _get_case_name(path)
    file_ending = split_file_ending(path)[1]
    candidates = [
        sibling
        for sibling in siblings
        if _get_case_name(sibling) == name and split_file_ending(sibling)[1] == file_ending
    ]
    candidates, _ = _exclude_predictions(candidates, directory, num_channels)
    if path not in candidates:
        raise DataError(ValidationIssue(path, "is a mask that wtext predicted", "pass its scan"))
    cases = group_files_by_case(candidates, directory, num_channels, user_layout=True)
    return next(case for case in cases if path in case.images)


def group_files_by_case(scans: Sequence[Path], directory: Path, num_channels: int, user_layout: bool) -> list[Case]:
    """Group `scans` into cases, which are named by their path relative to `directory`. See `find_cases`."""
    groups: dict[Path, list[Path]] = defaultdict(list)
    for path in scans:
        groups[path.with_name(_get_case_name(path))].append(path)
    follows_nnunet_layout = not user_layout and any(
        len(paths) <= num_channels and _is_first_channel(paths[0]) for paths in groups.values()
    )
    images_by_name: dict[str, list[Path]] = defaultdict(list)
    for group_path, paths in groups.items():
        each_has_all_channels = len(paths) > 1 and (num_channels == 1 or count_channels(paths[0]) >= num_channels)
        are_separate_cases = not follows_nnunet_layout and (each_has_all_channels or not _is_first_channel(paths[0]))
        for path in paths:
            case_path = path.with_name(split_file_ending(path)[0]) if are_separate_cases else group_path
            images_by_name["_".join(case_path.relative_to(directory).parts)].append(path)
    return [Case(name, tuple(images)) for name, images in images_by_name.items()]


def _get_case_name(path: Path) -> str:
    stem = split_file_ending(path)[0]
    match = _CHANNEL_SUFFIX_PATTERN.fullmatch(stem)
    return match[1] if match else stem


def _get_channel_index(stem: str) -> int | None:
    match = _CHANNEL_SUFFIX_PATTERN.fullmatch(stem)
    return int(match[2]) if match else None


def _is_first_channel(path: Path) -> bool:
    return split_file_ending(path)[0].endswith("_0000")


def read_images(case: Case, num_channels: int | None) -> list[Scan]:
    """Read the images of `case`, and pass them through `validate_scans`."""
    return validate_scans(case, [read_scan(path) for path in case.images], num_channels)


def validate_scans(case: Case, scans: list[Scan], num_channels: int | None) -> list[Scan]:
    """Return the `scans` of `case` on the grid of the first, or raise a `DataError` with all their issues.

    Voxels must be real and finite. Unless `num_channels` is None, the scans must also have that many channels
    in total, and must not all be constant.
    """
    channels_per_file = 1 if num_channels and len(scans) != 1 else num_channels
    scans = [_drop_redundant_channels(scan, channels_per_file) for scan in scans]
    stems = [split_file_ending(path)[0] for path in case.images]
    issues = _check_channels(case, scans, stems, num_channels) if num_channels else []
    reference = scans[0]
    for index, scan in enumerate(scans):
        issues += _check_voxel_values(scan)
        try:
            if scan.voxels[0].size != reference.voxels[0].size:
                raise GridMismatchError(f"has {scan.shape[::-1]} voxels where {stems[0]} has {reference.shape[::-1]}")
            if index > 0:
                is_readable = scan.is_nnunet_readable and np.allclose(scan.affine, reference.affine)
                scans[index] = align_to_reference_grid(replace(scan, is_nnunet_readable=is_readable), reference)
        except GridMismatchError as error:
            issues.append(ValidationIssue(scan.path, str(error), "resample all channels onto one grid"))
    if num_channels and not issues and not any(scan.voxels.min() < scan.voxels.max() for scan in scans):
        issues.append(ValidationIssue(case.images[0], "has one value in every voxel", "export it again"))
    raise_if_fatal(issues)
    return scans


def _check_channels(case: Case, scans: list[Scan], stems: list[str], num_channels: int) -> list[ValidationIssue]:
    channel_indices = [_get_channel_index(stem) for stem in stems]
    is_whole_case = len(stems) == 1 and (channel_indices == [None] or case.name.endswith(stems[0]))
    is_in_order = is_whole_case or channel_indices == list(range(len(stems)))
    is_labeled_and_unnumbered = case.mask is not None and not any(channel_indices)
    actual_channels = sum(len(scan.voxels) for scan in scans)
    if actual_channels == num_channels and (is_in_order or is_labeled_and_unnumbered):
        return []
    expected_names = ", ".join(f"{case.name}_{index:04d}" for index in range(num_channels))
    actual_names = ", ".join(stems if len(set(stems)) == len(stems) else [path.name for path in case.images])
    problem = f"case '{case.name}' has {actual_channels} channel(s) in {actual_names}; {num_channels} expected"
    fix = f"give it exactly the files {expected_names}, or one with all channels"
    return [ValidationIssue(case.images[0], problem, fix)]


def _check_voxel_values(scan: Scan) -> list[ValidationIssue]:
    if scan.voxels.dtype.kind not in "iuf":
        return [ValidationIssue(scan.path, "has colour or complex voxels", "save it as real numbers")]
    if scan.voxels.dtype.kind == "f":
        num_non_finite = np.count_nonzero(~np.isfinite(scan.voxels))
        if num_non_finite:
            problem = f"has {num_non_finite} NaN or infinite voxels"
            return [ValidationIssue(scan.path, problem, "set them to the background")]
    return []


def _drop_redundant_channels(scan: Scan, expected_channels: int | None) -> Scan:
    """Drop a picture's alpha channel, and reduce equal RGB channels to gray, if that gives `expected_channels`.

    A color DICOM image is reduced to its luminance, since scanners store gray images with colored annotations so.
    """
    voxels = scan.voxels
    if isinstance(scan.path, DicomSeries) and (len(voxels), expected_channels) == (3, 1):
        luminance = np.tensordot(_LUMINANCE_WEIGHTS, voxels, axes=1) / sum(_LUMINANCE_WEIGHTS)
        return replace(scan, voxels=luminance[None].astype(np.float32))
    if scan.header.placed or len(voxels) == expected_channels or expected_channels not in (1, 3):
        return scan
    if len(voxels) == 4 or (len(voxels) == 2 and scan.header.ending in PICTURE_ENDINGS):
        voxels = voxels[:-1]
    if expected_channels == 1 and (voxels == voxels[:1]).all():
        voxels = voxels[:1]
    if len(voxels) != expected_channels:
        return scan
    return replace(scan, voxels=voxels, is_nnunet_readable=False)
