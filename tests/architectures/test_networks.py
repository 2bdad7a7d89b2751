"""The outputs and the inference cost of `XNetPlus`, `HaarUNet` and `PatchFreeNet`."""

import math
import re

import pytest
import torch
from acvl_utils.cropping_and_padding.padding import pad_nd_image
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from nnunet_wtext.architectures.cpu_kernels import optimize_for_cpu
from nnunet_wtext.architectures.interface import LogitsModule
from nnunet_wtext.architectures.sub_pixel import SubPixelOutput
from nnunet_wtext.plans.options import Options, get_preset
from nnunet_wtext.plans.topology import build_network
from nnunet_wtext.plans.wavelet import apply_stem_option, make_xnet_plus_architecture
from nnunet_wtext.plans.whole_volume import make_patch_free_architecture
from tests.helpers import make_unet_architecture

PAPER_OPTIONS = {key: value for key, value in get_preset("paper", 3).items() if key in Options.model_fields}
ANISOTROPIC_STRIDES = [[1, 1, 1], [1, 2, 2], [2, 2, 2], [1, 2, 2]]


def make_paper_xnet(backbone, **options):
    return make_xnet_plus_architecture(backbone, Options(**PAPER_OPTIONS | options))


def make_paper_patch_free(backbone, factors):
    return make_patch_free_architecture(backbone, factors, Options(**PAPER_OPTIONS))


def assert_every_parameter_gets_gradient(network, outputs):
    tensors = [*outputs.main, *outputs.sides.values(), *outputs.corrections.values()]
    sum(tensor.square().mean() for tensor in tensors).backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


def profile_inference(architecture, shape):
    """Return the FLOPs of `compute_logits`, and the names of the modules that ran as one string."""
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        network = LogitsModule(build_network(architecture, 1, 3))
        network(torch.empty(1, 1, *shape))
    return counter.get_total_flops(), " ".join(counter.get_flop_counts())


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("branches", [(), ("lf",), ("hf",), ("lf", "hf")])
@pytest.mark.parametrize(
    "shape, strides, side_shape", [((16, 24), None, (8, 12)), ((6, 16, 16), ANISOTROPIC_STRIDES, (6, 8, 8))]
)
def test_xnet_plus_returns_main_and_side_logits(residual, branches, shape, strides, side_shape):
    architecture = make_paper_xnet(make_unet_architecture(len(shape), residual, strides), branches=branches)
    network = build_network(architecture, 2, 3, deep_supervision=True)
    for parameter in network.parameters():
        nn.init.normal_(parameter)
    image = torch.randn(2, 2, *shape)
    outputs = network(image)
    assert outputs.main[0].shape == (2, 3, *shape)
    side_shapes = {name: logits.shape for name, logits in outputs.sides.items()}
    assert side_shapes == dict.fromkeys(branches, (2, 3, *side_shape))
    network.decoder.deep_supervision = False
    assert torch.equal(network(image), outputs.main[0])
    assert_every_parameter_gets_gradient(network, outputs)


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("shape, strides", [((16, 24), None), ((6, 16, 16), ANISOTROPIC_STRIDES)])
def test_haar_unet_predicts_full_resolution_with_fewer_flops(residual, shape, strides):
    backbone = make_unet_architecture(len(shape), residual, strides, width=16)
    architecture = apply_stem_option(backbone, Options(stem="haar"))
    network = build_network(architecture, 2, 3, deep_supervision=True)
    image = torch.randn(2, 2, *shape)
    outputs = network(image)
    network.decoder.deep_supervision = False
    assert network(image).shape == (2, 3, *shape)
    assert_every_parameter_gets_gradient(network, outputs)
    flops, _ = profile_inference(architecture, shape)
    backbone_flops, _ = profile_inference(backbone, shape)
    assert flops < 0.85 * backbone_flops


def test_xnet_plus_with_backbone_weights_equals_backbone():
    backbone = build_network(make_unet_architecture(), 1, 3)
    network = build_network(make_paper_xnet(make_unet_architecture()), 1, 3)
    image = torch.randn(1, 1, 8, 8, 8)
    assert not network.load_state_dict(backbone.state_dict(), strict=False).unexpected_keys
    assert torch.equal(network(image), backbone(image))


