import numpy as np
import pytest
import torch
from torch.nn import functional as F

from nnunet_wtext.architectures.padding import PaddingSpec


@pytest.mark.parametrize("nonzero_region", [np.s_[:0], np.s_[:3, 29:], np.s_[5:, :, 1:2], np.s_[:]])
def test_crop_margins_keep_every_nonzero_voxel(nonzero_region):
    image = torch.zeros(1, 2, 12, 32, 40)
    image[0, 1][nonzero_region] = -1
    padding_spec = PaddingSpec(multiples=(2, 8, 8), min_shape=(1, 1, 1))
    cropped = F.pad(image, [-margin for margin in padding_spec.compute_crop_margins(image)])
    assert cropped.sum() == image.sum()
    assert not any(np.mod(cropped.shape[2:], padding_spec.multiples))
