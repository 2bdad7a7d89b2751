"""Read and write NRRD, MetaImage and the other formats of SimpleITK, with the length units that ITK ignores."""

import math
import re
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_wtext.errors import DataError, ValidationIssue
from nnunet_wtext.io.formats import ITK_IO_BY_ENDING, get_unit_name, parse_length_unit, split_file_ending
from nnunet_wtext.io.geometry import MAX_ROUNDING_SHEAR, compute_shear, orthonormalize
from nnunet_wtext.io.scan import CHECKSUM_KEY, Header, Scan, check_voxel_count
from nnunet_wtext.utils import files

_MAX_TEXT_HEADER_BYTES = 2**20
_GIPL_HEADER_BYTES = 256


def read_itk(path: Path) -> Scan:
    """Read a file with SimpleITK, and convert its geometry to mm."""
    reader = read_itk_header(path)
    check_voxel_count(path, (*reader.GetSize(), reader.GetNumberOfComponents()))
    unit = _read_length_unit(path) if reader.GetImageIO() in ("NrrdImageIO", "MetaImageIO") else 1.0
    return convert_itk_to_scan(path, reader.Execute(), unit)


def read_itk_header(path: Path) -> sitk.ImageFileReader:
    """Return a reader that has parsed the header of `path`, but not its voxels."""
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.SetImageIO(ITK_IO_BY_ENDING.get(split_file_ending(path)[1], ""))  # ITK's own selection is case-sensitive
    reader.ReadImageInformation()
    return reader


def count_itk_channels(path: Path) -> int:
    """Return the number of channels, from the header alone."""
    reader = read_itk_header(path)
    return reader.GetNumberOfComponents() * math.prod(reader.GetSize()[3:])


def get_itk_metadata(source: sitk.ImageFileReader | sitk.Image) -> dict[str, str]:
    """Return the metadata dictionary of a reader or an image."""
    return {key: source.GetMetaData(key) for key in source.GetMetaDataKeys()}


def convert_itk_to_scan(path: Path, image: sitk.Image, unit: float = 1.0) -> Scan:
    """Build a scan from `image`, whose length `unit` is given in mm. Components and extra axes become channels."""
    ndim = image.GetDimension()
    num_components = image.GetNumberOfComponentsPerPixel()
    voxels = sitk.GetArrayFromImage(image)
    if num_components > 1:
        voxels = np.moveaxis(voxels, -1, 0)
    size = (*image.GetSize(), 1)[:3]

    spatial_ndim = min(ndim, 3)
    spacing = image.GetSpacing()[:spatial_ndim]
    direction = np.reshape(image.GetDirection(), (ndim, ndim))[:spatial_ndim, :spatial_ndim]
    affine = np.eye(4)
    affine[:spatial_ndim, :spatial_ndim] = direction * spacing
    affine[:spatial_ndim, 3] = image.GetOrigin()[:spatial_ndim]
    affine[:3] *= unit
    spacing_mm = tuple(length * unit for length in (*spacing, 1)[:3])
    return Scan(
        path=path,
        voxels=voxels.reshape(-1, *size[::-1]),
        affine=affine,
        header=Header(dimensions=spatial_ndim, unit=unit, spacing=spacing_mm),
        is_nnunet_readable=ndim <= 3 and num_components == 1,
        is_sheared=compute_shear(affine[:3, :3]) > MAX_ROUNDING_SHEAR,
        metadata=get_itk_metadata(image),
    )


def write_itk(path: Path, voxels: np.ndarray, affine: np.ndarray, header: Header, checksum: str) -> None:
    """Write (z, y, x) or (y, x) `voxels`. The arguments are those of `write_scan`."""
    image_io = ITK_IO_BY_ENDING[split_file_ending(path)[1]]
    ndim = voxels.ndim
    if header.second_affine is not None and not header.nifti:  # the sheared grid of a series with a gantry tilt
        affine = header.second_affine
    # ITK neither reads nor writes units. So write the geometry in the scan's unit, then add that unit to the header.
    unit = (header.unit or 1.0) if header.ending in ITK_IO_BY_ENDING else 1.0
    spacing = np.linalg.norm(affine[:3, :3], axis=0)[:ndim]
    direction = affine[:ndim, :ndim] / spacing
    if ndim == 2:
        direction = orthonormalize(direction)
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing((spacing / unit).tolist())
    image.SetDirection(direction.ravel().tolist())
    image.SetOrigin((affine[:ndim, 3] / unit).tolist())
    if checksum:
        image.SetMetaData(CHECKSUM_KEY, checksum)
    with files.report_write_errors(path, RuntimeError):
        sitk.WriteImage(image, str(path), useCompression=True, imageIO=image_io)
        if not _is_complete(path, image_io, voxels):
            raise OSError("the file is incomplete")
    if unit != 1:
        _insert_length_unit(path, image_io, get_unit_name(unit), ndim)


def _is_complete(path: Path, image_io: str, voxels: np.ndarray) -> bool:
    """Return whether `path` stores all `voxels`. ITK's writers ignore failed writes, and its readers a missing end."""
    if image_io == "GiplImageIO" and path.stat().st_size != _GIPL_HEADER_BYTES + voxels.nbytes:
        return False
    gzip_size_field = (voxels.nbytes % 2**32).to_bytes(4, "little")
    if image_io == "NrrdImageIO" and not path.read_bytes().endswith(gzip_size_field):
        return False
    try:
        image = read_itk_header(path).Execute()
    except RuntimeError:
        return False
    return np.array_equal(sitk.GetArrayViewFromImage(image).ravel(), voxels.ravel(), equal_nan=True)


def _read_length_unit(path: Path) -> float:
    """Return the length unit of an NRRD or MetaImage header in mm, or 1 if it has none."""
    with path.open("rb") as stream:
        text = stream.read(_MAX_TEXT_HEADER_BYTES).decode(errors="replace")
    header_text = re.split(r"\r?\n\r?\n|ElementDataFile", text)[0]
    match = re.search(r"^(?:(?:space )?units:|DistanceUnits\s*=)(.*)", header_text, re.MULTILINE)
    unit_names = re.findall(r'[^"\s]+', match[1]) if match else []
    units = {unit for unit in map(parse_length_unit, unit_names) if unit}
    if len(units) > 1:
        problem = f"has different length units on its axes: {', '.join(unit_names)}"
        raise DataError(ValidationIssue(path, problem, "save it with one unit"))
    return units.pop() if units else 1.0


def _insert_length_unit(path: Path, image_io: str, unit_name: str, ndim: int) -> None:
    """Add a unit field to the text header of an NRRD or MetaImage file."""
    if image_io == "NrrdImageIO":
        next_field = "space origin:"
        unit_field = "space units:" + f' "{unit_name}"' * ndim
    else:
        next_field = "ElementType ="
        unit_field = f"DistanceUnits = {unit_name}"
    path.write_bytes(path.read_bytes().replace(next_field.encode(), f"{unit_field}\n{next_field}".encode(), 1))
