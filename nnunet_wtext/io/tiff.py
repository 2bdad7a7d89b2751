"""Read and write TIFF files with tifffile. They may store a spacing, but no origin or direction."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_wtext.errors import DataError, ValidationIssue
from nnunet_wtext.io.formats import get_unit_name, parse_length_unit, split_file_ending
from nnunet_wtext.io.pictures import ORIENTATION_TAG, TRANSPOSED_ORIENTATIONS, apply_orientation, is_reoriented
from nnunet_wtext.io.scan import CHECKSUM_KEY, Header, Scan, check_voxel_count
from nnunet_wtext.utils import files

_IMAGEJ_DTYPES = ("uint8", "uint16", "int16", "float32")


def read_tiff(path: Path) -> Scan:
    """Read all pages but the thumbnails, in the orientation in which a viewer displays them.

    The spacing comes from nnU-Net's sidecar, else from OME or ImageJ metadata, else from the tags.
    """
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        series = tiff.series[0]
        pages = _list_appended_stack(path, tiff)
        if pages:
            check_voxel_count(path, (len(pages), *series.keyframe.shape))
            voxels = np.stack([page.asarray() for page in pages])
            axis_codes = f"Z{series.keyframe.axes}"
        else:
            check_voxel_count(path, series.shape)
            voxels = series.asarray()
            axis_codes = series.axes
        orientation = series.keyframe.tags.valueof(ORIENTATION_TAG)
        checksum = tiff.pages.first.software
        spacing, unit = _parse_spacing(tiff)

    # In tifffile's axis codes, C is channels. S is samples, which are color components if they follow Y, or if
    # appended pages have them.
    channel_axes = [
        axis
        for axis, code in enumerate(axis_codes)
        if code == "C" or (code == "S" and (bool(pages) or axis > axis_codes.index("Y")))
    ]
    if len(axis_codes) - len(channel_axes) > 3:
        problem = f"has the axes {axis_codes}, expected at most 3 besides the channels"
        raise DataError(ValidationIssue(path, problem, "save each time point as a separate file"))
    voxels = np.moveaxis(voxels, channel_axes, range(len(channel_axes)))
    voxels = apply_orientation(voxels, orientation)
    spatial_shape = voxels.shape[len(channel_axes) :]

    sidecar_spacing = _read_sidecar_spacing(path)
    if sidecar_spacing:
        spacing = [*sidecar_spacing[::-1], 1][:3]
        unit = 1.0
    if orientation in TRANSPOSED_ORIENTATIONS:
        spacing = [spacing[1], spacing[0], spacing[2]]
    has_nnunet_axes = axis_codes in ("YX", "YXS") or (len(axis_codes) == 3 and not channel_axes)
    return Scan(
        path=path,
        voxels=voxels.reshape(-1, *(1, *spatial_shape)[-3:]),
        affine=np.diag([*np.multiply(spacing, unit or 1), 1]),
        header=Header(dimensions=len(spatial_shape), unit=unit, placed=False, sidecar=bool(sidecar_spacing)),
        is_nnunet_readable=has_nnunet_axes and not pages and not is_reoriented(orientation),
        metadata={CHECKSUM_KEY: checksum},
    )


def _list_appended_stack(path: Path, tiff: Any) -> list[Any]:
    """Return all slices of a stack that was written in several calls, or [] if the first series has every page."""
    series = tiff.series[0]
    first_page = series.keyframe
    series_page_count = series.size // first_page.size
    if len(tiff.pages) <= series_page_count:
        return []
    level_shapes = [level.keyframe.shape for level in series.levels[1:]]
    pages = [page.aspage() for page in tiff.pages]
    pages = [page for page in pages if not (page.is_reduced or page.is_mask or page.shape in level_shapes)]
    if len(pages) <= series_page_count:
        return []
    has_plain_pages = series_page_count == 1 or (not tiff.is_ome and series.axes[1:] == first_page.axes)
    has_channel_pages = "C" in series.axes and series_page_count > 1
    if has_channel_pages or not has_plain_pages or any(page.shape != first_page.shape for page in pages):
        problem = f"has {len(pages)} pages that belong to several images, or differ in size"
        raise DataError(ValidationIssue(path, problem, "save each image as a separate file"))
    return pages


def read_tiff_software(path: Path) -> str:
    """Return the Software tag, which stores the checksum of a predicted mask."""
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        return tiff.pages.first.software


def write_tiff(
    path: Path, voxels: np.ndarray, affine: np.ndarray, header: Header, checksum: str, *, is_rgb: bool
) -> None:
    """Write (z, y, x) or (y, x) `voxels`, with a last axis of colors if `is_rgb`.

    The spacing is stored as ImageJ metadata if that format supports their dtype.
    """
    import tifffile

    options: dict[str, Any] = {"photometric": "rgb" if is_rgb else "minisblack"}
    if header.unit and voxels.dtype.name in _IMAGEJ_DTYPES:
        x_spacing, y_spacing, z_spacing = np.linalg.norm(affine[:3, :3], axis=0) / header.unit
        axis_codes = "ZYXS" if is_rgb else "ZYX"
        metadata = {"axes": axis_codes[-voxels.ndim :], "spacing": z_spacing, "unit": get_unit_name(header.unit)}
        options |= {"imagej": True, "resolution": (1 / x_spacing, 1 / y_spacing), "metadata": metadata}
    tifffile.imwrite(path, voxels, compression="zlib", software=checksum or None, **options)


def write_spacing_sidecar(path: Path, affine: np.ndarray) -> None:
    """Write the JSON file from which nnU-Net reads the spacing of a 3D TIFF."""
    files.write_json(path, {"spacing": np.linalg.norm(affine[:3, :3], axis=0)[::-1].tolist()})


def _read_sidecar_spacing(path: Path) -> list[float] | None:
    """Return the (z, y, x) spacing from the JSON file named after the TIFF file or after its case, if there is one."""
    stem = split_file_ending(path)[0]
    case_name = re.sub(r"_\d{4}$", "", stem)
    for name in (stem, case_name):
        sidecar_path = path.with_name(f"{name}.json")
        if sidecar_path.is_file() and (spacing := files.read_json(sidecar_path).get("spacing")):
            return spacing
    return None


def _parse_spacing(tiff: Any) -> tuple[list[float], float | None]:
    """Return the spacing along (x, y, z), and its unit in mm. A resolution per inch is for printers, and is ignored."""
    from tifffile import RESUNIT

    if tiff.is_ome:
        # Reversed, so that the first image's attributes take precedence.
        attributes = dict(re.findall(r'PhysicalSize(\w+)="([^"]*)"', tiff.ome_metadata)[::-1])
        if "X" in attributes:
            units = {axis: parse_length_unit(attributes.get(f"{axis}Unit", "um")) or 1e-3 for axis in "XYZ"}
            return [float(attributes.get(axis, 1)) * units[axis] / units["X"] for axis in "XYZ"], units["X"]
    imagej_metadata = tiff.imagej_metadata or {}
    page = tiff.pages.first
    unit = parse_length_unit(str(imagej_metadata.get("unit", RESUNIT(page.resolutionunit).name)))
    if not unit:
        return [1, 1, 1], None
    x_resolution, y_resolution = page.resolution
    return [1 / x_resolution, 1 / y_resolution, imagej_metadata.get("spacing", 1)], unit
