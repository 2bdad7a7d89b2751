import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from nnunet_wtext.architectures.sub_pixel import SubPixelOutput


def test_full_resolution_is_interpolation_plus_pixel_shuffle():
    coarse = torch.randn(2, 3, 5, 4)
    corrections = torch.randn(2, 4, 3, 5, 4)
    expected = F.interpolate(coarse, scale_factor=2, mode="bilinear")
    expected += F.pixel_shuffle(corrections.transpose(1, 2).flatten(1, 2), 2)
    torch.testing.assert_close(SubPixelOutput(coarse, corrections.flatten(1, 2)).to_full_resolution([2, 2]), expected)


@pytest.mark.parametrize("factors", [[2, 2], [1, 2, 2], [2, 2, 2], [2, 1, 4]])
def test_sampling_at_offset_equals_slicing_full_resolution(factors):
    coarse_shape = (3, 5, 4)[: len(factors)]
    output = SubPixelOutput(torch.randn(2, 3, *coarse_shape), torch.randn(2, 3 * math.prod(factors), *coarse_shape))
    full_resolution = output.to_full_resolution(factors)
    for offset in np.ndindex(*factors):
        slices = [slice(index, None, factor) for index, factor in zip(offset, factors, strict=True)]
        torch.testing.assert_close(output.sample_at_offset(offset, factors), full_resolution[:, :, *slices])
