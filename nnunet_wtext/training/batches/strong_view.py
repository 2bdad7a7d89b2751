"""Strong augmentation of the student's input, on the training device."""

import torch
from torch import Tensor
from torch.nn import functional as F

from nnunet_wtext.training.batches.batch import Batch


def _sample_uniform(shape: tuple[int, ...], device: torch.device, generator: torch.Generator) -> Tensor:
    """Sample uniformly from [-1, 1)."""
    return 2 * torch.rand(shape, generator=generator, device=device) - 1


def _sample_smooth_field(image: Tensor, num_channels: int, num_knots: int, generator: torch.Generator) -> Tensor:
    """Sample a (B, num_channels, *size) field in [-1, 1], interpolated between `num_knots` points per axis."""
    grid_size = [num_knots] * (image.ndim - 2)
    knots = _sample_uniform((len(image), num_channels, *grid_size), image.device, generator)
    mode = "bilinear" if image.ndim == 4 else "trilinear"
    return F.interpolate(knots, image.shape[2:], mode=mode, align_corners=True)


def augment_intensities(image: Tensor, generator: torch.Generator) -> Tensor:
    """Apply random gamma, bias field, contrast, brightness and noise. Padding, which is exactly 0, is unchanged."""
    dims = tuple(range(2, image.ndim))
    broadcast_shape = [*image.shape[:2]] + [1] * len(dims)
    gamma, contrast, brightness, noise = _sample_uniform((4, *broadcast_shape), image.device, generator)
    minimum = image.amin(dims, keepdim=True)
    maximum = image.amax(dims, keepdim=True)
    x = ((image - minimum) / (maximum - minimum + 1e-6)).pow((0.6 * gamma).exp())
    bias_field = _sample_smooth_field(image, num_channels=image.shape[1], num_knots=4, generator=generator)
    x = x * (0.4 * bias_field).exp()
    std, mean = torch.std_mean(x, dims, keepdim=True)
    original_std, original_mean = torch.std_mean(image, dims, keepdim=True)
    x = (x - mean) / (std + 1e-6) * original_std * (0.35 * contrast).exp() + original_mean + 0.3 * brightness
    x = x + 0.15 * noise * torch.randn(image.shape, generator=generator, device=image.device)
    return torch.where(image == 0, image, x)


def deform_batch(batch: Batch, strength: float, generator: torch.Generator) -> Batch:
    """Warp all tensors of `batch` by one random zoom and smooth displacement field per sample.

    `strength` is the maximum displacement, as a fraction of half of each side.
    """
    image = batch.image
    num_dimensions = image.ndim - 2
    zoom = _sample_uniform((len(image), num_dimensions, 1), image.device, generator)
    theta = torch.eye(num_dimensions, num_dimensions + 1, device=image.device) * (2 * strength * zoom).exp()
    displacement = _sample_smooth_field(image, num_channels=num_dimensions, num_knots=5, generator=generator)
    grid = F.affine_grid(theta, list(image.shape), align_corners=False) + strength * displacement.movedim(1, -1)
    images = F.grid_sample(torch.cat((batch.image, batch.clean), 1), grid, align_corners=False)
    targets = F.grid_sample(
        torch.cat((batch.target, batch.weight), 1), grid, mode="nearest", padding_mode="border", align_corners=False
    )
    image, clean = images.chunk(2, 1)
    return Batch(image=image, clean=clean, target=targets[:, :-1].to(batch.target.dtype), weight=targets[:, -1:])


def apply_strong_augmentation(batch: Batch, warp: float, generator: torch.Generator) -> Batch:
    """Augment the intensities of `batch.image`, then deform the whole batch with strength `warp` unless it is 0."""
    batch = batch._replace(image=augment_intensities(batch.image, generator))
    if warp:
        batch = deform_batch(batch, warp, generator)
    return batch
