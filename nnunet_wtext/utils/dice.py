"""The Dice score of hard masks, for NumPy arrays and torch tensors."""

from typing import Any


def compute_dice(tp: Any, fp: Any, fn: Any) -> Any:
    """Return the elementwise Dice of true positive, false positive and false negative counts. 0 / 0 is NaN."""
    return 2 * tp / (2 * tp + fp + fn)


def compute_mask_dice(prediction: Any, reference: Any) -> float:
    """Return the Dice of two boolean masks, or NaN if both are empty."""
    tp = (prediction & reference).sum()
    return float(compute_dice(tp, prediction.sum() - tp, reference.sum() - tp))
