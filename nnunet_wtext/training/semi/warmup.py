"""Decide when the supervised warm-up ends. A class that the first teacher misses is then taught as background."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from nnunet_wtext.losses.segmentation import SegmentationLoss
from nnunet_wtext.plans.options import Options
from nnunet_wtext.training.batches.batch import Batch
from nnunet_wtext.training.run.history import TRAINING_DICE_PREFIX
from nnunet_wtext.utils.dice import compute_dice

MIN_WARMUP_DICE = 1 / 3
"""Mean Dice over an epoch's labeled batches at which a class counts as learned."""
MAX_WARMUP_FRACTION = 0.5
"""Fraction of the run after which waiting stops, so that a class that is never learned cannot block the teacher."""


@torch.no_grad()
def compute_class_dice(loss: SegmentationLoss, logits: Tensor, batch: Batch) -> Tensor:
    """Return the hard Dice of each foreground class over the whole batch, or NaN if the target lacks the class."""
    tp, fp, fn = loss.get_tp_fp_fn(logits, batch.target, batch.weight)
    return compute_dice(tp, fp, fn).masked_fill(tp + fn == 0, torch.nan)


def is_warmup_complete(options: Options, progress: float, history: Sequence[Mapping[str, float]]) -> bool:
    """Return whether self-training can start. Once true it stays true, and it never depends on validation cases.

    True once `progress >= options.warmup`. With `options.wait_for_classes`, an epoch in `history` must also have
    reached a training Dice of `MIN_WARMUP_DICE` for every class, or `progress` must reach `MAX_WARMUP_FRACTION`.
    """
    if progress < options.warmup:
        return False
    if options.wait_for_classes and options.warmup > 0 and progress < MAX_WARMUP_FRACTION:
        return any(_has_learned_all_classes(epoch_metrics) for epoch_metrics in history)
    return True


def _has_learned_all_classes(epoch_metrics: Mapping[str, float]) -> bool:
    class_dice = [value for name, value in epoch_metrics.items() if name.startswith(TRAINING_DICE_PREFIX)]
    return not any(dice < MIN_WARMUP_DICE for dice in class_dice)  # an absent class is NaN, and passes
