"""The Muon optimizer (Jordan et al., 2024) for convolutional networks."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

MOMENTUM = 0.95
ADAMW_RMS = 0.2
"""Typical RMS of an AdamW update. Muon's updates are scaled to it, so that both use one learning rate."""
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of (N, rows, columns) `matrices` close to 1 by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x


def get_hidden_kernels(network: nn.Module, num_input_channels: int) -> list[nn.Parameter]:
    """Return the weights of all convolutions except the output layers and those whose input is the image."""
    named_parameters = network.named_parameters(remove_duplicate=False)
    head_ids = {id(parameter) for name, parameter in named_parameters if "seg_layers." in name}
    conv_types = nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d
    convolutions = [module for module in network.modules() if isinstance(module, conv_types)]
    return [
        conv.weight  # type: ignore[misc]
        for conv in convolutions[1:]
        if conv.in_channels > max(2, num_input_channels) and id(conv.weight) not in head_ids
    ]


class Muon(torch.optim.Optimizer):
    """Orthogonalized Nesterov momentum for convolution kernels, and AdamW for the other parameters.

    `torch.optim.Muon` accepts only matrices, and makes `GradScaler` synchronize with the device. This class skips
    an overflowed step on the device, as torch's fused optimizers do. Gradients must be unscaled before `step`.

    Args:
        kernels: Updated by Muon. Each is flattened to a matrix of its first axis by the remaining axes.
        adamw_parameters: Updated by AdamW.
        dtype: Precision of the Newton-Schulz iteration.
    """

    _step_supports_amp_scaling = True

    def __init__(
        self,
        kernels: list[nn.Parameter],
        adamw_parameters: list[nn.Parameter],
        *,
        lr: float,
        weight_decay: float,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__([{"params": kernels}, {"params": adamw_parameters}], {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype
        for group in self.param_groups:
            group["fused"] = adamw_parameters[0].device.type != "mps"  # keeps the state's `step` on the device
        for kernel in kernels:
            self.state[kernel]["momentum_buffer"] = torch.zeros_like(kernel)
        for parameter in adamw_parameters:
            self.state[parameter]["exp_avg"] = torch.zeros_like(parameter)
            self.state[parameter]["exp_avg_sq"] = torch.zeros_like(parameter)
            self.state[parameter]["step"] = parameter.new_zeros(())

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Update the parameters, unless `GradScaler` has found a non-finite gradient. `closure` is ignored."""
        found_inf = getattr(self, "found_inf", None)
        self._step_muon(self.param_groups[0], found_inf)
        self._step_adamw(self.param_groups[1], found_inf)

    def _step_muon(self, group: dict[str, Any], found_inf: Tensor | None) -> None:
        kernels_by_shape = defaultdict(list)
        for kernel in group["params"]:
            if kernel.grad is not None:
                kernels_by_shape[kernel.shape].append(kernel)
        for shape, kernels in kernels_by_shape.items():
            buffers = [self.state[kernel]["momentum_buffer"] for kernel in kernels]
            previous_momentum = torch.stack(buffers)
            gradient = torch.stack([kernel.grad for kernel in kernels])
            momentum = gradient.add(previous_momentum, alpha=MOMENTUM)
            nesterov = gradient.add_(momentum, alpha=MOMENTUM).flatten(2)
            direction = orthogonalize_matrices(nesterov.to(self.dtype)).reshape(-1, *shape)
            scale = ADAMW_RMS * max(nesterov.shape[1:]) ** 0.5
            update = torch.stack(kernels).mul_(group["weight_decay"]).add_(direction, alpha=scale)
            if found_inf is not None:
                momentum = previous_momentum.where(found_inf > 0, momentum)
                update.masked_fill_(found_inf > 0, 0)
            torch._foreach_copy_(buffers, momentum.unbind())
            torch._foreach_add_(kernels, update.unbind(), alpha=-group["lr"])

    def _step_adamw(self, group: dict[str, Any], found_inf: Tensor | None) -> None:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        states = [self.state[parameter] for parameter in parameters]
        adamw(
            params=parameters,
            grads=[parameter.grad for parameter in parameters],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=group["fused"],
            found_inf=found_inf,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )
