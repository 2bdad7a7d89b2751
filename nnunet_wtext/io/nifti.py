"""Read and write NIfTI files with nibabel, with the geometry that ITK gives them."""

import gzip
import math
import tempfile
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from nnunet_wtext.errors import DataError, ValidationIssue
from nnunet_wtext.io.geometry import MAX_ROUNDING_SHEAR, SHEAR_FIX, compute_shear, orthonormalize
from nnunet_wtext.io.itk import read_itk_header
from nnunet_wtext.io.scan import CHECKSUM_KEY, LPS_TO_RAS, Header, Scan, check_voxel_count

MAX_ITK_SHEAR = 1e-4
"""ITK rejects an sform with a larger shear."""
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units"),
)
_MM_BY_UNIT_CODE = {1: 1e3, 3: 1e-3}
"""Meters and microns, by the low three bits of `xyzt_units`. Any other code counts as mm."""


def read_nifti(path: Path) -> Scan:
    """Read a NIfTI-1 or NIfTI-2 file. ITK is not used, since it replaces truncated data and NaN with zeros."""
    with _open_stream(path) as stream:
        image = _load_image(stream)
        check_voxel_count(path, image.shape)
        voxels = np.array(image.dataobj, copy=None, subok=False).T
        if not (voxels.flags.writeable and _is_compressed(path)):  # an uncompressed file may be memory-mapped
            voxels = voxels.copy()
    return convert_nifti_to_scan(path, image, voxels)


def count_nifti_channels(path: Path) -> int:
    """Return the number of channels, from the header alone."""
    with _open_stream(path) as stream:
        return math.prod(_load_image(stream).shape[3:])


def read_nifti_description(path: Path) -> str:
    """Return the header's description field, which stores the checksum of a predicted mask."""
    with _open_stream(path) as stream:
        return _get_description(_load_image(stream).header)


def convert_nifti_to_scan(path: Path, image: Any, voxels: np.ndarray) -> Scan:
    """Build a scan from a nibabel `image` and its `voxels` in reversed axis order, (..., z, y, x)."""
    nifti_header = image.header
    qform = nifti_header.get_qform(coded=True)[0]
    sform = nifti_header.get_sform(coded=True)[0]
    if sform is not None and not sform[:3, 2].any():  # some writers give a single slice zero thickness
        sform[:3, 2] = np.cross(sform[:3, 0], sform[:3, 1])
    shear = 0.0 if sform is None else compute_shear(sform[:3, :3])
    if qform is None and shear > MAX_ROUNDING_SHEAR:
        raise DataError(ValidationIssue(path, "has a sheared header, which ITK cannot read", SHEAR_FIX))

    affine = LPS_TO_RAS @ _select_itk_affine(nifti_header, sform, qform, shear)
    direction = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    if shear > MAX_ITK_SHEAR:
        direction = orthonormalize(direction)
    spacing = np.abs(nifti_header["pixdim"][1:4].astype(float))
    spacing = np.where(spacing > 0, spacing, 1)
    affine[:3, :3] = direction * spacing

    unit = _MM_BY_UNIT_CODE.get(nifti_header["xyzt_units"] & 7, 1.0)
    unit_to_mm = np.diag([unit, unit, unit, 1])
    header = Header(
        dimensions=min(image.ndim, 3),
        unit=unit,
        nifti=nifti_header.binaryblock,
        second_affine=unit_to_mm @ LPS_TO_RAS @ (image.affine if sform is None else sform),
        spacing=tuple((spacing * unit).tolist()),
    )
    size = (*image.shape, 1, 1)[:3]
    is_itk_readable = not isinstance(image, nibabel.Nifti2Image) and (qform is not None or shear <= MAX_ITK_SHEAR)
    return Scan(
        path=path,
        voxels=voxels.reshape(-1, *size[::-1]),
        affine=unit_to_mm @ affine,
        header=header,
        is_nnunet_readable=image.ndim <= 3 and is_itk_readable,
        is_sheared=shear > MAX_ROUNDING_SHEAR,
        metadata={CHECKSUM_KEY: _get_description(nifti_header)},
    )


def write_nifti(
    path: Path, voxels: np.ndarray, affine: np.ndarray, header: Header, checksum: str, *, for_itk: bool
) -> None:
    """Write (z, y, x) or (y, x) `voxels`. The arguments are those of `write_scan`."""
    content = _build_image(voxels, affine, header, checksum, for_itk=for_itk).to_bytes()
    if _is_compressed(path):
        content = gzip.compress(content, compresslevel=1, mtime=0)
    path.write_bytes(content)


