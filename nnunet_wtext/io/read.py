"""Read a scan from a file of any supported format, rejecting files that a library would silently misread."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunet_wtext.errors import DataError, ValidationIssue, format_name_list, get_error_reason
from nnunet_wtext.io.dicom import DicomSeries, is_dicom, read_dicom
from nnunet_wtext.io.formats import (
    ITK_IO_BY_ENDING,
    NIFTI_ENDINGS,
    PICTURE_ENDINGS,
    READABLE_ENDINGS,
    TIFF_ENDINGS,
    split_file_ending,
)
from nnunet_wtext.io.hdf5 import has_image_array, read_hdf5
from nnunet_wtext.io.itk import count_itk_channels, get_itk_metadata, read_itk, read_itk_header
from nnunet_wtext.io.mask_source import SOURCE_KEY
from nnunet_wtext.io.nifti import count_nifti_channels, read_nifti, read_nifti_description
from nnunet_wtext.io.pictures import read_picture, read_picture_checksum
from nnunet_wtext.io.scan import CHECKSUM_KEY, Scan
from nnunet_wtext.io.tiff import read_tiff, read_tiff_software

_PREDICTION_TAG_PATTERN = re.compile(r"(?P<checksum>wtext [0-9a-f]{24})(?: (?P<source>[0-9a-f-]+))?")
"""What `write_scan` stores in the header of a predicted mask. Releases up to 0.3 stored no source."""


def read_scan(path: Path, *, palette_indices: bool = False) -> Scan:
    """Read an image file or a `DicomSeries`. Raises `DataError` if it is missing or invalid.

    Args:
        path: Its file ending selects the reader.
        palette_indices: Read a paletted picture as its indices, as a mask needs, and not as RGB.
    """
    if not (isinstance(path, DicomSeries) or path.is_file()):
        raise DataError(ValidationIssue(path, "is missing", "restore the file, or remove its case from the dataset"))
    file_ending = split_file_ending(path)[1]
    try:
        scan = _read_by_format(path, file_ending, palette_indices)
        if not (np.isfinite(scan.affine).all() and scan.spacing.all()):
            raise ValueError("its header has a zero, NaN or infinite spacing or position")
    except DataError:
        raise
    except Exception as error:  # gzip, zlib, nibabel, ITK, Pillow and tifffile each raise their own types
        problem = f"cannot be read ({get_error_reason(error)})"
        raise DataError(ValidationIssue(path, problem, "copy or export it again")) from error
    voxels = scan.voxels.astype(np.uint8) if scan.voxels.dtype == bool else scan.voxels
    metadata = scan.metadata
    if tag := _PREDICTION_TAG_PATTERN.fullmatch(metadata.get(CHECKSUM_KEY, "")):
        metadata = metadata | {CHECKSUM_KEY: tag["checksum"], SOURCE_KEY: tag["source"] or ""}
    return replace(scan, voxels=voxels, header=replace(scan.header, ending=file_ending), metadata=metadata)


def read_mask_source(path: Path) -> str | None:
    """Return the source ID of a predicted mask, edited or not, from the header alone. It is "" if none is stored.

    Returns None for any other file, and for an unreadable one.
    """
    file_ending = split_file_ending(path)[1]
    try:
        if file_ending in NIFTI_ENDINGS:
            text = read_nifti_description(path)
        elif file_ending in PICTURE_ENDINGS:
            text = read_picture_checksum(path)
        elif file_ending in TIFF_ENDINGS:
            text = read_tiff_software(path)
        elif file_ending in (".nrrd", ".mha"):
            text = get_itk_metadata(read_itk_header(path)).get(CHECKSUM_KEY, "")
        else:
            return None
    except Exception:  # `read_scan` reports the cause
        return None
    tag = _PREDICTION_TAG_PATTERN.fullmatch(text)
    return (tag["source"] or "") if tag else None


def exclude_predicted_masks(paths: Iterable[Path], directory: Path) -> tuple[list[Path], list[ValidationIssue]]:
    """Return the `paths` under `directory` that are not masks from `wtext predict`, and a warning that names those."""
    scan_paths = []
    mask_names = []
    for path in paths:
        if read_mask_source(path) is None:
            scan_paths.append(path)
        else:
            mask_names.append(path.relative_to(directory).as_posix())
    if not mask_names:
        return scan_paths, []
    problem = f"skipped the masks that wtext predicted: {format_name_list(mask_names, 5)}"
    return scan_paths, [ValidationIssue(directory, problem, "none needed; they are not scans", fatal=False)]


def count_channels(path: Path) -> int:
    """Return the number of channels in a file, or 0 if it cannot be read."""
    file_ending = split_file_ending(path)[1]
    try:
        if file_ending in NIFTI_ENDINGS:
            return count_nifti_channels(path)
        if file_ending in ITK_IO_BY_ENDING and not has_image_array(path):
            return count_itk_channels(path)
        return len(read_scan(path).voxels)
    except Exception:
        return 0


def read_nrrd_metadata(path: Path) -> dict[str, str]:
    """Read the text fields of an NRRD header without the voxels. Returns {} for other or unreadable files."""
    if ITK_IO_BY_ENDING.get(split_file_ending(path)[1]) != "NrrdImageIO":
        return {}
    try:
        return get_itk_metadata(read_itk_header(path))
    except RuntimeError:
        return {}


def _read_by_format(path: Path, file_ending: str, palette_indices: bool) -> Scan:
    if isinstance(path, DicomSeries) or (file_ending not in READABLE_ENDINGS and is_dicom(path)):
        return read_dicom(path)
    if file_ending in PICTURE_ENDINGS:
        return read_picture(path, palette_indices=palette_indices)
    if file_ending in NIFTI_ENDINGS:
        return read_nifti(path)
    if file_ending in TIFF_ENDINGS:
        return read_tiff(path)
    if has_image_array(path):
        return read_hdf5(path, is_mask=palette_indices)
    return read_itk(path)
