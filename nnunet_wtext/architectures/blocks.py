"""Builders for the auxiliary parts of `XNetPlus` and `PatchFreeNet`."""

from collections.abc import Sequence
from typing import Any

from dynamic_network_architectures.building_blocks.plain_conv_encoder import PlainConvEncoder
from dynamic_network_architectures.building_blocks.unet_decoder import UNetDecoder
from torch import nn

_INHERITED_ATTRIBUTES = (
    "conv_bias",
    "norm_op",
    "norm_op_kwargs",
    "dropout_op",
    "dropout_op_kwargs",
    "nonlin",
    "nonlin_kwargs",
)


def build_auxiliary_encoder(
    main_encoder: Any,
    input_channels: int,
    *,
    features_per_stage: Sequence[int],
    kernel_sizes: Sequence[Any],
    strides: Sequence[Any],
    n_conv_per_stage: Sequence[int] | int = 1,
) -> Any:
    """Build a `PlainConvEncoder` with the convolution, norm, dropout and nonlinearity of `main_encoder`."""
    inherited = {name: getattr(main_encoder, name) for name in _INHERITED_ATTRIBUTES}
    return PlainConvEncoder(
        input_channels=input_channels,
        n_stages=len(features_per_stage),
        features_per_stage=features_per_stage,
        conv_op=main_encoder.conv_op,
        kernel_sizes=kernel_sizes,
        strides=strides,
        n_conv_per_stage=n_conv_per_stage,
        return_skips=True,
        **inherited,
    )


def build_auxiliary_decoder(encoder: Any, output_channels: int) -> Any:
    """Build a `UNetDecoder` with one convolution per stage and only the highest-resolution head."""
    decoder = UNetDecoder(encoder, output_channels, n_conv_per_stage=1, deep_supervision=False)
    decoder.seg_layers = decoder.seg_layers[-1:]  # DDP fails on unused parameters
    return decoder


def build_zero_init_conv(main_encoder: Any, input_channels: int, output_channels: int) -> nn.Module:
    """Build a 1x1 convolution with zero weights, so that a residual connection through it starts as the identity."""
    conv = main_encoder.conv_op(input_channels, output_channels, kernel_size=1, bias=False)
    nn.init.zeros_(conv.weight)
    return conv
