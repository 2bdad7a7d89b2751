"""nnU-Net's default preprocessing of one scan for inference, without the steps that only training needs."""

import functools
from collections.abc import Sequence
from typing import Any

import cc3d
import numpy as np
import torch
from nnunetv2.preprocessing.normalization import default_normalization_schemes
from scipy import ndimage
from torch import Tensor

from nnunet_wtext.io.scan import Scan, compute_bounding_box
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.preprocessing.resampling import get_anisotropic_axis, matmul_along_axis

_DEFAULT_PREPROCESSING = {
    "preprocessor_name": "DefaultPreprocessor",
    "resampling_fn_data": "resample_data_or_seg_to_shape",
    "resampling_fn_data_kwargs": {"is_seg": False, "order": 3, "order_z": 0, "force_separate_z": None},
}
MAX_SPLINE_MATRIX_SIZE = 2048
"""Along a longer axis, a matrix product is slower than SciPy's spline filter."""
_SPLINE_PADDING = 12
"""The number of edge voxels that `scipy.ndimage.zoom` adds before its spline filter."""


def preprocess_for_inference(scans: Sequence[Scan], plan: Plan) -> tuple[Tensor, dict[str, Any]]:
    """Crop, normalize and resample the `scans` of one case. `plan.reader_geometry` must be supported.

    Returns:
        The (C, D, H, W) network input, and nnU-Net's properties, which map a prediction back to the scan's grid.
    """
    image, properties = plan.reader_geometry.convert_scans(scans)
    configuration = plan.configuration_manager.configuration
    normalization_classes: list[Any] = [
        getattr(default_normalization_schemes, name, None) for name in configuration["normalization_schemes"]
    ]
    has_default_steps = all(configuration[key] == value for key, value in _DEFAULT_PREPROCESSING.items())
    if not all(normalization_classes) or not has_default_steps:
        preprocessor = plan.configuration_manager.preprocessor_class(verbose=False)
        image, _, properties = preprocessor.run_case_npy(
            image, None, properties, plan.plans_manager, plan.configuration_manager, plan.description
        )
        return torch.from_numpy(image), properties

    image = image.transpose(0, *[axis + 1 for axis in plan.transpose_forward])
    nonzero_mask = functools.reduce(np.logical_or, (channel != 0 for channel in image))
    bbox = compute_bounding_box(nonzero_mask)
    use_mask_for_norm = configuration["use_mask_for_norm"]
    normalization_mask = None
    if any(use_mask_for_norm):
        # nnU-Net's convention: -1 outside the scan, 0 inside.
        normalization_mask = -_find_exterior_background(nonzero_mask[bbox]).view(np.int8)
    del nonzero_mask
    properties["shape_before_cropping"] = image.shape[1:]
    image = image[:, *bbox]
    properties["bbox_used_for_cropping"] = [[bounds.start, bounds.stop] for bounds in bbox]
    properties["shape_after_cropping_and_before_resampling"] = image.shape[1:]

    spacing, target_spacing = plan.get_resampling_spacings(properties["spacing"])
    target_shape = [
        max(1, round(old_spacing / new_spacing * size))
        for old_spacing, new_spacing, size in zip(spacing, target_spacing, image.shape[1:], strict=True)
    ]
    nearest_axis = get_anisotropic_axis(spacing, target_spacing)
    channels = []
    for index, (channel, normalization_class) in enumerate(zip(image, normalization_classes, strict=True)):
        normalization = normalization_class(use_mask_for_norm[index], plan.intensity_statistics[str(index)])
        normalized = normalization.run(np.ascontiguousarray(channel), normalization_mask)
        channels.append(resample_cubic(torch.from_numpy(normalized), target_shape, nearest_axis))
    return torch.stack(channels), properties


def _find_exterior_background(nonzero_mask: np.ndarray) -> np.ndarray:
    """Return the mask of the zeros connected to the border. nnU-Net treats enclosed zeros as part of the scan."""
    components, num_components = cc3d.connected_components(~nonzero_mask, connectivity=6, return_N=True)
    touches_border = np.zeros(num_components + 1, bool)
    for axis in range(components.ndim):
        touches_border[components.take([0, -1], axis)] = True
    touches_border[0] = False  # component 0 is the nonzero voxels
    return touches_border[components]


def resample_cubic(volume: Tensor, shape: Sequence[int], nearest_axis: int | None) -> Tensor:
    """Resample a (D, H, W) `volume` to `shape` with cubic splines, one axis at a time.

    `nearest_axis` uses nearest-neighbor interpolation. The result is clamped to the value range of each slice along
    that axis or, if it is None, of the whole volume.
    """
    if tuple(volume.shape) == tuple(shape):
        return volume
    if nearest_axis is not None and volume.shape[nearest_axis] != shape[nearest_axis]:
        scale = volume.shape[nearest_axis] / shape[nearest_axis]
        centers = (torch.arange(shape[nearest_axis], dtype=torch.float64) + 0.5) * scale
        volume = volume.index_select(nearest_axis, centers.long())

    cubic_axes = [axis for axis in range(3) if axis != nearest_axis]
    minimum = volume.amin(cubic_axes, keepdim=True)
    maximum = volume.amax(cubic_axes, keepdim=True)
    for axis in sorted(cubic_axes, key=lambda axis: shape[axis] / volume.shape[axis]):
        old_size = volume.shape[axis]
        new_size = shape[axis]
        if old_size == new_size:
            continue
        if max(old_size, new_size) > MAX_SPLINE_MATRIX_SIZE:
            volume = torch.from_numpy(_zoom_axis(volume.numpy(), axis, new_size))
        else:
            volume = matmul_along_axis(volume, axis, _build_spline_matrix(old_size, new_size))
    return volume.clamp(minimum, maximum)


@functools.lru_cache(maxsize=16)
def _build_spline_matrix(old_size: int, new_size: int) -> Tensor:
    """Return the (new_size, old_size) matrix that applies `_zoom_axis`."""
    matrix = _zoom_axis(np.eye(old_size, dtype=np.float32), 0, new_size)
    return torch.from_numpy(np.where(np.abs(matrix) > 1e-9, matrix, 0))  # denormal numbers are very slow


def _zoom_axis(array: np.ndarray, axis: int, new_size: int) -> np.ndarray:
    """Resample one axis as `scipy.ndimage.zoom(order=3, mode="nearest", grid_mode=True)` does."""
    old_size = array.shape[axis]
    padded = array.take(np.arange(-_SPLINE_PADDING, old_size + _SPLINE_PADDING), axis, mode="clip")
    coefficients = ndimage.spline_filter1d(padded, order=3, axis=axis, output=np.float32, mode="nearest")
    positions = (np.arange(new_size) + 0.5) * old_size / new_size - 0.5 + _SPLINE_PADDING
    broadcast_shape = [-1] + [1] * (array.ndim - axis - 1)
    result: Any = 0
    for offset in range(-1, 3):
        indices = np.floor(positions).astype(int) + offset
        distances = np.abs(positions - indices)
        # The cubic B-spline kernel.
        weights = np.where(distances < 1, 2 / 3 - distances**2 + distances**3 / 2, (2 - distances) ** 3 / 6)
        result += coefficients.take(indices, axis) * weights.astype(np.float32).reshape(broadcast_shape)
    return result
