"""Initialize the student network, and wrap it for `torch.compile` and distributed training."""

from typing import Any, cast

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nnunet_wtext.architectures.interface import as_segmentation_network
from nnunet_wtext.integration import compat
from nnunet_wtext.plans.labels import LabelManager


@torch.no_grad()
def init_background_bias(model: Any, labels: LabelManager, logit: float) -> None:
    """Set the biases of the output layers so that `model` initially favours the background by `logit`."""
    for head in model.decoder.seg_layers:
        if labels.has_regions:
            head.bias[: labels.num_segmentation_heads] = -logit
        else:
            head.bias[0] = logit


def has_variable_input_size(model: nn.Module) -> bool:
    """Return whether `model` trains on whole 3D scans, whose padded shape differs between batches."""
    padding_spec = as_segmentation_network(model).padding_spec
    return padding_spec is not None and len(padding_spec.multiples) == 3


def compile_module(module: nn.Module, *, static: bool) -> nn.Module:
    """Compile `module`. Without `static`, a second batch size makes torch compile later graphs with dynamic shapes."""
    compat.set_compile_cache_directory()
    return cast(nn.Module, torch.compile(module, dynamic=False if static else None))


def wrap_network(model: nn.Module, device: torch.device, *, compile: bool, distributed: bool) -> nn.Module:
    """Wrap `model` in `torch.compile` if `compile`, and then in `DistributedDataParallel` if `distributed`."""
    network = model
    if compile:
        network = compile_module(model, static=not has_variable_input_size(model))
    if distributed:
        network = DistributedDataParallel(network, device_ids=[device] if device.type == "cuda" else None)
    return network
