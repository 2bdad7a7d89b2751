"""Voxel-weighted Dice + cross-entropy. With all weights 1 it equals nnU-Net's loss.

Logits and targets are (B, K, ...), with one channel per class or region. Weights are (B, 1, ...).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, distributed
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

DICE_SMOOTH = 1e-5
MAX_LOGITS_PER_CHUNK = 2**25
"""Larger tensors are split into chunks, whose float32 copies are recomputed in the backward pass to save memory."""


@dataclass(frozen=True)
class SegmentationLoss:
    """The loss, and the conversions from logits to probabilities and masks that match it."""

    regions: bool = False
    """Channels are overlapping regions (sigmoid, no background channel), not exclusive classes (softmax)."""
    batch_dice: bool = False
    """Compute one Dice per channel over the whole batch, not one per sample."""
    distributed: bool = False
    """With `batch_dice`, the batch spans all ranks."""

    def __call__(self, logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """Return Σ w·CE / Σ w - Dice."""
        if logits.numel() <= MAX_LOGITS_PER_CHUNK:
            cross_entropy, dice_sums = self._compute_sums(logits, target, weight)
        else:
            cross_entropy, dice_sums = self._compute_sums_in_chunks(logits, target, weight)
        return cross_entropy / weight.sum().clamp_min(1e-8) - self._reduce_dice_sums(dice_sums)

    def compute_deep_supervision_loss(self, logits_list: Sequence[Tensor], target: Tensor, weight: Tensor) -> Tensor:
        """Return the mean loss over scales, weighted as in nnU-Net: by 1, 1/2, 1/4, ... and 0 for the coarsest."""
        supervised_logits = logits_list[:-1] or logits_list
        scale_weights = [0.5**level for level in range(len(supervised_logits))]
        total = make_zero_loss(logits_list[-1:])
        for logits, scale_weight in zip(supervised_logits, scale_weights, strict=True):
            loss = self(logits, downsample_target(target, logits), downsample_target(weight, logits))
            total = total + scale_weight / sum(scale_weights) * loss
        return total

    def compute_soft_dice(self, probabilities: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """Return the mean over foreground channels of (2 Σ w·p·y + ε) / (Σ w·p + Σ w·y + ε)."""
        return self._reduce_dice_sums(_compute_dice_sums(probabilities, target.float() * weight, weight))

    def to_probabilities(self, logits: Tensor) -> Tensor:
        """Apply sigmoid to regions or softmax to classes, in float32."""
        logits = logits.float().contiguous()
        return logits.sigmoid() if self.regions else logits.softmax(1)

    def to_one_hot_prediction(self, probabilities: Tensor) -> Tensor:
        """Return the predicted boolean mask of each channel, in the format of the targets."""
        if self.regions:
            return probabilities > 0.5
        class_indices = probabilities.max(1, keepdim=True).indices
        return torch.zeros_like(probabilities, dtype=torch.bool).scatter_(1, class_indices, True)

    def logits_to_one_hot(self, logits: Tensor) -> Tensor:
        """Return the predicted boolean mask of each channel, without allocating the probabilities."""
        return logits > 0 if self.regions else self.to_one_hot_prediction(logits)

    def select_foreground(self, channels: Tensor) -> Tensor:
        """Drop the background channel of a (B, K, ...) tensor, if there is one."""
        return channels if self.regions else channels[:, 1:]

    def get_tp_fp_fn(self, logits: Tensor, target: Tensor, weight: Tensor) -> list[Tensor]:
        """Count the batch's true positives, false positives and false negatives per foreground channel.

        `target` is boolean (B, K, ...). Each count is (foreground channels,). Voxels with zero `weight` are left out.
        """
        is_valid = weight > 0
        prediction = self.select_foreground(self.logits_to_one_hot(logits)) & is_valid
        reference = self.select_foreground(target) & is_valid
        dims = (0, *range(2, logits.ndim))
        tp = (prediction & reference).sum(dims)
        fp = (prediction & ~reference).sum(dims)
        fn = (~prediction & reference).sum(dims)
        return [tp, fp, fn]

    def _compute_sums(self, logits: Tensor, target: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return Σ w·CE and the result of `_compute_dice_sums`."""
        logits = logits.float().contiguous()
        target = target.float()
        weighted_target = target * weight
        if self.regions:
            probabilities = logits.sigmoid()
            num_regions = logits.shape[1]
            cross_entropy = F.binary_cross_entropy_with_logits(logits, target, weight, reduction="sum") / num_regions
        else:
            log_probabilities = logits.log_softmax(1)
            probabilities = log_probabilities.exp()
            cross_entropy = -(log_probabilities * weighted_target).sum()
        return cross_entropy, _compute_dice_sums(probabilities, weighted_target, weight)

    def _compute_sums_in_chunks(self, logits: Tensor, target: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Add up `_compute_sums` over chunks of the first spatial axis, with gradient checkpointing."""
        num_chunks = math.ceil(logits.numel() / MAX_LOGITS_PER_CHUNK)
        chunks = zip(*(tensor.chunk(num_chunks, 2) for tensor in (logits, target, weight)), strict=True)
        results = [
            checkpoint(self._compute_sums, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks
        ]
        cross_entropies, dice_sums = zip(*results, strict=True)
        return torch.stack(cross_entropies).sum(0), torch.stack(dice_sums).sum(0)

    def _reduce_dice_sums(self, sums: Tensor) -> Tensor:
        """Return the mean foreground Dice from the result of `_compute_dice_sums`."""
        if not self.regions:
            sums = sums[:, :, 1:]
        if self.batch_dice:
            sums = sums.sum(1)
            if self.distributed:
                sums = _all_reduce_with_gradient(sums)
        numerator = 2 * sums[0] + DICE_SMOOTH
        denominator = sums[1] + DICE_SMOOTH
        return (numerator / denominator).mean()


def _compute_dice_sums(probabilities: Tensor, weighted_target: Tensor, weight: Tensor) -> Tensor:
    """Return Σ w·p·y and Σ w·p + Σ w·y per sample and channel, stacked to (2, B, K)."""
    spatial_dims = tuple(range(2, probabilities.ndim))
    intersection = (probabilities * weighted_target).sum(spatial_dims)
    total_volume = (probabilities * weight).sum(spatial_dims) + weighted_target.sum(spatial_dims)
    return torch.stack((intersection, total_volume))


def make_zero_loss(outputs: Sequence[Tensor]) -> Tensor:
    """Return a zero that depends on all `outputs`, because DDP needs a gradient for every parameter."""
    return 0 * torch.stack([output.float().mean() for output in outputs]).sum()


def get_downsampling_factors(fine: Tensor, coarse: Tensor) -> list[int]:
    """Return the size of `fine` divided by that of `coarse`, along each spatial axis."""
    return [fine_size // coarse_size for fine_size, coarse_size in zip(fine.shape[2:], coarse.shape[2:], strict=True)]


def downsample_target(target: Tensor, logits: Tensor) -> Tensor:
    """Return a view of `target` with the spatial shape of `logits`, by nearest-neighbor sampling."""
    slices = [slice(factor // 2, None, factor) for factor in get_downsampling_factors(target, logits)]
    return target[:, :, *slices]


def _all_reduce_with_gradient(values: Tensor) -> Tensor:
    """Sum `values` over ranks. Each rank computes the same loss from the sum, so the gradient scales by world size."""
    total = values.detach().clone()
    distributed.all_reduce(total)
    return total + distributed.get_world_size() * (values - values.detach())
