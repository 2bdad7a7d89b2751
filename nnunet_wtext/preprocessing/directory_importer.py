"""Read directories of scans and masks as a task, inferring its channels and classes from the files."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nnunet_wtext.datasets.cases import Case, group_files_by_case, list_scans, report_skipped_files
from nnunet_wtext.datasets.dataset_json import DatasetJson, is_ct
from nnunet_wtext.datasets.decathlon import Task, get_task_name, is_color_image
from nnunet_wtext.datasets.label_table import get_user_labels
from nnunet_wtext.datasets.pairing import is_named_as_mask, match_masks_to_cases
from nnunet_wtext.errors import (
    DataError,
    ValidationIssue,
    format_name_list,
)
from nnunet_wtext.io.dicom import DicomSeries
from nnunet_wtext.io.formats import COMMON_FORMAT_NAMES, PICTURE_ENDINGS, split_file_ending
from nnunet_wtext.io.label_table import INTERPOLATED_KEY
from nnunet_wtext.io.read import exclude_predicted_masks, read_scan
from nnunet_wtext.preprocessing.inspection import AIR_THRESHOLD_HU, FAT_THRESHOLD_HU, compute_low_intensity
from nnunet_wtext.preprocessing.label_inference import infer_labels
from nnunet_wtext.utils.runtime import map_scans

MAX_NUMBERED_CHANNELS = 8


def read_task_from_directories(
    image_directory: Path,
    mask_directory: Path,
    *,
    modality: Sequence[str] = (),
    labels: Sequence[str] = (),
    ignore_value: int | str | None = None,
) -> Task:
    """Match scans to masks and infer their dataset.json. Scans without a mask become unlabeled cases.

    Args:
        image_directory: Searched recursively for scans.
        mask_directory: Searched recursively for masks. It may be `image_directory`.
        modality: The name of each channel. Inferred if empty.
        labels: The name of each class. Inferred if empty.
        ignore_value: The value or the colour of the voxels that are not annotated.
    """
    scan_paths, mask_paths, warnings = _list_scans_and_masks(image_directory, mask_directory)
    num_channels = len(modality) or _count_numbered_channels(scan_paths)
    cases = group_files_by_case(scan_paths, image_directory, num_channels, user_layout=True)
    cases = match_masks_to_cases(cases, mask_paths, mask_directory)
    labeled_cases = [case for case in cases if case.mask]
    unlabeled_cases = [case for case in cases if not case.mask]

    channel_names, channel_reason = _infer_channel_names(labeled_cases, modality)
    are_pictures = all(split_file_ending(case.images[0])[1] in PICTURE_ENDINGS for case in labeled_cases)
    dataset_json: DatasetJson = {
        "channel_names": {str(index): name for index, name in enumerate(channel_names)},
        **infer_labels(mask_paths, labels, ignore_value),
        "file_ending": ".png" if are_pictures else ".nii.gz",
    }

    pairs = [f"{case.name} with {_get_mask_display_name(case.images[0], case.mask)}" for case in cases if case.mask]
    notes = [
        f"Paired {format_name_list(pairs, 10)}.",
        f"Channels: {', '.join(channel_names)} ({channel_reason}).",
        _format_classes(dataset_json),
    ]
    if unlabeled_cases:
        unlabeled_names = [case.name for case in unlabeled_cases]
        notes.append(f"No mask, so unlabeled: {format_name_list(unlabeled_names, 5)}.")
    return Task(
        name=get_task_name(image_directory.resolve().parent),
        dataset_json=dataset_json,
        training=labeled_cases,
        test=[],
        unlabeled=unlabeled_cases,
        warnings=warnings,
        inferred_notes=notes,
    )


def _list_scans_and_masks(
    image_directory: Path, mask_directory: Path
) -> tuple[list[Path], list[Path], list[ValidationIssue]]:
    """Return the scan paths, the mask paths, and warnings about skipped files."""
    is_same_directory = image_directory.resolve() == mask_directory.resolve()
    mask_listing = list_scans(mask_directory, recursive=True, exclude=image_directory)
    mask_paths = [path for path in mask_listing.scans if not isinstance(path, DicomSeries)]
    if is_same_directory:
        mask_paths = [path for path in mask_paths if is_named_as_mask(path, mask_directory)]
    if not mask_paths:
        fix = f"pass a directory of {COMMON_FORMAT_NAMES} label maps, such as a_seg.nii.gz"
        raise DataError(ValidationIssue(mask_directory, "holds no masks", fix))

    if is_same_directory:
        image_listing = mask_listing
    else:
        _, mask_file_ending = split_file_ending(mask_paths[0])
        image_listing = list_scans(image_directory, mask_file_ending, recursive=True, exclude=mask_directory)
    scan_paths, warnings = exclude_predicted_masks(sorted(set(image_listing.scans) - set(mask_paths)), image_directory)
    if not scan_paths:
        raise DataError(make_no_scans_issue(image_directory))

    warnings += report_skipped_files(image_directory, image_listing.skipped)
    if not is_same_directory:
        skipped_paths = sorted({*mask_listing.skipped, *mask_listing.scans} - set(mask_paths))
        warnings += report_skipped_files(mask_directory, skipped_paths, f"masks must be {COMMON_FORMAT_NAMES} files")
    return scan_paths, mask_paths, warnings


def make_no_scans_issue(directory: Path) -> ValidationIssue:
    """Return the issue for a `directory` in which no scan was found."""
    fix = f"pass a directory of DICOM series or of {COMMON_FORMAT_NAMES} files"
    return ValidationIssue(directory, "holds no scans", fix)


def _get_mask_display_name(image_path: Path, mask_path: Path) -> str:
    if isinstance(image_path, DicomSeries) and image_path.is_renamed:
        return "its mask"
    return mask_path.name


def _count_numbered_channels(scan_paths: Sequence[Path]) -> int:
    """Return N if every case has the N files NAME_0000, NAME_0001, ..., for a small N.

    Otherwise return 1: the suffixes, if there are any, number the cases.
    """
    file_counts: Counter[int] = Counter()
    for path in scan_paths:
        match = re.search(r"_(\d{4})$", split_file_ending(path)[0])
        if not match:
            return 1
        file_counts[int(match[1])] += 1
    num_channels = max(file_counts) + 1
    num_cases = file_counts[0]
    if num_channels > MAX_NUMBERED_CHANNELS or num_cases < 2:
        return 1
    if any(file_counts[index] != num_cases for index in range(num_channels)):
        return 1
    return num_channels


def _infer_channel_names(labeled_cases: Sequence[Case], modality: Sequence[str]) -> tuple[list[str], str]:
    """Return the channel names and their source. CT is never assumed, since nnU-Net normalizes it differently."""
    first_image = labeled_cases[0].images[0]
    if is_color_image(first_image) and len(modality) < 2:
        return ["red", "green", "blue"], "color images"
    if modality:
        return ["CT" if is_ct(name) else name.strip() for name in modality], "as given"

    images = [case.images[0] for case in labeled_cases]
    dicom_modalities = sorted({image.modality for image in images if isinstance(image, DicomSeries)} - {""})
    if len(dicom_modalities) > 1:
        message = f"mixes {' and '.join(dicom_modalities)}"
        raise DataError(ValidationIssue(first_image.parent, message, "import each modality as a separate dataset"))

    file_cases = [case for case in labeled_cases if not (dicom_modalities and isinstance(case.images[0], DicomSeries))]
    lows_by_name = _compute_low_intensities(file_cases)
    num_channels = len(next(iter(lows_by_name.values()), [0]))
    lows = {name: min(values) for name, values in lows_by_name.items()}
    ct_names = [name for name, low in lows.items() if low < AIR_THRESHOLD_HU and num_channels == 1]
    other_names = [name for name, low in lows.items() if low >= FAT_THRESHOLD_HU]
    dicom_names = [case.name for case in labeled_cases if case not in file_cases]
    (ct_names if dicom_modalities == ["CT"] else other_names).extend(dicom_names)
    if ct_names and other_names:
        message = f"mixes CT ({format_name_list(ct_names)}) with scans that have no air or fat in Hounsfield units"
        message += f" ({format_name_list(other_names)})"
        fix = "import each modality as a separate dataset, or name the one they share with --modality CT or MRI"
        raise DataError(ValidationIssue(first_image.parent, message, fix))
    if dicom_modalities:
        return dicom_modalities, "from the DICOM headers"
    if ct_names and len(ct_names) == len(lows):
        return ["CT"], "air is near -1000; if they are not CT, import again with --modality"
    if len(other_names) < len(lows):
        message = "may or may not be CT, whose intensities nnU-Net normalizes differently"
        fix = "add --modality CT or --modality MRI, with one name per channel"
        raise DataError(ValidationIssue(first_image.parent, message, fix))
    names = ["image"] if num_channels == 1 else [f"image{index}" for index in range(num_channels)]
    return names, "not CT, since no intensity is as low as air or fat; if they are, import again with --modality CT"


def _compute_low_intensities(cases: Sequence[Case]) -> dict[str, list[float]]:
    """Return the 2nd intensity percentile of each channel, by case name. Unreadable cases are omitted."""

    def compute_percentiles(case: Case) -> list[float]:
        with suppress(DataError):  # the import reports unreadable scans later
            channels = (channel for path in case.images for channel in read_scan(path).voxels)
            return [compute_low_intensity(channel) for channel in channels]
        return []

    percentiles = map_scans(compute_percentiles, cases, "Reading scans")
    return {case.name: values for case, values in zip(cases, percentiles, strict=True) if values}


def _format_classes(dataset_json: DatasetJson) -> str:
    user_labels = get_user_labels(dataset_json)
    classes = [
        f"{label} {name}" + ("" if user_labels[name] == label else f" ({user_labels[name]} in your masks)")
        for name, label in dataset_json["labels"].items()
        if label or user_labels[name] not in (0, "#000000")
    ]
    note = " The masks have blended edges, whose voxels were assigned to the closest class."
    return f"Classes: {', '.join(classes)}.{note if INTERPOLATED_KEY in dataset_json else ''}"
