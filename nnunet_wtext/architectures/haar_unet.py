"""A U-Net that works on the Haar bands of its input, and still predicts every voxel."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nnunet_wtext.architectures.half_grid import CoarseGridNetwork
from nnunet_wtext.architectures.interface import NetworkOutputs
from nnunet_wtext.architectures.wavelet import compute_haar_bands

_PER_STAGE_KWARGS = ("features_per_stage", "kernel_sizes", "n_conv_per_stage", "n_blocks_per_stage")


class HaarUNet(CoarseGridNetwork):
    """A U-Net without its full-resolution stage, which is the most expensive one.

    One level of the Haar transform replaces that stage's encoder, and a sub-pixel head its decoder.

    Args:
        backbone: A U-Net class of dynamic-network-architectures.
        strides: The strides of the complete U-Net. Those of the second stage become the Haar transform's factors.
        **backbone_kwargs: The other arguments of the complete U-Net.
    """

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        *,
        backbone: Any,
        strides: Sequence[Sequence[int]],
        **backbone_kwargs: Any,
    ) -> None:
        super().__init__()
        self.downsampling = list(strides[1])
        for key in _PER_STAGE_KWARGS:
            if key in backbone_kwargs:
                backbone_kwargs[key] = backbone_kwargs[key][1:]
        backbone_kwargs["n_stages"] = len(strides) - 1
        backbone_kwargs["n_conv_per_stage_decoder"] = backbone_kwargs["n_conv_per_stage_decoder"][:-1]
        unet = backbone(
            input_channels=input_channels * math.prod(self.downsampling),
            num_classes=num_classes,
            strides=[strides[0], *strides[2:]],
            **backbone_kwargs,
        )
        self.encoder = unet.encoder
        self.decoder = unet.decoder
        self.add_sub_pixel_head(num_classes)
        self.apply(unet.initialize)
        self.zero_init_head()

    def compute_logits(self, image: Tensor) -> Tensor:
        """Return the full-resolution logits."""
        return self.upsample_logits(self.compute_outputs(image))

    def compute_outputs(self, image: Tensor) -> NetworkOutputs:
        """Return the logits on the coarse grid, and their sub-pixel corrections."""
        return self.decode_skips(self.encoder(compute_haar_bands(image, self.downsampling)))
