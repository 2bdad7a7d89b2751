"""The patch-free network (Wang et al., MICCAI 2021), with sub-pixel heads."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from dynamic_network_architectures.building_blocks.residual_encoders import ResidualEncoder
from dynamic_network_architectures.building_blocks.unet_decoder import UNetDecoder
from dynamic_network_architectures.initialization.weight_init import InitWeights_He
from torch import Tensor, nn
from torch.nn import functional as F

from nnunet_wtext.architectures.blocks import build_auxiliary_decoder, build_auxiliary_encoder, build_zero_init_conv
from nnunet_wtext.architectures.half_grid import CoarseGridNetwork
from nnunet_wtext.architectures.interface import NetworkOutputs
from nnunet_wtext.architectures.padding import PaddingSpec
from nnunet_wtext.architectures.wavelet import compute_haar_bands

PADDING_LOGIT = 10.0
"""The magnitude of the logits that mark cropped padding as background."""


class GuidanceModule(nn.Module):
    """The paper's SGM: encodes a full-resolution center crop, a quarter of each axis, into the main bottleneck.

    `total_strides` is the ratio of the input size to the bottleneck size along each axis.
    """

    def __init__(self, main_encoder: Any, input_channels: int, total_strides: Sequence[int]) -> None:
        super().__init__()
        self.crop_divisors = [min(4, stride) for stride in total_strides]
        num_poolings_per_axis = [
            int(math.log2(stride // divisor)) for stride, divisor in zip(total_strides, self.crop_divisors, strict=True)
        ]
        num_stages = max(num_poolings_per_axis) + 1
        bottleneck_channels = main_encoder.output_channels[-1]
        features_per_stage = []
        strides = []
        for stage in range(num_stages):
            main_features = min(main_encoder.output_channels[0] * 2**stage, bottleneck_channels)
            features_per_stage.append(max(2, main_features // 2))
            strides.append([2 if stage >= num_stages - num_poolings else 1 for num_poolings in num_poolings_per_axis])
        self.encoder = build_auxiliary_encoder(
            main_encoder,
            input_channels,
            features_per_stage=features_per_stage,
            kernel_sizes=[3] * num_stages,
            strides=strides,
        )
        self.apply(InitWeights_He(1e-2))
        fused_channels = bottleneck_channels + features_per_stage[-1]
        self.join = build_zero_init_conv(main_encoder, fused_channels, bottleneck_channels)

    def crop_center(self, image: Tensor) -> Tensor:
        """Return the center of `image`, smaller by `crop_divisors` along each spatial axis."""
        for dim, divisor in enumerate(self.crop_divisors, start=2):
            crop_size = image.shape[dim] // divisor
            image = image.narrow(dim, (image.shape[dim] - crop_size) // 2, crop_size)
        return image

    def forward(self, image: Tensor, bottleneck: Tensor) -> Tensor:
        """Return `bottleneck` fused with the features of the center of the full-resolution `image`."""
        crop_features = self.encoder(self.crop_center(image))[-1]
        return bottleneck + self.join(torch.cat((bottleneck, crop_features), 1))


class PatchFreeNet(CoarseGridNetwork):
    """A residual encoder on the downsampled volume, with segmentation and super-resolution (SR) decoders.

    Args:
        downsampling: The factor of each axis between the input and the encoder's grid.
        smallest: The minimum padded input shape.
        regions: Whether the output channels are regions, with no background channel.
        bands: Downsample with the Haar transform in place of average pooling.
        guidance: Add a `GuidanceModule`.
        super_resolution: Add the SR decoder.
        **encoder_kwargs: The arguments of `ResidualEncoder`.
    """

    padding_spec: PaddingSpec

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        *,
        downsampling: Sequence[int],
        smallest: Sequence[int] = (),
        regions: bool = False,
        bands: bool = False,
        guidance: bool = True,
        super_resolution: bool = True,
        deep_supervision: bool = False,
        **encoder_kwargs: Any,
    ) -> None:
        super().__init__()
        self.downsampling = list(downsampling)
        self.regions = regions
        self.bands = bands
        channels_per_cell = input_channels * math.prod(downsampling)
        encoder_channels = channels_per_cell if bands else input_channels
        self.encoder = ResidualEncoder(encoder_channels, n_blocks_per_stage=1, return_skips=True, **encoder_kwargs)
        total_strides = [math.prod(strides) for strides in zip(downsampling, *self.encoder.strides, strict=True)]
        self.padding_spec = PaddingSpec(multiples=total_strides, min_shape=smallest or total_strides)
        self.decoder = UNetDecoder(self.encoder, num_classes, n_conv_per_stage=1, deep_supervision=deep_supervision)
        self.add_sub_pixel_head(num_classes)
        self.sr_decoder = build_auxiliary_decoder(self.encoder, channels_per_cell) if super_resolution else None
        self.apply(InitWeights_He(1e-2))
        self.zero_init_head()  # both outputs start as linear interpolation
        if self.sr_decoder is not None:
            nn.init.zeros_(self.sr_decoder.seg_layers[-1].weight)
        self.guidance = GuidanceModule(self.encoder, input_channels, total_strides) if guidance else None

    def forward(self, image: Tensor) -> Tensor | NetworkOutputs:
        """Return all outputs with deep supervision, and only the logits without it.

        For the logits of a 3D image, nnU-Net's zero padding is cropped first. Finding it synchronizes the GPU.
        """
        if self.decoder.deep_supervision:
            return self.compute_outputs(image)
        margins = self.padding_spec.compute_crop_margins(image) if image.ndim == 5 else []
        if not any(margins):
            return self.compute_logits(image)
        cropped_logits = self.compute_logits(F.pad(image, [-margin for margin in margins]))
        logits = F.pad(cropped_logits, margins, value=-PADDING_LOGIT)
        if not self.regions:
            logits[:, 0] = F.pad(cropped_logits[:, 0], margins, value=PADDING_LOGIT)
        return logits

    def compute_logits(self, image: Tensor) -> Tensor:
        """Return the full-resolution logits, without running the SR decoder."""
        return self.upsample_logits(self.compute_outputs(image, with_super_resolution=False))

    def compute_outputs(self, image: Tensor, with_super_resolution: bool = True) -> NetworkOutputs:
        """Return the logits and the SR output on the coarse grid, and their sub-pixel corrections.

        A coarse cell spans `downsampling` input voxels. The logits are (B, K, *coarse_shape), and their corrections
        (B, K * prod(downsampling), *coarse_shape).
        """
        if self.bands:
            downsampled = compute_haar_bands(image, self.downsampling)
        else:
            avg_pool = F.avg_pool2d if image.ndim == 4 else F.avg_pool3d
            downsampled = avg_pool(image, [*self.downsampling])
        skips = self.encoder(downsampled)
        if self.guidance is not None:
            skips[-1] = self.guidance(image, skips[-1])
        outputs = self.decode_skips(skips)
        if not with_super_resolution or self.sr_decoder is None:
            return outputs
        corrections = {**outputs.corrections, "super_resolution": self.sr_decoder(skips)}
        cell_means = downsampled[:, : image.shape[1]]
        return NetworkOutputs(outputs.main, {}, cell_means, corrections)  # torch 2.11 cannot compile _replace
