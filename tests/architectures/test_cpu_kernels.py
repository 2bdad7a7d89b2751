import copy

import pytest
import torch
from torch import nn

from nnunet_wtext.architectures.cpu_kernels import optimize_for_cpu
from nnunet_wtext.plans.topology import build_network
from tests.helpers import make_unet_architecture


def get_gradients(network):
    """Return each parameter's gradient, with zeros for a frozen one."""
    return [
        torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in network.parameters()
    ]


@pytest.mark.parametrize("shape", [(12, 20), (8, 12, 20), (4, 12, 28)])
@pytest.mark.parametrize("residual", [False, True])
def test_optimization_preserves_outputs_gradients_and_state_dict(shape, residual):
    torch.manual_seed(0)
    architecture = make_unet_architecture(len(shape), residual, width=6)
    original = build_network(architecture, 2, 3, deep_supervision=True).double()
    for parameter in original.parameters():
        nn.init.normal_(parameter)
    optimized = optimize_for_cpu(copy.deepcopy(original))
    image = torch.randn(2, 2, *shape).double()
    results = []
    for network in (original, optimized):
        outputs = network(image)
        sum(output.sin().sum() for output in outputs).backward()
        results.append((outputs, network.state_dict(), get_gradients(network)))
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-6)


def test_optimization_preserves_results_at_batch_size_one():
    torch.manual_seed(0)
    original = build_network(make_unet_architecture(residual=True), 2, 3, deep_supervision=True)
    image = torch.randn(1, 2, 8, 12, 20)
    results = []
    for network in (optimize_for_cpu(copy.deepcopy(original)), original):
        outputs = network(image)
        sum(output.sin().mean() for output in outputs).backward()
        results.append((outputs, get_gradients(network)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="no bfloat16 instructions")
@pytest.mark.parametrize("batch_size", [1, 2])
def test_optimization_preserves_bfloat16_accuracy(batch_size):
    torch.manual_seed(0)
    original = build_network(make_unet_architecture(width=8), 2, 3)
    image = torch.randn(batch_size, 2, 16, 32, 32)

    def compute_gradient(network, use_autocast):
        with torch.autocast("cpu", enabled=use_autocast):
            logits = network(image)
        logits.float().softmax(1)[:, 0].mul(image[:, 0]).mean().backward()
        assert (logits.dtype == torch.bfloat16) == use_autocast
        return torch.cat([gradient.flatten() for gradient in get_gradients(network)])

    float32_gradient = compute_gradient(copy.deepcopy(original), use_autocast=False)
    original_gradient = compute_gradient(copy.deepcopy(original), use_autocast=True)
    optimized_gradient = compute_gradient(optimize_for_cpu(copy.deepcopy(original)), use_autocast=True)
    assert (optimized_gradient - float32_gradient).norm() < 1.5 * (original_gradient - float32_gradient).norm()


def test_only_biases_before_instance_norm_are_frozen():
    architecture = make_unet_architecture(2)
    network = optimize_for_cpu(build_network(architecture, 1, 2))
    frozen_names = [name for name, parameter in network.named_parameters() if not parameter.requires_grad]
    assert frozen_names
    assert all(name.endswith(".conv.bias") for name in frozen_names)
    architecture["arch_kwargs"] |= {"norm_op": None, "norm_op_kwargs": None}
    network = optimize_for_cpu(build_network(architecture, 1, 2))
    assert all(parameter.requires_grad for parameter in network.parameters())


def test_instance_norm_is_accurate_on_large_volume():
    x = torch.randn(1, 2, 128, 128, 128) + 30
    norm = optimize_for_cpu(nn.Sequential(nn.InstanceNorm3d(2, affine=True)))
    torch.testing.assert_close(norm(x), nn.functional.instance_norm(x.double()).float(), atol=1e-4, rtol=0)
