"""Read and write PNG, BMP and JPEG files with Pillow. They store no spacing, origin or direction."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_wtext.errors import DataError, ValidationIssue
from nnunet_wtext.io.scan import CHECKSUM_KEY, Header, Scan, check_voxel_count

ORIENTATION_TAG = 274
"""Of EXIF and TIFF. Its values 2 to 8 tell a viewer to flip or rotate the stored pixels."""
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_FLIPPED_AXES_BY_ORIENTATION = {2: (-1,), 3: (-2, -1), 4: (-2,), 5: (), 6: (-1,), 7: (-2, -1), 8: (-2,)}
"""The axes to flip after any transposition."""
_MAX_CHECKSUM_BYTES = 80


def is_reoriented(orientation: int | None) -> bool:
    """Return whether a viewer flips or rotates an image with this value of `ORIENTATION_TAG`."""
    return orientation in _FLIPPED_AXES_BY_ORIENTATION


def apply_orientation(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    """Return (..., y, x) `pixels` as a viewer displays them, given the value of `ORIENTATION_TAG`."""
    if orientation is None or not is_reoriented(orientation):
        return pixels
    if orientation in TRANSPOSED_ORIENTATIONS:
        pixels = pixels.swapaxes(-2, -1)
    return np.flip(pixels, _FLIPPED_AXES_BY_ORIENTATION[orientation]).copy()


def read_picture(path: Path, *, palette_indices: bool) -> Scan:
    """Read a picture as (channels, 1, y, x), in the orientation in which a viewer displays it.

    CMYK is converted to RGB, and so is a palette unless `palette_indices` is set.
    """
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = None  # MAX_VOXELS applies instead
    with Image.open(path) as picture:
        check_voxel_count(path, (*picture.size, len(picture.getbands())))
        if picture.format == "PNG" and getattr(picture, "is_animated", False):
            raise DataError(ValidationIssue(path, "is an animated PNG", "save its frames as a TIFF stack"))
        convert_to_rgb = picture.mode == "CMYK" or (picture.mode == "P" and not palette_indices)
        has_nnunet_channels = picture.mode not in ("CMYK", "LA") and (convert_to_rgb or picture.mode != "P")
        pixels = np.atleast_3d(np.array(picture.convert("RGB") if convert_to_rgb else picture))
        orientation = picture.getexif().get(ORIENTATION_TAG)
        return Scan(
            path=path,
            voxels=apply_orientation(np.moveaxis(pixels, -1, 0)[:, None], orientation),
            affine=np.eye(4),
            header=Header(dimensions=2, unit=None, placed=False),
            is_nnunet_readable=has_nnunet_channels and not is_reoriented(orientation),
            metadata={CHECKSUM_KEY: _get_checksum(path, picture)},
        )


def read_palette(path: Path) -> np.ndarray | None:
    """Return the (4, 256) RGBA components of a picture's palette, or None if it has no palette."""
    from PIL import Image

    with Image.open(path) as picture:
        if picture.mode != "P":
            return None
        indices = picture.crop((0, 0, 256, 1))
        indices.frombytes(bytes(range(256)))
        return np.array(indices.convert("RGBA"))[0].T


def read_picture_checksum(path: Path) -> str:
    """Return the `checksum` that `write_picture` stored, without decoding the pixels."""
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = None
    with Image.open(path) as picture:
        return _get_checksum(path, picture)


def _get_checksum(path: Path, picture: Any) -> str:
    if picture.format != "BMP":
        return picture.info.get(CHECKSUM_KEY, "")
    with path.open("rb") as stream:
        declared_size = int.from_bytes(stream.read(6)[2:], "little")
        stream.seek(declared_size)
        return stream.read(_MAX_CHECKSUM_BYTES).decode("latin-1")


def write_picture(path: Path, voxels: np.ndarray, checksum: str, *, is_rgb: bool) -> None:
    """Write one slice of uint8 or uint16, with a last axis of colors if `is_rgb`.

    BMP has no text field, so `checksum` follows its pixels.
    """
    from PIL import Image, PngImagePlugin

    slice_shape = voxels.shape[-3:] if is_rgb else voxels.shape[-2:]
    if voxels.size != np.prod(slice_shape) or voxels.dtype not in (np.uint8, np.uint16):
        problem = f"cannot store {voxels.shape[::-1]} voxels of type {voxels.dtype}"
        raise DataError(ValidationIssue(path, problem, "use NIfTI; a picture stores one slice of uint8 or uint16"))
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text(CHECKSUM_KEY, checksum)
    picture_format = path.suffix[1:].upper()
    buffer = io.BytesIO()  # Pillow ignores a partial write to a file
    Image.fromarray(voxels.reshape(slice_shape)).save(buffer, picture_format, pnginfo=png_info)
    if picture_format == "BMP":
        buffer.write(checksum.encode())
    path.write_bytes(buffer.getvalue())
