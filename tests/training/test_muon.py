import pytest
import torch
from torch import nn

from nnunet_wtext.plans.topology import build_network
from nnunet_wtext.training.muon import Muon, get_hidden_kernels, orthogonalize_matrices
from tests.helpers import make_unet_architecture


@pytest.mark.parametrize("shape", [(8, 72), (72, 8)])
def test_newton_schulz_approximates_the_polar_factor(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalize_matrices(matrices) - u @ vh, 2).max() < 0.35


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (6, 4, 3, 3, 3)])
def test_steps_match_torch_muon_and_adamw(shape):
    torch.manual_seed(0)
    kernel = nn.Parameter(torch.randn(shape))
    bias = nn.Parameter(torch.randn(5))
    initial_matrix = kernel.detach().flatten(1).clone()
    reference_matrix = nn.Parameter(initial_matrix.clone())
    reference_bias = nn.Parameter(bias.detach().clone())
    settings = {"lr": 0.01, "weight_decay": 0.05}
    optimizers = (
        Muon([kernel], [bias], **settings),
        torch.optim.Muon([reference_matrix], adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW([reference_bias], **settings),
    )
    for _ in range(5):
        kernel.grad = torch.randn(shape)
        bias.grad = torch.randn(5)
        reference_matrix.grad = kernel.grad.flatten(1).clone()
        reference_bias.grad = bias.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    error = (kernel.flatten(1) - reference_matrix).norm()
    assert error < 0.03 * (reference_matrix - initial_matrix).norm()  # torch's Muon iterates in bfloat16
    torch.testing.assert_close(bias, reference_bias)


def test_hidden_kernels_exclude_the_stem_and_the_heads():
    network = build_network(make_unet_architecture(2), 3, 2, deep_supervision=True)
    kernels = set(get_hidden_kernels(network, 3))
    excluded = [name for name, weight in network.named_parameters() if weight.ndim > 1 and weight not in kernels]
    assert excluded == [
        "encoder.stages.0.0.convs.0.conv.weight",
        "decoder.seg_layers.0.weight",
        "decoder.seg_layers.1.weight",
    ]
