"""Layers that are faster on a CPU than torch's own, and keep its activations channels-last."""

import functools
import math
from typing import Any, TypeGuard

import torch
from dynamic_network_architectures.building_blocks.simple_conv_blocks import ConvDropoutNormReLU
from torch import Tensor, nn
from torch.nn import functional as F

_NARROW_CONV_CHANNEL_LIMIT = 32
"""A convolution with fewer output channels becomes a `NarrowConv3d`."""
_MAX_ELEMENTS_PER_CHUNK = 2**20
_MAX_ELEMENTS_PER_ROW = 256
"""Enough to fill the vector registers, however few the channels."""


def _to_rows(x: Tensor) -> Tensor:
    """Reshape (B, C, ...) to (B, rows, voxels per row, C). The result is a view if `x` is channels-last."""
    num_channels = x.shape[1]
    max_exponent = max(0, (_MAX_ELEMENTS_PER_ROW // num_channels).bit_length() - 1)
    voxels_per_row = math.gcd(math.prod(x.shape[2:]), 2**max_exponent)
    return x.movedim(1, -1).contiguous().view(len(x), -1, voxels_per_row, num_channels)


def _from_rows(rows: Tensor, shape: torch.Size) -> Tensor:
    """Invert `_to_rows`: return a channels-last view of `rows` with `shape` (B, C, ...)."""
    return rows.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def _compute_channel_mean(rows: Tensor) -> Tensor:
    """Return the (B, 1, 1, C) spatial mean of `rows`, in float32 or higher precision."""
    column_sums = rows.sum(1, keepdim=True).to(torch.promote_types(rows.dtype, torch.float32))
    return column_sums.sum(2, keepdim=True) / (rows.shape[1] * rows.shape[2])


def _expand_to_row(channel_values: Tensor, rows: Tensor) -> Tensor:
    """Repeat (B, 1, 1, C) `channel_values` to one contiguous row, with the length and dtype of those in `rows`."""
    return channel_values.to(rows.dtype).expand(len(rows), 1, *rows.shape[2:]).contiguous()


def _scale_and_shift(rows: Tensor, scale: Tensor, shift: Tensor, out: Tensor) -> Tensor:
    """Write `rows * scale + shift` to `out`. `scale` and `shift` are (B, 1, 1, C)."""
    return torch.addcmul(_expand_to_row(shift, rows), rows, _expand_to_row(scale, rows), out=out)


class _InstanceNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        rows = _to_rows(x)
        memory_format = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
        output = torch.empty_like(x, memory_format=memory_format)
        output_rows = _to_rows(output)
        mean = _compute_channel_mean(rows)
        squared_deviations = torch.sub(rows, _expand_to_row(mean, rows), out=output_rows).square_()
        inverse_std = (_compute_channel_mean(squared_deviations) + eps).rsqrt()
        scale = weight * inverse_std
        _scale_and_shift(rows, scale, bias - mean * scale, out=output_rows)
        ctx.save_for_backward(rows, mean, inverse_std, scale)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        rows, mean, inverse_std, scale = ctx.saved_tensors
        grad_rows = _to_rows(grad_output)
        buffer = grad_rows * rows
        mean_grad_bias = _compute_channel_mean(grad_rows)
        mean_grad_weight = (_compute_channel_mean(buffer) - mean_grad_bias * mean) * inverse_std
        slope = -scale * mean_grad_weight * inverse_std
        grad_input = _scale_and_shift(rows, slope, -scale * mean_grad_bias - slope * mean, out=buffer)
        grad_input.addcmul_(grad_rows, _expand_to_row(scale, rows))
        num_voxels = rows.shape[1] * rows.shape[2]
        grad_weight = num_voxels * mean_grad_weight.sum((0, 1, 2))
        grad_bias = num_voxels * mean_grad_bias.sum((0, 1, 2))
        return _from_rows(grad_input, grad_output.shape), grad_weight, grad_bias, None


def _normalize_in_place(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Apply instance norm without autograd. The variance is computed in chunks that stay in the CPU cache."""
    rows = _to_rows(x)
    mean = _compute_channel_mean(rows)
    mean_row = _expand_to_row(mean, rows)
    rows_per_chunk = max(1, _MAX_ELEMENTS_PER_CHUNK // rows[:, 0].numel())
    variance = sum(
        _compute_channel_mean((chunk - mean_row).square_()) * (chunk.shape[1] / rows.shape[1])
        for chunk in rows.split(rows_per_chunk, 1)
    )
    scale = weight * (variance + eps) ** -0.5
    _scale_and_shift(rows, scale, bias - mean * scale, out=rows)
    return _from_rows(rows, x.shape)


class ChannelsLastInstanceNorm(nn.Module):
    """Instance norm that shares the parameters of `norm`, and keeps CPU activations channels-last.

    CPU convolutions are fastest in that format, but torch's instance norm copies out of it, and its group
    norm is slow on few channels and loses precision on large volumes.
    """

    def __init__(self, norm: nn.InstanceNorm2d | nn.InstanceNorm3d) -> None:
        super().__init__()
        self.weight = norm.weight
        self.bias = norm.bias
        self.eps = norm.eps
        self.inplace = False
        """Overwrite the input in inference mode. Set it only if no other layer reads that tensor."""

    def forward(self, x: Tensor) -> Tensor:
        """Normalize each channel of each sample."""
        if not x.is_cpu or torch.compiler.is_compiling():
            return F.instance_norm(x, weight=self.weight, bias=self.bias, eps=self.eps)
        if self.inplace and torch.is_inference_mode_enabled():
            return _normalize_in_place(x, self.weight, self.bias, self.eps)
        return _InstanceNormFunction.apply(x, self.weight, self.bias, self.eps)


class NarrowConv3d(nn.Conv3d):
    """Uses oneDNN for a CPU batch of one. torch would unfold a small input: several times slower with few channels."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if len(input) > 1 or not input.is_cpu or input.dtype == torch.float64 or torch.compiler.is_compiling():
            return super()._conv_forward(input, weight, bias)
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
        if bias is not None:
            bias = bias.to(dtype)
        padding: Any = self.padding
        return torch.mkldnn_convolution(
            input.to(dtype), weight.to(dtype), bias, padding, self.stride, self.dilation, self.groups
        )


class ChannelsLastAvgPool3d(nn.AvgPool3d):
    """Non-overlapping average pooling. torch's own would first copy a CPU tensor out of channels-last format."""

    def forward(self, input: Tensor) -> Tensor:
        """Average each cell of `kernel_size` voxels."""
        kernel_size: Any = self.kernel_size
        if (
            not input.is_cpu
            or torch.compiler.is_compiling()
            or any(size % kernel for size, kernel in zip(input.shape[2:], kernel_size, strict=True))
        ):
            return super().forward(input)
        x = input.movedim(1, -1)
        for dim, kernel in enumerate(kernel_size, start=1):
            x = functools.reduce(torch.add, x.unflatten(dim, (-1, kernel)).unbind(dim + 1))
        return (x / math.prod(kernel_size)).movedim(-1, 1)


def _is_non_overlapping_avg_pool(module: nn.Module) -> bool:
    if type(module) is not nn.AvgPool3d or isinstance(module.kernel_size, int):
        return False
    return module.kernel_size == module.stride and not module.padding


def _is_narrow_conv(module: nn.Module) -> bool:
    if type(module) is not nn.Conv3d or not torch.backends.mkldnn.is_available():
        return False
    has_explicit_zero_padding = module.padding_mode == "zeros" and isinstance(module.padding, tuple)
    return module.out_channels < _NARROW_CONV_CHANNEL_LIMIT and has_explicit_zero_padding


def _has_redundant_bias(block: nn.Module) -> bool:
    """Return whether instance norm cancels the convolution's bias, whose gradient is then zero but costs a pass."""
    if not isinstance(block, ConvDropoutNormReLU) or block.conv.bias is None or len(block.all_modules) < 2:
        return False
    return _is_replaceable_instance_norm(block.all_modules[1])


def _is_replaceable_instance_norm(module: nn.Module) -> TypeGuard[nn.InstanceNorm2d | nn.InstanceNorm3d]:
    if not isinstance(module, nn.InstanceNorm2d | nn.InstanceNorm3d):
        return False
    return module.affine and not module.track_running_stats


def optimize_for_cpu(network: nn.Module) -> nn.Module:
    """Replace norms, average pools and narrow convolutions in place, and freeze redundant biases.

    Returns `network`, whose `state_dict` is unchanged.
    """
    replacements: dict[nn.Module, ChannelsLastInstanceNorm] = {}  # a block registers its norm under two names
    for module in list(network.modules()):
        if _is_narrow_conv(module):
            module.__class__ = NarrowConv3d
        if _is_non_overlapping_avg_pool(module):
            module.__class__ = ChannelsLastAvgPool3d
        if _has_redundant_bias(module):
            module.get_parameter("conv.bias").requires_grad_(False)
        for name, child in list(module.named_children()):
            if _is_replaceable_instance_norm(child):
                norm = replacements.setdefault(child, ChannelsLastInstanceNorm(child))
                if isinstance(module, ConvDropoutNormReLU):
                    norm.inplace = True
                setattr(module, name, norm)
    return network
