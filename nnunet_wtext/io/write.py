"""Write voxels with a scan's geometry, so that every reader aligns them with that scan."""

import hashlib
from pathlib import Path

import numpy as np

from nnunet_wtext.errors import DataError, ValidationIssue
from nnunet_wtext.io.formats import NIFTI_ENDINGS, PICTURE_ENDINGS, TIFF_ENDINGS, WRITABLE_ENDINGS, split_file_ending
from nnunet_wtext.io.itk import write_itk
from nnunet_wtext.io.nifti import write_nifti
from nnunet_wtext.io.pictures import write_picture
from nnunet_wtext.io.scan import Header
from nnunet_wtext.io.tiff import write_tiff
from nnunet_wtext.utils import files


def compute_mask_checksum(mask: np.ndarray) -> str:
    """Return the checksum that is stored in a predicted mask's header. It stops matching once the mask is edited."""
    return f"wtext {hashlib.sha256(np.ascontiguousarray(mask).data).hexdigest()[:24]}"


def write_scan(
    path: Path,
    voxels: np.ndarray,
    affine: np.ndarray,
    header: Header | None = None,
    *,
    checksum: str = "",
    source_id: str = "",
    for_itk: bool = False,
) -> None:
    """Write one channel, or RGB, to a file. Raises `WriteError` unless the file is complete.

    Args:
        path: Its file ending selects the writer.
        voxels: (z, y, x), or RGB as (3, z, y, x) uint8 for a picture or a TIFF file.
        affine: As `Scan.affine`.
        header: The header of the scan that `affine` belongs to.
        checksum: Stored in the file's header, and read back as `Scan.metadata[CHECKSUM_KEY]`.
        source_id: Stored after `checksum`, and read back as `Scan.metadata[SOURCE_KEY]`.
        for_itk: Avoid what ITK cannot read, even if `header` has it: NIfTI-2, and a sheared sform without a qform.
    """
    file_ending = split_file_ending(path)[1]
    if file_ending not in WRITABLE_ENDINGS:
        problem = f"has the file ending '{file_ending}', which cannot be written"
        raise DataError(ValidationIssue(path, problem, f"use one of {', '.join(WRITABLE_ENDINGS)}"))
    header = header or Header()
    if checksum and source_id:
        checksum = f"{checksum} {source_id}"
    dtype = np.float32 if voxels.dtype == np.float16 else voxels.dtype.newbyteorder("=")
    voxels = voxels.astype(dtype, copy=False)
    is_rgb = voxels.ndim == 4
    if is_rgb:
        if file_ending not in (*TIFF_ENDINGS, *PICTURE_ENDINGS):
            raise DataError(ValidationIssue(path, "cannot store RGB voxels", "use .png, .bmp or .tif"))
        voxels = np.moveaxis(voxels, 0, -1)
    if header.dimensions == 2:
        voxels = voxels[0]
    with files.report_write_errors(path):
        if file_ending in NIFTI_ENDINGS:
            write_nifti(path, voxels, affine, header, checksum, for_itk=for_itk)
        elif file_ending in TIFF_ENDINGS:
            write_tiff(path, voxels, affine, header, checksum, is_rgb=is_rgb)
        elif file_ending in PICTURE_ENDINGS:
            write_picture(path, voxels, checksum, is_rgb=is_rgb)
        else:
            write_itk(path, voxels, affine, header, checksum)
