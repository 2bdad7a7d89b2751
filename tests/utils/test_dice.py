"""The hard Dice score, on NumPy arrays and torch tensors."""

import math

import numpy as np
import pytest
import torch

from nnunet_wtext.utils.dice import compute_dice, compute_mask_dice

pytestmark = pytest.mark.parametrize("to_array", [np.array, torch.tensor], ids=["numpy", "torch"])


def test_dice_of_counts_is_elementwise(to_array):
    dice = compute_dice(tp=to_array([3, 0, 5]), fp=to_array([1, 2, 0]), fn=to_array([1, 0, 0]))
    assert dice.tolist() == [0.75, 0, 1]


def test_mask_dice_is_twice_the_intersection_over_the_total(to_array):
    prediction = to_array([True, True, True, False, False])
    reference = to_array([False, False, True, True, False])
    assert compute_mask_dice(prediction, reference) == pytest.approx(2 * 1 / (3 + 2))


def test_dice_of_empty_masks_is_nan(to_array):
    empty = to_array([False, False])
    with np.errstate(invalid="ignore"):
        assert math.isnan(compute_mask_dice(empty, empty))
