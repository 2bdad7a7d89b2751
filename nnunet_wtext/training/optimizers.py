"""Optimizer construction, the learning rate schedule and the optimizer step."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nnunet_wtext.training.muon import Muon, get_hidden_kernels

MAX_GRADIENT_NORM = 12


def build_optimizer(
    name: str,
    model: nn.Module,
    *,
    learning_rate: float,
    weight_decay: float,
    num_input_channels: int,
    use_half_precision: bool,
) -> Optimizer:
    """Build "muon", "adamw" or "sgd". Each skips an overflowed step on the device, without synchronizing."""
    if name == "muon":
        kernels = dict.fromkeys(get_hidden_kernels(model, num_input_channels))  # an ordered set
        adamw_parameters = [parameter for parameter in model.parameters() if parameter not in kernels]
        dtype = torch.bfloat16 if use_half_precision else torch.float32
        return Muon(list(kernels), adamw_parameters, lr=learning_rate, weight_decay=weight_decay, dtype=dtype)
    fused = next(model.parameters()).device.type != "mps"
    if name == "adamw":
        return torch.optim.AdamW(model.parameters(), learning_rate, weight_decay=weight_decay, fused=fused)
    optimizer = torch.optim.SGD(
        model.parameters(), learning_rate, momentum=0.99, nesterov=True, weight_decay=weight_decay, fused=fused
    )
    for parameter in model.parameters():  # fused SGD would leave the buffers unset if it skipped its first step
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def merge_optimizer(optimizer: Optimizer, other: Optimizer) -> None:
    """Add the parameters and state of `other`, which must have equal parameter groups, to those of `optimizer`."""
    for group, other_group in zip(optimizer.param_groups, other.param_groups, strict=True):
        group["params"].extend(other_group["params"])
    optimizer.state.update(other.state)


class PolyLRScheduler:
    """nnU-Net's polynomial learning rate decay, applied at every step instead of every epoch."""

    def __init__(self, optimizer: Optimizer, initial_lr: float) -> None:
        self.optimizer = optimizer
        self.initial_lr = initial_lr

    def set_progress(self, progress: float) -> None:
        """Set the learning rate for `progress`, the completed fraction of the run."""
        for group in self.optimizer.param_groups:
            group["lr"] = self.initial_lr * max(0.0, 1 - progress) ** 0.9

    def step(self, epoch: int) -> None:
        """Do nothing. nnU-Net calls this at the start of each epoch."""


def run_optimizer_step(models: Sequence[nn.Module], optimizer: Optimizer, scaler: torch.amp.GradScaler) -> Tensor:
    """Clip each model's gradient, and update `models` if all are finite. Return whether they were, as a tensor."""
    scaler.unscale_(optimizer)
    norms = [nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM) for model in models]
    is_finite = torch.stack(norms).isfinite().all()
    if scaler.is_enabled() or is_finite:  # an enabled scaler skips a non-finite step itself
        scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
    return is_finite
