"""Parse a list of batchgeneratorsv2 transforms, and sample each patch's augmentation parameters from it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from batchgeneratorsv2.helpers.scalar_type import sample_scalar
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.contrast import BGContrast, ContrastTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.spatial.spatial import (
    SpatialTransform,
    create_affine_matrix_2d,
    create_affine_matrix_3d,
)
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.nnunet_masking import MaskImageTransform
from batchgeneratorsv2.transforms.utils.pseudo2d import Convert2DTo3DTransform, Convert3DTo2DTransform
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from batchgeneratorsv2.transforms.utils.remove_label import RemoveLabelTansform
from torch import Tensor

from nnunet_wtext.errors import WtextError
from nnunet_wtext.training.batches import intensity

ParamsByChannel = dict[int, list[float]]
"""The parameters of one intensity transform for one patch, by the index of each channel that it applies to."""


class _DeviceImplementation(NamedTuple):
    kernel: intensity.Kernel
    range_attribute: str
    """The transform's attribute from which the kernel's parameters are sampled."""
    required_settings: dict[str, Any]
    """The values that `kernel` assumes for the transform's other attributes."""


_DEVICE_IMPLEMENTATIONS: dict[type, _DeviceImplementation] = {
    GaussianNoiseTransform: _DeviceImplementation(intensity.add_gaussian_noise, "noise_variance", {}),
    GaussianBlurTransform: _DeviceImplementation(intensity.apply_gaussian_blur, "blur_sigma", {}),
    MultiplicativeBrightnessTransform: _DeviceImplementation(intensity.adjust_brightness, "multiplier_range", {}),
    ContrastTransform: _DeviceImplementation(intensity.adjust_contrast, "contrast_range", {"preserve_range": True}),
    SimulateLowResolutionTransform: _DeviceImplementation(
        intensity.simulate_low_resolution, "scale", {"allowed_channels": None}
    ),
    GammaTransform: _DeviceImplementation(intensity.adjust_gamma, "gamma", {"p_retain_stats": 1}),
}
_REQUIRED_SPATIAL_SETTINGS = {
    "random_crop": False,
    "p_elastic_deform": 0,
    "p_rot_per_axis": 1,
    "p_synchronize_scaling_across_axes": 1,
    "mode_image": "bilinear",
    "padding_mode_image": "zeros",
    "mode_seg": "bilinear",
    "padding_value_seg": -1,
}


class IntensityTransformParams(NamedTuple):
    """One intensity transform, with the channels of a batch that it applies to."""

    kernel: intensity.Kernel
    rows: np.ndarray
    """Indices into the batch flattened to (B * C, *size): `sample_index * C + channel`."""
    parameters: np.ndarray
    """(len(rows), number of parameters)."""


