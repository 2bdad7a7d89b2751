"""Convert an image or an array in memory to a `Scan`, and validate its geometry."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import SimpleITK as sitk
from nibabel.spatialimages import SpatialImage

from nnunet_wtext.errors import WtextError
from nnunet_wtext.io.itk import convert_itk_to_scan
from nnunet_wtext.io.nifti import convert_nifti_to_scan
from nnunet_wtext.io.scan import Scan

_SPACING_LIMITS_MM = (1e-12, 1e12)
"""Beyond these, a spacing or its square does not fit into a header."""


def convert_to_scan(
    path: Path, image: Any, affine: Any, spacing: Sequence[float] | None, array_direction: np.ndarray
) -> Scan:
    """Convert the arguments of `Segmenter.predict` for one channel. Raises `WtextError` if they are invalid.

    Args:
        path: Names `image` in error messages.
        array_direction: The direction matrix of an array that comes with `spacing`.
    """
    if not isinstance(image, np.ndarray | sitk.Image | SpatialImage):
        raise WtextError(
            f"`image` must be a SimpleITK image, a nibabel image or an array, not a {type(image).__name__}."
        )
    if (affine is not None) + (spacing is not None) != isinstance(image, np.ndarray):
        raise WtextError("An array needs either `affine` or `spacing`, and an image takes neither.")
    if isinstance(image, sitk.Image):
        if not image.GetNumberOfPixels():
            raise WtextError(f"`image` must be non-empty, not of size {image.GetSize()}.")
        scan = convert_itk_to_scan(path, image)
        _validate_affine(scan.affine)
        return scan
    if isinstance(image, SpatialImage):
        return _convert_nibabel_image(path, image)

    if image.dtype.kind not in "biuf" or not 2 <= image.ndim <= 4 or not image.size:
        raise WtextError(f"`image` must be a non-empty real array of 2 to 4 axes, not {image.dtype} {image.shape}.")
    array = image.astype(np.float32)
    if affine is not None:
        return _convert_nibabel_image(path, nibabel.Nifti2Image(array, _validate_affine(affine)))
    spacing_mm = _validate_spacing(spacing, array.shape)
    itk_image = sitk.GetImageFromArray(array, isVector=array.ndim > len(spacing_mm))
    itk_image.SetSpacing(spacing_mm[::-1].tolist())
    scan = convert_itk_to_scan(path, itk_image)
    oriented_affine = scan.affine.copy()
    oriented_affine[:3, :3] = array_direction @ scan.affine[:3, :3]
    return replace(scan, affine=oriented_affine)


def _convert_nibabel_image(path: Path, image: SpatialImage) -> Scan:
    affine = _validate_affine(image.header.get_best_affine() if image.affine is None else image.affine)
    nifti_class = type(image) if isinstance(image, nibabel.Nifti1Image) else nibabel.Nifti1Image
    nifti = nifti_class(image.dataobj, affine, image.header)  # has the header that saving `image` would write
    return convert_nifti_to_scan(path, nifti, np.asarray(image.dataobj).T)


def _convert_to_floats(values: Any) -> np.ndarray:
    """Return `values` as an array of floats, which is empty if they are not numbers."""
    try:
        return np.asarray(values, float)
    except (TypeError, ValueError):
        return np.empty(0)


def _is_valid_spacing(spacing: np.ndarray) -> bool:
    return bool(((spacing > _SPACING_LIMITS_MM[0]) & (spacing < _SPACING_LIMITS_MM[1])).all())


def _validate_spacing(spacing: Any, shape: tuple[int, ...]) -> np.ndarray:
    values = _convert_to_floats(spacing)
    if values.shape not in ((2,), (3,)) or len(shape) - len(values) not in (0, 1) or not _is_valid_spacing(values):
        raise WtextError(
            f"spacing={spacing!r} is invalid for an array of shape {shape}: "
            "expected one positive, finite value in mm for each of 2 or 3 spatial axes."
        )
    return values


def _validate_affine(affine: Any) -> np.ndarray:
    matrix = _convert_to_floats(affine)
    is_homogeneous = matrix.shape == (4, 4) and np.isfinite(matrix).all() and np.allclose(matrix[3], [0, 0, 0, 1])
    if is_homogeneous:
        linear = matrix[:3, :3] if matrix[:3, 2].any() else matrix[:3, :2]  # a single slice may have no thickness
        if _is_valid_spacing(np.linalg.svdvals(linear)):
            return matrix
    raise WtextError(
        f"The affine {matrix.tolist() if matrix.size else affine!r} is invalid: "
        "expected a finite, invertible 4x4 matrix whose last row is [0, 0, 0, 1]."
    )
