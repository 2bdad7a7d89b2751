"""batchgeneratorsv2's intensity transforms, batched and on any device.

Each `Kernel` takes (N, *size) single-channel `images`, and (N, P) `parameters` that were sampled on the host.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

Kernel = Callable[[Tensor, np.ndarray, torch.Generator], Tensor]
_EPSILON = 1e-7


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without blocking only to CUDA. MPS would read a temporary `tensor` after it has been freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def to_device(values: np.ndarray, reference: Tensor) -> Tensor:
    """Copy `values` to `reference.device` without synchronizing. Floats are cast to `reference.dtype`."""
    dtype = reference.dtype if values.dtype.kind == "f" else None
    return copy_to_device(torch.tensor(values, dtype=dtype), reference.device)


def _split_parameters(parameters: np.ndarray, images: Tensor) -> tuple[Tensor, ...]:
    """Return each column of `parameters` as an (N, 1, ...) tensor that broadcasts against `images`."""
    broadcast_shape = [len(images)] + [1] * (images.ndim - 1)
    return to_device(parameters.T, images).reshape(-1, *broadcast_shape).unbind()


def _get_spatial_dims(images: Tensor) -> tuple[int, ...]:
    return tuple(range(1, images.ndim))


def add_gaussian_noise(images: Tensor, parameters: np.ndarray, generator: torch.Generator) -> Tensor:
    """Add Gaussian noise. The parameter is its standard deviation."""
    (sigma,) = _split_parameters(parameters, images)
    return images.addcmul(sigma, torch.randn(images.shape, generator=generator, device=images.device))


def adjust_brightness(images: Tensor, parameters: np.ndarray, generator: torch.Generator) -> Tensor:
    """Multiply each image by its parameter."""
    (factor,) = _split_parameters(parameters, images)
    return images * factor


def adjust_contrast(images: Tensor, parameters: np.ndarray, generator: torch.Generator) -> Tensor:
    """Scale each image about its mean by its parameter, and clamp it to its original range."""
    (factor,) = _split_parameters(parameters, images)
    dims = _get_spatial_dims(images)
    mean = images.mean(dims, keepdim=True)
    minimum = images.amin(dims, keepdim=True)
    maximum = images.amax(dims, keepdim=True)
    return ((images - mean) * factor + mean).clamp(minimum, maximum)


def adjust_gamma(images: Tensor, parameters: np.ndarray, generator: torch.Generator) -> Tensor:
    """Apply a gamma curve, and restore each image's mean and standard deviation.

    The parameters are the exponent, and a sign that is -1 to apply the curve to the inverted image.
    """
    exponent, sign = _split_parameters(parameters, images)
    dims = _get_spatial_dims(images)
    x = images * sign
    minimum = x.amin(dims, keepdim=True)
    maximum = x.amax(dims, keepdim=True)
    x.sub_(minimum).div_((maximum - minimum).clamp_min(_EPSILON)).pow_(exponent)
    x.sub_(x.mean(dims, keepdim=True))
    norm = torch.linalg.vector_norm(x, dim=dims, keepdim=True)
    original_mean = images.mean(dims, keepdim=True)
    original_norm = torch.linalg.vector_norm(images - original_mean, dim=dims, keepdim=True)
    return x.mul_(sign * original_norm / norm.clamp_min(_EPSILON)).add_(original_mean)


def apply_gaussian_blur(images: Tensor, parameters: np.ndarray, generator: torch.Generator) -> Tensor:
    """Blur each image. The parameters are one sigma per axis, in voxels.

    It sums shifted copies, because cuDNN would benchmark a convolution again for each N.
    """
    for dim, sigmas in enumerate(parameters.T, start=1):
        side = images.shape[dim]
        radii = np.floor(3 * sigmas + 0.25).astype(int)[:, None]
        offsets = np.arange(-radii.max(), radii.max() + 1)
        weights = np.exp(-0.5 * (offsets / sigmas[:, None]) ** 2) * (np.abs(offsets) <= radii)
        weights = weights / weights.sum(1, keepdims=True)
        padded_indices = np.pad(np.arange(side), radii.max(), "reflect")
        padded = images.index_select(dim, to_device(padded_indices, images))
        images = torch.zeros_like(images)
        for start, weight in enumerate(_split_parameters(weights, images)):
            images.addcmul_(padded.narrow(dim, start, side), weight)
    return images


def simulate_low_resolution(images: Tensor, parameters: np.ndarray, generator: torch.Generator) -> Tensor:
    """Downsample each image and upsample it again. The parameters are one scale per axis."""
    size = images.shape[1:]
    upsampling_mode = "bilinear" if len(size) == 2 else "trilinear"
    results = []
    for image, scales in zip(images.split(1), parameters, strict=True):  # not batched: the downsampled sizes differ
        downsampled_size = np.rint(scales * size).clip(1).astype(int).tolist()
        downsampled = F.interpolate(image[None], downsampled_size, mode="nearest-exact")
        results.append(F.interpolate(downsampled, size, mode=upsampling_mode)[0])
    return torch.cat(results)
