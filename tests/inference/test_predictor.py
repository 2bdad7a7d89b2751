from dataclasses import replace
from functools import partial

import pytest
import torch
from nnunetv2.inference import sliding_window_prediction
from torch import nn

from nnunet_wtext.errors import WtextError
from nnunet_wtext.inference.predictor import Predictor, compute_gaussian
from tests.helpers import CPU
from tests.inference.helpers import load_phantom_plan


@pytest.fixture
def plan(planned):
    return replace(load_phantom_plan(planned), patch_size=[8, 8, 8])


@pytest.mark.parametrize("patch_size", [(20, 28), (8, 40, 56)])
def test_gaussian_matches_nnunet(patch_size):
    expected = sliding_window_prediction.compute_gaussian(patch_size, 1 / 8, 10, device=CPU)
    torch.testing.assert_close(compute_gaussian(patch_size), expected, rtol=2e-3, atol=1e-6)


def test_uniform_windows_share_one_forward_pass(plan):
    network = nn.Conv3d(1, 3, 1)
    batch_sizes = []
    network.register_forward_hook(lambda module, inputs, output: batch_sizes.append(len(inputs[0])))
    image = torch.full((1, 8, 8, 40), -1.5)
    image[..., :3] = torch.randn(8, 8, 3)
    logits = Predictor([network], plan, mirror_axes=None, device=CPU, half=False).predict_logits(image)
    assert sum(batch_sizes) == 2
    torch.testing.assert_close(logits.float()[:, 1:, 1:, 1:], network(image)[:, 1:, 1:, 1:], atol=0.02, rtol=0.01)


@pytest.mark.parametrize("width", [8, 40])
def test_half_precision_overflow_falls_back_to_float32(plan, monkeypatch, width):
    monkeypatch.setattr("nnunet_wtext.inference.predictor.has_half_precision", lambda _: True)
    monkeypatch.setattr(torch, "autocast", partial(torch.autocast, dtype=torch.half))
    network = nn.Conv3d(1, 3, 1)
    image = 1e6 * torch.randn(1, 8, 8, width)
    predictor = Predictor([network], plan, mirror_axes=None, device=CPU)
    torch.testing.assert_close(predictor.predict_logits(image), network(image), atol=1, rtol=1e-4)
    nn.init.constant_(network.bias, torch.nan)
    with pytest.raises(WtextError, match="NaN"):
        predictor.predict_logits(image)
