"""Consistency losses: with a mean teacher, and between the main and the side outputs of `XNetPlus`."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.nn import functional as F

from nnunet_wtext.losses.segmentation import SegmentationLoss, get_downsampling_factors, make_zero_loss


def compute_squared_error_loss(
    criterion: SegmentationLoss, logits_list: Sequence[Tensor], target: Tensor, weight: Tensor
) -> Tensor:
    """Return Σ w·|p - target|² / Σ w, where p are the probabilities of the finest scale, `logits_list[0]`."""
    squared_error = (criterion.to_probabilities(logits_list[0]) - target).square().sum(1, keepdim=True)
    return (squared_error * weight).sum() / weight.sum().clamp_min(1e-8) + make_zero_loss(logits_list)


def compute_ramp_up(fraction: float) -> float:
    """Return exp(-5 (1 - t)²), where t is `fraction` clipped to [0, 1]."""
    return math.exp(-5 * (1 - min(max(fraction, 0), 1)) ** 2)


def compute_consistency_loss(
    criterion: SegmentationLoss, main_probabilities: Tensor, side_probabilities: Tensor, weight: Tensor
) -> Tensor:
    """Return 1 - (Dice(main, mask of side) + Dice(side, mask of main)) / 2. The masks carry no gradient."""
    main_mask = criterion.to_one_hot_prediction(main_probabilities.detach())
    side_mask = criterion.to_one_hot_prediction(side_probabilities.detach())
    main_dice = criterion.compute_soft_dice(main_probabilities, side_mask, weight)
    side_dice = criterion.compute_soft_dice(side_probabilities, main_mask, weight)
    return 1 - (main_dice + side_dice) / 2


def compute_side_losses(
    criterion: SegmentationLoss, main_logits: Tensor, side_logits: Mapping[str, Tensor], target: Tensor, weight: Tensor
) -> dict[str, Tensor]:
    """Return each branch's Dice + cross-entropy under its name, and their summed "consistency" with `main_logits`.

    A coarse voxel's target is the weighted mean of its fine voxels, so ignored voxels do not contribute.
    """
    factors = get_downsampling_factors(main_logits, next(iter(side_logits.values())))
    avg_pool = F.avg_pool2d if len(factors) == 2 else F.avg_pool3d
    coarse_weight = avg_pool(weight, factors)
    divisor = coarse_weight.clamp_min(1e-8)
    coarse_target = avg_pool(target.float() * weight, factors) / divisor
    main_probabilities = criterion.to_probabilities(
        avg_pool(main_logits.float().contiguous() * weight, factors) / divisor
    )
    losses = {name: criterion(logits, coarse_target, coarse_weight) for name, logits in side_logits.items()}
    consistency_losses = [
        compute_consistency_loss(criterion, main_probabilities, criterion.to_probabilities(logits), coarse_weight)
        for logits in side_logits.values()
    ]
    losses["consistency"] = sum(consistency_losses[1:], consistency_losses[0])
    return losses
