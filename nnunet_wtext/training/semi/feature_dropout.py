"""Feature perturbation: channel dropout on everything that a U-Net's encoder passes to its decoder."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nnunet_wtext.errors import WtextError


class FeatureDropout:
    """A forward pre-hook of `decoder`, which changes nothing outside `activate`.

    Create it before the first forward pass: `torch.compile` ignores a hook that is registered later.
    """

    def __init__(self, decoder: nn.Module) -> None:
        encoder = getattr(decoder, "encoder", None)
        self._channel_counts: list[int] | None = getattr(encoder, "output_channels", None)
        self._scales: list[Tensor] | None = None
        decoder.register_forward_pre_hook(self._scale_skips)

    @contextmanager
    def activate(self, image: Tensor, probability: float, generator: torch.Generator) -> Iterator[None]:
        """Zero each channel of each sample of `image` with `probability`, and scale the rest to keep the mean."""
        if self._channel_counts is None:
            raise WtextError(
                "Feature dropout requires `decoder.encoder.output_channels`, as nnU-Net's U-Nets have it. "
                "Use plans with a plain or ResEnc U-Net."
            )
        self._scales = []
        for channel_count in self._channel_counts:
            shape = [len(image), channel_count] + [1] * (image.ndim - 2)
            is_kept = torch.rand(shape, generator=generator, device=image.device) >= probability
            self._scales.append(is_kept / (1 - probability))
        try:
            yield
        finally:
            self._scales = None

    def _scale_skips(self, decoder: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if self._scales is None:
            return None
        skips = [skip * scale.to(skip.dtype) for skip, scale in zip(arguments[0], self._scales, strict=True)]
        return (skips, *arguments[1:])
