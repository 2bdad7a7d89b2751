"""The interface through which trainers and predictors use a network."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from nnunet_wtext.architectures.padding import PaddingSpec
from nnunet_wtext.architectures.sub_pixel import SubPixelOutput


class NetworkOutputs(NamedTuple):
    """The outputs of a network in training."""

    main: list[Tensor]
    """The logits of each deep supervision scale, highest resolution first."""
    sides: Mapping[str, Tensor] = {}
    """The logits of each side branch."""
    super_resolution: Tensor | None = None
    """The super-resolution output."""
    corrections: Mapping[str, Tensor] = {}
    """The sub-pixel corrections of "main" and "super_resolution", if the network works on a downsampled grid."""

    def sample_at_offset(self, offset: Sequence[int], factors: Sequence[int]) -> "NetworkOutputs":
        """Sample `main[0]` and `super_resolution` at full resolution, at `offset` in each cell of size `factors`."""
        logits = SubPixelOutput(self.main[0], self.corrections["main"]).sample_at_offset(offset, factors)
        super_resolution = self.super_resolution
        if super_resolution is not None:
            super_resolution = SubPixelOutput(super_resolution, self.corrections["super_resolution"]).sample_at_offset(
                offset, factors
            )
        return NetworkOutputs([logits, *self.main[1:]], sides=self.sides, super_resolution=super_resolution)


class SegmentationNetwork(nn.Module):
    """The base class of the plugin's networks. Images are (B, C, *spatial), in 2D or 3D."""

    branches: Sequence[str] = ()
    """The names of the side outputs."""
    downsampling: Sequence[int] = ()
    """The factor of each axis, if the network works on a downsampled grid."""
    padding_spec: PaddingSpec | None = None
    """How a scan is padded, if the network takes whole volumes."""

    def compute_logits(self, image: Tensor) -> Tensor:
        """Return the main logits of `image`, without cropping it, running auxiliary heads or synchronizing the GPU."""
        raise NotImplementedError

    def compute_outputs(self, image: Tensor) -> NetworkOutputs:
        """Return every output that the training losses need."""
        raise NotImplementedError


class _StockNetworkAdapter(SegmentationNetwork):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def compute_logits(self, image: Tensor) -> Tensor:
        return to_logits_list(self.network(image))[0]

    def compute_outputs(self, image: Tensor) -> NetworkOutputs:
        return NetworkOutputs(to_logits_list(self.network(image)))


def as_segmentation_network(network: nn.Module) -> SegmentationNetwork:
    """Return any network that nnU-Net can train as a `SegmentationNetwork`, wrapping it if necessary."""
    return network if isinstance(network, SegmentationNetwork) else _StockNetworkAdapter(network)


def to_logits_list(logits: Tensor | Sequence[Tensor]) -> list[Tensor]:
    """Return a decoder's output as a list with one tensor per scale, with or without deep supervision."""
    return [logits] if isinstance(logits, Tensor) else list(logits)


class LogitsModule(nn.Module):
    """A module whose `forward` is the `compute_logits` of `network`, for `torch.compile` and export."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = as_segmentation_network(network)

    def forward(self, image: Tensor) -> Tensor:
        """Return the main logits of `image`."""
        return self.network.compute_logits(image)
