import numpy as np
import pytest
import pywt
import torch

from nnunet_wtext.architectures.wavelet import WaveletBands, compute_haar_bands, standardize_band


@pytest.mark.parametrize("wavelet", ["haar", "db2", "sym4", "bior2.2", "coif1"])
@pytest.mark.parametrize("shape, axes", [((5, 17, 33), (0, 1, 2)), ((5, 16, 32), (1, 2)), ((12, 7), (0, 1))])
def test_bands_match_pywavelets(wavelet, shape, axes):
    image = np.random.default_rng(0).normal(size=(2, 2, *shape))
    bands = pywt.dwtn(image, wavelet, mode="periodization", axes=[axis + 2 for axis in axes])
    low, high = WaveletBands(wavelet, axes)(torch.from_numpy(image))
    np.testing.assert_allclose(low, bands.pop("a" * len(axes)), atol=1e-10)
    np.testing.assert_allclose(high, sum(bands.values()), atol=1e-10)


def test_bands_are_spatially_aligned_with_input():
    image = torch.zeros(1, 2, 5, 17, 33)
    image[0, 1, 2, 10, 30] = 1
    for band in WaveletBands("haar", (0, 1, 2))(image):
        assert band.nonzero().tolist() == [[0, 1, 1, 5, 15]]


@pytest.mark.parametrize("value", [0.0, 3.7])
def test_standardized_bands_of_constant_image_are_near_zero(value):
    for band in WaveletBands("haar", (0, 1))(torch.full((1, 1, 8, 8), value)):
        assert standardize_band(band).abs().max() < 1e-3


@pytest.mark.parametrize("factors", [[2, 2], [1, 2, 2], [2, 2, 2]])
def test_haar_bands_match_pywavelets(factors):
    image = torch.randn(1, 1, *[6] * len(factors), dtype=torch.float64)
    axes = [axis for axis, factor in enumerate(factors) if factor == 2]
    expected = pywt.dwtn(image[0, 0].numpy(), "haar", axes=axes)
    ordered = [expected[key] for key in sorted(expected, key=lambda key: key[::-1])]
    np.testing.assert_allclose(compute_haar_bands(image, factors)[0] * 2 ** (len(axes) / 2), ordered, atol=1e-12)
