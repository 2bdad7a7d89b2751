"""Feature dropout zeroes whole channels between the encoder and the decoder, and only while it is active."""

import pytest
import torch

from nnunet_wtext.errors import WtextError
from nnunet_wtext.plans.topology import build_network
from nnunet_wtext.training.semi.feature_dropout import FeatureDropout
from tests.helpers import make_unet_architecture


@pytest.mark.parametrize("dimensions, residual", [(2, False), (3, True)])
def test_each_skip_channel_is_zeroed_or_rescaled(dimensions, residual):
    torch.manual_seed(0)
    network = build_network(make_unet_architecture(dimensions, residual), 1, 2, False)
    dropout = FeatureDropout(network.decoder)
    decoder_inputs = []
    network.decoder.register_forward_pre_hook(lambda _, arguments: decoder_inputs.append(arguments[0]))
    image = torch.randn(8, 1, *[8] * dimensions)
    with dropout.activate(image, 0.75, torch.Generator().manual_seed(0)):
        network(image)
    network(image)

    kept_channels = []
    for skip, perturbed, unperturbed in zip(network.encoder(image), *decoder_inputs, strict=True):
        assert torch.equal(unperturbed, skip)
        is_kept = perturbed.flatten(2).any(2)
        assert torch.equal(perturbed[is_kept], 4 * skip[is_kept])
        assert (is_kept != is_kept[0]).any()
        kept_channels.append(is_kept)
    assert torch.cat(kept_channels, 1).float().mean() == pytest.approx(0.25, abs=0.07)


def test_dropout_takes_effect_after_the_network_was_compiled():
    network = build_network(make_unet_architecture(2, strides=[[1, 1], [2, 2]]), 1, 2, False)
    dropout = FeatureDropout(network.decoder)
    torch.compiler.reset()
    compiled = torch.compile(network, backend="eager", fullgraph=True)
    image = torch.randn(2, 1, 4, 4)
    unperturbed = compiled(image)
    for seed in (0, 1):
        with dropout.activate(image, 0.5, torch.Generator().manual_seed(seed)):
            perturbed = compiled(image)
            torch.testing.assert_close(perturbed, network(image))
        assert not torch.allclose(perturbed, unperturbed)
    assert torch.equal(compiled(image), unperturbed)


def test_decoder_without_channel_counts_raises_only_on_use():
    dropout = FeatureDropout(torch.nn.Identity())
    context = dropout.activate(torch.zeros(1, 1, 2, 2), 0.5, torch.Generator())
    with pytest.raises(WtextError, match="output_channels"), context:
        pass
