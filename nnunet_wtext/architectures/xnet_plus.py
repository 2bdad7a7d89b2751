"""XNet-Plus (Zhang et al.), with half-width side branches at the resolution of the wavelet bands."""

from collections.abc import Sequence
from typing import Any

import torch
from dynamic_network_architectures.initialization.weight_init import InitWeights_He
from torch import Tensor, nn

from nnunet_wtext.architectures.blocks import build_auxiliary_decoder, build_auxiliary_encoder, build_zero_init_conv
from nnunet_wtext.architectures.interface import NetworkOutputs, SegmentationNetwork, to_logits_list
from nnunet_wtext.architectures.wavelet import WaveletBands, standardize_band

MIN_STAGES = 3


class SideBranch(nn.Module):
    """A half-width U-Net that starts at the main encoder's second stage, and fuses with it at `fusion_stages`.

    Fusion is `skip + conv1x1(concat(main, side))`, for the skips of both decoders.
    """

    def __init__(self, main_encoder: Any, input_channels: int, num_classes: int, fusion_stages: range) -> None:
        super().__init__()
        self.fusion_stages = list(fusion_stages)
        features_per_stage = [max(features // 2, 2) for features in main_encoder.output_channels[1:]]
        self.encoder = build_auxiliary_encoder(
            main_encoder,
            input_channels,
            features_per_stage=features_per_stage,
            kernel_sizes=main_encoder.kernel_sizes[1:],
            strides=[1, *main_encoder.strides[2:]],
            n_conv_per_stage=[2] + [1] * (len(features_per_stage) - 1),
        )
        self.decoder = build_auxiliary_decoder(self.encoder, num_classes)
        self.apply(InitWeights_He(1e-2))
        channels = [(main_encoder.output_channels[stage], features_per_stage[stage - 1]) for stage in fusion_stages]
        self.to_main = nn.ModuleList(build_zero_init_conv(main_encoder, main + side, main) for main, side in channels)
        self.to_side = nn.ModuleList(build_zero_init_conv(main_encoder, main + side, side) for main, side in channels)

    def forward(self, x: Tensor, main_skips: list[Tensor], with_logits: bool) -> tuple[list[Tensor], Tensor | None]:
        """Return the fused `main_skips` and, if `with_logits`, this branch's logits for the wavelet band `x`."""
        main_skips = list(main_skips)
        blocks = list(self.encoder.stages)
        if not with_logits:
            blocks = blocks[: self.fusion_stages[-1]]
        side_skips = []
        for block in blocks:
            x = block(x)
            side_skips.append(x)
        for stage, to_main, to_side in zip(self.fusion_stages, self.to_main, self.to_side, strict=True):
            features = torch.cat((main_skips[stage], side_skips[stage - 1]), 1)
            main_skips[stage] = main_skips[stage] + to_main(features)
            if with_logits:
                side_skips[stage - 1] = side_skips[stage - 1] + to_side(features)
        logits = self.decoder(side_skips) if with_logits else None
        return main_skips, logits


class XNetPlus(SegmentationNetwork):
    """A U-Net, fused with a high-frequency branch in its shallow stages and a low-frequency branch in its deep ones.

    `encoder` and `decoder` keep the `state_dict` keys of the backbone, and the fusion weights start at zero.
    With a default nnU-Net model's weights, this network therefore initially computes the same logits.

    Args:
        backbone: A U-Net class of dynamic-network-architectures.
        branches: The side branches: any of "lf" and "hf".
        wavelet: A PyWavelets name.
        **backbone_kwargs: The arguments of `backbone`.
    """

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        *,
        backbone: Any,
        branches: Sequence[str] = ("lf", "hf"),
        wavelet: str = "haar",
        **backbone_kwargs: Any,
    ) -> None:
        super().__init__()
        unet = backbone(input_channels=input_channels, num_classes=num_classes, **backbone_kwargs)
        unet.apply(unet.initialize)
        self.encoder = unet.encoder
        self.decoder = unet.decoder
        self.branches = tuple(branches)
        num_stages = len(self.encoder.output_channels)
        middle_stage = (num_stages + 1) // 2
        fusion_stages = {"hf": range(1, middle_stage), "lf": range(middle_stage, num_stages)}
        downsampled_axes = [axis for axis, stride in enumerate(self.encoder.strides[1]) if stride > 1]
        self.bands = WaveletBands(wavelet, downsampled_axes)
        self.sides = nn.ModuleDict(
            {name: SideBranch(self.encoder, input_channels, num_classes, fusion_stages[name]) for name in branches}
        )

    def forward(self, image: Tensor) -> Tensor | NetworkOutputs:
        """Return all outputs with deep supervision, and only the logits without it."""
        return self.compute_outputs(image) if self.decoder.deep_supervision else self.compute_logits(image)

    def compute_logits(self, image: Tensor) -> Tensor:
        """Return the main logits, without running the side decoders."""
        return self.compute_outputs(image, with_side_logits=False).main[0]

    def compute_outputs(self, image: Tensor, with_side_logits: bool = True) -> NetworkOutputs:
        """Return the main logits of each scale and, if `with_side_logits`, those of each side branch."""
        skips = self.encoder(image)
        side_logits = {}
        if self.branches:
            low, high = (standardize_band(band) for band in self.bands(image))
            side_inputs = {"lf": low + 0.2 * high, "hf": high + 0.5 * low}
            for name, branch in self.sides.items():
                skips, logits = branch(side_inputs[name], skips, with_logits=with_side_logits)
                if with_side_logits:
                    side_logits[name] = logits
        return NetworkOutputs(to_logits_list(self.decoder(skips)), sides=side_logits)
