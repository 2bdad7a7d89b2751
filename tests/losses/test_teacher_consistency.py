"""Mean Teacher's loss and ramp-up against naive formulas."""

import math

import numpy as np
import pytest
import torch

from nnunet_wtext.losses.consistency import compute_ramp_up, compute_squared_error_loss
from nnunet_wtext.losses.segmentation import SegmentationLoss


@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("shape", [(4, 6), (2, 3, 4)])
def test_squared_error_loss_matches_naive_formula(regions, shape):
    torch.manual_seed(0)
    logits = 2 * torch.randn(2, 3, *shape)
    target = torch.rand(2, 3, *shape)
    weight = torch.randint(3, (2, 1, *shape)) / 2
    total = 0.0
    for sample, *voxel in np.ndindex(2, *shape):
        exponentials = np.exp(logits[sample, :, *voxel].double().numpy())
        probabilities = exponentials / (1 + exponentials if regions else exponentials.sum())
        squared_error = ((probabilities - target[sample, :, *voxel].numpy()) ** 2).sum()
        total += float(weight[sample, 0, *voxel]) * squared_error
    loss = compute_squared_error_loss(SegmentationLoss(regions), [logits], target, weight)
    assert float(loss) == pytest.approx(total / float(weight.sum()), rel=1e-5)


def test_squared_error_loss_without_weight_is_zero_and_gives_every_scale_a_gradient():
    scales = [torch.randn(1, 2, size, size, requires_grad=True) for size in (4, 2)]
    loss = compute_squared_error_loss(SegmentationLoss(), scales, torch.rand(1, 2, 4, 4), torch.zeros(1, 1, 4, 4))
    loss.backward()
    assert loss == 0
    assert all(scale.grad.eq(0).all() for scale in scales)


def test_ramp_up_is_a_clipped_gaussian():
    expected = [math.exp(-5), math.exp(-5), math.exp(-1.25), 1, 1]
    assert [compute_ramp_up(fraction) for fraction in (-1, 0, 0.5, 1, 3)] == pytest.approx(expected)
