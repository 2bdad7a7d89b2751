import math

import numpy as np
import pytest
import torch

from nnunet_wtext.losses.segmentation import SegmentationLoss
from nnunet_wtext.plans.options import Options, migrate_options
from nnunet_wtext.training.batches.batch import Batch
from nnunet_wtext.training.run.history import TRAINING_DICE_PREFIX
from nnunet_wtext.training.semi.warmup import compute_class_dice, is_warmup_complete
from tests.helpers import make_trainer


def compute_naive_dice(prediction, reference):
    return 2 * (prediction & reference).sum() / (prediction.sum() + reference.sum())


def test_class_dice_matches_the_naive_formula_on_unignored_voxels():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(2, 4, 9, 7))
    labels = rng.integers(3, size=(2, 9, 7))
    loss_mask = rng.random((2, 9, 7)) < 0.7
    target = torch.tensor(labels[:, None] == np.arange(4)[:, None, None])
    batch = Batch(image=None, clean=None, target=target, weight=torch.tensor(loss_mask[:, None]).float())
    prediction = logits.argmax(1)[loss_mask]
    reference = labels[loss_mask]
    expected = [compute_naive_dice(prediction == label, reference == label) for label in (1, 2)]
    class_dice = compute_class_dice(SegmentationLoss(), torch.tensor(logits), batch)
    np.testing.assert_allclose(class_dice, [*expected, math.nan], rtol=1e-6)


@pytest.mark.parametrize(
    "options, progress, spleen_dice, expected",
    [
        ({}, 0.1, [0.9], False),
        ({}, 0.15, [0.9], True),
        ({}, 0.15, [], False),
        ({}, 0.4, [0, 0.2], False),
        ({}, 0.4, [0, 0.6, 0.2], True),
        ({}, 0.4, [math.nan], True),
        ({}, 0.5, [0], True),
        ({"warmup": 0.8}, 0.7, [0.9], False),
        ({"warmup": 0}, 0, [], True),
        ({"format": 1}, 0.3, [0], True),
    ],
)
def test_warmup_lasts_until_every_class_is_learned(options, progress, spleen_dice, expected):
    history = [
        {"loss": -1, TRAINING_DICE_PREFIX + "liver": 0.9, TRAINING_DICE_PREFIX + "spleen": dice} for dice in spleen_dice
    ]
    assert is_warmup_complete(Options(**migrate_options(options)), progress, history) == expected


@pytest.mark.parametrize("kind", ["WTBCP", "PatchFreeBCP"])
def test_warmup_ends_after_half_the_run_if_no_class_is_learned(dataset, kind):
    trainer = make_trainer(kind, epochs=4, steps_per_epoch=1, warmup=0.15, background_logit=50)
    trainer.run_training()
    assert [epoch.get(TRAINING_DICE_PREFIX + "organ") for epoch in trainer.history] == [0, 0, None, None]
    assert trainer.teacher