class AugmentationPipeline:
    """nnU-Net's training transforms. They run on the device, with any probabilities and ranges.

    If a transform has no device implementation, the whole list runs in the workers, as it does in nnU-Net.

    Args:
        transform: The result of `get_training_transforms`.
        initial_size: nnU-Net's initial patch size, which leaves a margin for rotation and scaling.
    """

    def __init__(self, transform: Any, initial_size: Sequence[int]) -> None:
        self.initial_size = [int(side) for side in initial_size]
        self.transforms = [item for item in _flatten_transforms(transform) if not _removes_padding_label(item)]
        pseudo_2d_types = (Convert3DTo2DTransform, Convert2DTo3DTransform)
        remaining = [item for item in self.transforms if type(item) not in pseudo_2d_types]
        self.spatial_transform: Any = None
        if remaining and _is_supported_spatial_transform(remaining[0]):
            self.spatial_transform = remaining.pop(0)
        self.masked_channels: list[int] = []
        if remaining and _is_zero_masking_transform(remaining[-1]):
            self.masked_channels = remaining.pop().apply_to_channels
        self.runs_on_device = all(_has_device_implementation(item) for item in remaining)
        self.intensity_transforms = remaining if self.runs_on_device else []

    def sample_affine_matrix(self) -> np.ndarray | None:
        """Sample the matrix from patch to scan coordinates, for the last two or three axes.

        Returns None if the patch is neither rotated nor scaled.
        """
        spatial = self.spatial_transform
        if spatial is None:
            return None
        do_rotation, do_scaling = np.random.uniform(size=2) < (spatial.p_rotation, spatial.p_scaling)
        if not do_rotation and not do_scaling:
            return None
        num_axes = len(spatial.patch_size)
        angles = [0.0] * num_axes
        if do_rotation:
            angles = [float(sample_scalar(spatial.rotation)) for _ in range(num_axes)]
        scale = sample_scalar(spatial.scaling) if do_scaling else 1
        if num_axes == 3:
            return create_affine_matrix_3d(np.array(angles), [scale] * num_axes)
        return create_affine_matrix_2d(angles[-1], [scale] * num_axes)

    def sample_intensity_params(self, num_channels: int, num_dimensions: int) -> list[ParamsByChannel]:
        """Sample the parameters of each of `intensity_transforms` for one patch."""
        return [_sample_channel_params(wrapper, num_channels, num_dimensions) for wrapper in self.intensity_transforms]

    def collate_intensity_params(
        self, params_per_patch: Sequence[list[ParamsByChannel]], num_channels: int
    ) -> list[IntensityTransformParams]:
        """Group a batch's results of `sample_intensity_params` by transform. Unused transforms are omitted."""
        collated = []
        for transform_index, wrapper in enumerate(self.intensity_transforms):
            rows = []
            parameters = []
            for sample_index, patch_params in enumerate(params_per_patch):
                for channel, values in patch_params[transform_index].items():
                    rows.append(sample_index * num_channels + channel)
                    parameters.append(values)
            if rows:
                kernel = _DEVICE_IMPLEMENTATIONS[type(wrapper.transform)].kernel
                collated.append(IntensityTransformParams(kernel, np.array(rows), np.array(parameters, float)))
        return collated

    def get_crop_size(self, size: Sequence[int], *, whole_volume: bool) -> Sequence[int]:
        """Return the input size from which `apply_transforms` makes a patch of `size`."""
        has_spatial_transform = any(isinstance(transform, SpatialTransform) for transform in self.transforms)
        if has_spatial_transform and not whole_volume:
            return self.initial_size
        return size

    def apply_transforms(self, image: Tensor, labels: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Apply all transforms to one patch with batchgeneratorsv2 itself, and return an image and labels of `size`."""
        sample = {"image": image, "segmentation": labels}
        for transform in self.transforms:
            if isinstance(transform, SpatialTransform):
                transform.patch_size = size[-len(transform.patch_size) :]
            unwrapped = getattr(transform, "transform", transform)
            if isinstance(unwrapped, GaussianBlurTransform):
                unwrapped.benchmark = False  # it would select its algorithm by timing, which is not reproducible
            sample = transform(**sample)
        for key, original in (("image", image), ("segmentation", labels)):
            expected_shape = [len(original), *size]
            shape = list(sample[key].shape)
            if shape != expected_shape:
                raise WtextError(
                    f"`get_training_transforms` must keep the channels and return the patch size: "
                    f"expected {key} of shape {expected_shape}, got {shape}."
                )
        return sample["image"], sample["segmentation"]


def _flatten_transforms(transform: Any) -> Iterator[Any]:
    if type(transform) is ComposeTransforms:
        for child in transform.transforms:
            yield from _flatten_transforms(child)
    else:
        yield transform


def _removes_padding_label(transform: Any) -> bool:
    return type(transform) is RemoveLabelTansform and transform.label_value == -1 and transform.set_to == 0


def _is_zero_masking_transform(transform: Any) -> bool:
    return type(transform) is MaskImageTransform and transform.set_outside_to == 0


def _has_supported_settings(transform: Any, required_settings: dict[str, Any], range_attributes: list[str]) -> bool:
    for name in range_attributes:
        value_range = getattr(transform, name)
        # A callable range may need the image, which is not available when the parameters are sampled.
        if callable(value_range) and not isinstance(value_range, BGContrast):
            return False
    return all(getattr(transform, name, value) == value for name, value in required_settings.items())


def _is_supported_spatial_transform(transform: Any) -> bool:
    if type(transform) is not SpatialTransform:
        return False
    return _has_supported_settings(transform, _REQUIRED_SPATIAL_SETTINGS, ["rotation", "scaling"])


def _has_device_implementation(wrapper: Any) -> bool:
    if type(wrapper) is not RandomTransform or type(wrapper.transform) not in _DEVICE_IMPLEMENTATIONS:
        return False
    _, range_attribute, required_settings = _DEVICE_IMPLEMENTATIONS[type(wrapper.transform)]
    return _has_supported_settings(wrapper.transform, required_settings, [range_attribute])


def _sample_channel_params(wrapper: Any, num_channels: int, num_dimensions: int) -> ParamsByChannel:
    """Sample which channels the `RandomTransform` `wrapper` applies to, and the parameters for each."""
    transform = wrapper.transform
    is_applied = np.random.uniform() < wrapper.apply_probability
    channels = np.flatnonzero(np.random.uniform(size=num_channels) < transform.p_per_channel).tolist()
    if not is_applied or not channels:
        return {}
    if transform.synchronize_channels:
        return dict.fromkeys(channels, _sample_kernel_params(transform, num_dimensions))
    return {channel: _sample_kernel_params(transform, num_dimensions) for channel in channels}


def _sample_kernel_params(transform: Any, num_dimensions: int) -> list[float]:
    """Sample one row of parameters for the kernel that implements `transform`."""
    value_range = getattr(transform, _DEVICE_IMPLEMENTATIONS[type(transform)].range_attribute)
    value = sample_scalar(value_range)
    if type(transform) is GammaTransform:
        sign = -1 if np.random.uniform() < transform.p_invert_image else 1
        return [value, sign]
    if not hasattr(transform, "synchronize_axes"):
        return [value]
    if transform.synchronize_axes:
        axis_values = [value] * num_dimensions
    else:
        axis_values = [sample_scalar(value_range) for _ in range(num_dimensions)]
    ignored_axes = getattr(transform, "ignore_axes", None) or ()
    return [1 if axis in ignored_axes else axis_value for axis, axis_value in enumerate(axis_values)]