@pytest.mark.parametrize("factors", [[2, 2], [1, 2, 2], [2, 2, 2], [1, 4, 4]])
def test_patch_free_outputs_upsample_to_input_shape(factors):
    architecture = make_paper_patch_free(make_unet_architecture(len(factors)), factors)
    network = build_network(architecture, 2, 3, deep_supervision=True)
    image = torch.randn(2, 2, *[8 * factor for factor in factors])
    outputs = network(image)
    logits = SubPixelOutput(outputs.main[0], outputs.corrections["main"]).to_full_resolution(factors)
    super_resolution = SubPixelOutput(
        outputs.super_resolution, outputs.corrections["super_resolution"]
    ).to_full_resolution(factors)
    assert logits.shape == (2, 3, *image.shape[2:])
    assert super_resolution.shape == image.shape
    network.decoder.deep_supervision = False
    assert torch.equal(network(image), logits)
    assert_every_parameter_gets_gradient(network, outputs)


@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_patch_free_logits_are_invariant_to_padding(regions, seed):
    torch.manual_seed(seed)
    backbone = make_unet_architecture(strides=ANISOTROPIC_STRIDES)
    architecture = make_patch_free_architecture(backbone, [1, 2, 2], Options(), regions=regions, smallest=(1, 1, 33))
    network = build_network(architecture, 2, 3)
    scan = torch.randn(1, 2, *torch.randint(1, 40, (3,)).tolist())
    depth, height, _ = scan.shape[2:]
    minimal_shape = [max(2, math.ceil(depth / 2)) * 2, max(2, math.ceil(height / 16)) * 16, 48]
    small_image, small_slices = pad_nd_image(scan, minimal_shape, return_slicer=True)
    large_image, large_slices = pad_nd_image(scan, (44, 64, 80), return_slicer=True)
    logits = network(large_image)
    assert logits.shape[2:] == large_image.shape[2:]
    expected = network.compute_logits(small_image)[:, :, *small_slices[2:]]
    torch.testing.assert_close(logits[:, :, *large_slices[2:]], expected)
    corner_logits = logits[0, :, 0, 0, 0]
    if regions:
        torch.testing.assert_close(corner_logits.sigmoid(), torch.zeros(3), atol=1e-4, rtol=0)
    else:
        torch.testing.assert_close(corner_logits.softmax(0), torch.tensor([1.0, 0, 0]), atol=1e-4, rtol=0)


def test_guidance_crop_is_central_quarter():
    network = build_network(make_paper_patch_free(make_unet_architecture(), [2, 2, 2]), 1, 2)
    image = torch.randn(1, 1, 16, 32, 32)
    assert torch.equal(network.guidance.crop_center(image), image[..., 6:10, 12:20, 12:20])


def test_inference_skips_auxiliary_modules():
    backbone = make_unet_architecture(strides=[[1, 1, 1]] + [[2, 2, 2]] * 4, width=32)
    backbone_flops, _ = profile_inference(backbone, (64, 96, 96))
    flops, module_names = profile_inference(make_paper_xnet(backbone), (64, 96, 96))
    assert flops < 1.2 * backbone_flops
    assert re.search(r"lf.*encoder.stages.3", module_names)
    assert not re.search(r"(lf|hf).decoder.stages|hf\S*encoder.stages.2", module_names)
    flops, module_names = profile_inference(make_paper_patch_free(backbone, [2, 2, 2]), (128, 192, 192))
    assert flops < 1.2 * backbone_flops
    assert "guidance" in module_names
    assert "sr_decoder.stages" not in module_names


@pytest.mark.parametrize(
    "architecture",
    [
        make_paper_xnet(make_unet_architecture(2), wavelet="db2"),
        make_paper_patch_free(make_unet_architecture(2), [2, 2]),
    ],
)
@pytest.mark.parametrize("deep_supervision", [True, False])
def test_networks_compile_without_graph_break(architecture, deep_supervision):
    network = optimize_for_cpu(build_network(architecture, 1, 2, deep_supervision))
    image = torch.randn(2, 1, 16, 16)
    compiled = torch.compile(network, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(image), network(image), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("deep_supervision", [True, False])
def test_patch_free_compiles_at_most_two_graphs_for_many_shapes(deep_supervision):
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    architecture = make_paper_patch_free(make_unet_architecture(), [1, 2, 2])
    network = optimize_for_cpu(build_network(architecture, 1, 2, deep_supervision))
    compiled = torch.compile(network, backend=record_graph)
    for index, depth in enumerate(range(12, 40, 4)):
        image = torch.randn(1, 1, depth, 24 + 8 * index, 80 - 8 * index)
        torch.testing.assert_close(compiled(image), network(image), atol=1e-4, rtol=1e-4)
    assert 0 < len(graphs) <= 2