def build_nifti_image(voxels: np.ndarray, affine: np.ndarray, header: Header) -> Any:
    """Build the image that nibabel would load from the file that `write_scan` writes."""
    image = _build_image(voxels, affine, header, checksum="", for_itk=False)
    return type(image)(image.dataobj, image.header.get_best_affine(), image.header)


def _get_description(nifti_header: Any) -> str:
    return nifti_header["descrip"].item().decode("latin-1")


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _open_stream(path: Path) -> Any:
    return gzip.open(path) if _is_compressed(path) else path.open("rb")


def _load_image(stream: Any) -> Any:
    """Parse the header. The voxels are read on access, so `stream` must stay open."""
    is_nifti2 = nibabel.Nifti2Header.may_contain_header(stream.read(nibabel.Nifti2Header.sizeof_hdr))
    stream.seek(0)
    image_class = nibabel.Nifti2Image if is_nifti2 else nibabel.Nifti1Image
    return image_class.from_stream(stream)


def _select_itk_affine(
    nifti_header: Any, sform: np.ndarray | None, qform: np.ndarray | None, sform_shear: float
) -> np.ndarray:
    """Return the RAS affine that ITK uses: the sform, the qform, or without either the identity in LPS."""
    if qform is None:
        return LPS_TO_RAS if sform is None else sform
    if sform is not None and sform_shear <= MAX_ITK_SHEAR and _is_sform_preferred_by_itk(nifti_header, sform, qform):
        return sform
    return qform


def _is_sform_preferred_by_itk(nifti_header: Any, sform: np.ndarray, qform: np.ndarray) -> bool:
    """Return whether ITK reads the orthogonal `sform` of a header that has a `qform` too."""
    if nifti_header["sform_code"] == 1 or np.allclose(sform, qform, rtol=0, atol=1e-4):
        return True
    if not np.allclose(sform[:, 3], qform[:, 3], rtol=0, atol=1e-3):
        return False
    # ITK then compares singular vectors, whose signs depend on its SVD routine. So have it read a one-voxel file.
    probe = nibabel.Nifti1Image(np.zeros((1, 1, 1), np.uint8), None)
    _copy_geometry_fields(nifti_header, probe.header)
    with tempfile.TemporaryDirectory() as directory:
        probe_path = Path(directory, "probe.nii")
        nibabel.save(probe, probe_path)
        itk_direction = LPS_TO_RAS[:3, :3] @ np.reshape(read_itk_header(probe_path).GetDirection(), (3, 3))
    sform_error = np.abs(orthonormalize(sform[:3, :3]) - itk_direction).max()
    qform_error = np.abs(orthonormalize(qform[:3, :3]) - itk_direction).max()
    return bool(sform_error < qform_error)


def _copy_geometry_fields(source_header: Any, destination_header: Any) -> None:
    for name in _GEOMETRY_FIELDS:
        destination_header[name] = source_header[name]


def _build_image(voxels: np.ndarray, affine: np.ndarray, header: Header, checksum: str, *, for_itk: bool) -> Any:
    """Build a nibabel image with the geometry fields of `header.nifti`, or from `affine` if that is empty."""
    is_source_nifti2 = len(header.nifti) == nibabel.Nifti2Header.sizeof_hdr
    use_nifti2 = max(voxels.shape) >= 2**15 or (is_source_nifti2 and not for_itk)  # NIfTI-1 stores sizes as int16
    image_class = nibabel.Nifti2Image if use_nifti2 else nibabel.Nifti1Image
    image = image_class(voxels.T, None, dtype=voxels.dtype)
    nifti_header = image.header
    nifti_header["descrip"] = checksum
    if not header.nifti:
        nifti_header.set_qform(LPS_TO_RAS @ affine, code=1)
        nifti_header.set_sform(LPS_TO_RAS @ (affine if header.second_affine is None else header.second_affine), code=1)
        nifti_header.set_xyzt_units("mm")
        return image

    header_class = nibabel.Nifti2Header if is_source_nifti2 else nibabel.Nifti1Header
    _copy_geometry_fields(header_class(header.nifti), nifti_header)
    has_only_sform = nifti_header["sform_code"] and not nifti_header["qform_code"]
    if for_itk and has_only_sform and compute_shear(nifti_header.get_sform()[:3, :3]) > MAX_ITK_SHEAR:
        scale = 1 / (header.unit or 1)
        nifti_header.set_qform(np.diag([scale, scale, scale, 1]) @ LPS_TO_RAS @ affine, code=1)
    return image
