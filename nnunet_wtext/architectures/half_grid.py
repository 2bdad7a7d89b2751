"""The base class of networks that work on a downsampled grid, and predict every voxel through a sub-pixel head."""

import math
from typing import Any

from torch import Tensor, nn

from nnunet_wtext.architectures.interface import NetworkOutputs, SegmentationNetwork, to_logits_list
from nnunet_wtext.architectures.sub_pixel import SubPixelOutput


class CoarseGridNetwork(SegmentationNetwork):
    """An encoder and a decoder on a grid of cells. A cell spans `downsampling` input voxels along each axis."""

    encoder: Any
    decoder: Any

    def add_sub_pixel_head(self, num_classes: int) -> None:
        """Replace the highest-resolution head with one that also predicts a correction for each voxel of a cell."""
        self.num_logit_channels = num_classes
        self.num_correction_channels = num_classes * math.prod(self.downsampling)
        self.decoder.seg_layers[-1] = self.encoder.conv_op(
            self.encoder.output_channels[0], self.num_logit_channels + self.num_correction_channels, kernel_size=1
        )

    def zero_init_head(self) -> None:
        """Zero the weights of the corrections, so that the head starts as linear interpolation."""
        nn.init.zeros_(self.decoder.seg_layers[-1].weight[self.num_logit_channels :])

    def decode_skips(self, skips: list[Tensor]) -> NetworkOutputs:
        """Run the decoder, and split the sub-pixel head's channels into logits and corrections."""
        head_output, *coarser_logits = to_logits_list(self.decoder(skips))
        logits, corrections = head_output.split([self.num_logit_channels, self.num_correction_channels], 1)
        return NetworkOutputs([logits, *coarser_logits], corrections={"main": corrections})

    def upsample_logits(self, outputs: NetworkOutputs) -> Tensor:
        """Return the main logits of `outputs` at the input's resolution."""
        return SubPixelOutput(outputs.main[0], outputs.corrections["main"]).to_full_resolution(self.downsampling)

    def forward(self, image: Tensor) -> Tensor | NetworkOutputs:
        """Return all outputs with deep supervision, and only the logits without it."""
        return self.compute_outputs(image) if self.decoder.deep_supervision else self.compute_logits(image)
