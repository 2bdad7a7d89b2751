"""One level of the discrete wavelet transform, as torch operations."""

from collections.abc import Sequence

import pywt
import torch
from torch import Tensor, nn


class WaveletBands(nn.Module):
    """Splits an image into LF, the approximation, and HF, the sum of all detail bands.

    Equals `pywt.dwtn(..., mode="periodization")` over the given spatial `axes`, each of which is halved.
    The sum of all bands is separable with the filter `low + high`, so two passes suffice for any number of bands.
    """

    def __init__(self, wavelet: str, axes: Sequence[int]) -> None:
        super().__init__()
        filters = pywt.Wavelet(wavelet)
        self.low_taps = [float(tap) for tap in reversed(filters.dec_lo)]
        high_taps = [float(tap) for tap in reversed(filters.dec_hi)]
        self.sum_taps = [low + high for low, high in zip(self.low_taps, high_taps, strict=True)]
        self.dims = [axis + 2 for axis in axes]

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the LF and HF bands of `image` (B, C, ...)."""
        low_band = image
        band_sum = image
        for dim in self.dims:
            low_band = _filter_and_downsample(low_band, self.low_taps, dim)
            band_sum = _filter_and_downsample(band_sum, self.sum_taps, dim)
        return low_band, band_sum - low_band


def _filter_and_downsample(x: Tensor, taps: list[float], dim: int) -> Tensor:
    """Correlate `x` with `taps` along `dim`, with stride 2 and periodic padding. An odd size repeats its last voxel."""
    size = x.shape[dim]
    even_size = size + size % 2
    padding = len(taps) // 2 - 1
    if padding or even_size != size:
        indices = torch.arange(-padding, even_size + padding, device=x.device) % even_size
        x = x.index_select(dim, indices.clamp(max=size - 1))
    leading_slices = (slice(None),) * dim
    terms = []
    for start, tap in enumerate(taps):
        if tap != 0:
            terms.append(x[(*leading_slices, slice(start, start + even_size - 1, 2))] * tap)
    return sum(terms[1:], terms[0])


def standardize_band(band: Tensor) -> Tensor:
    """Scale `band` to zero mean and unit variance per sample and channel. A constant band stays finite."""
    spatial_dims = tuple(range(2, band.ndim))
    centered = band - band.mean(spatial_dims, keepdim=True)
    variance = centered.square().mean(spatial_dims, keepdim=True)
    return centered * torch.rsqrt(variance + 1e-5)


def compute_haar_bands(image: Tensor, factors: Sequence[int]) -> Tensor:
    """Return all Haar bands as channels, on a grid that is coarser by `factors`. The transform is lossless.

    Each band is a half-sum or half-difference along each axis, so the first C channels are the cell means.
    """
    for dim, factor in enumerate(factors, start=2):
        for _ in range(factor.bit_length() - 1):
            even, odd = (0.5 * image).unflatten(dim, (-1, 2)).unbind(dim + 1)
            image = torch.cat((even + odd, even - odd), 1)
    return image
