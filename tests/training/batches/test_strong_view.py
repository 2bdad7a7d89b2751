import pytest
import torch

from nnunet_wtext.training.batches.batch import Batch
from nnunet_wtext.training.batches.strong_view import apply_strong_augmentation
from tests.helpers import start_trainer


@pytest.mark.parametrize("shape", [(40, 48), (5, 40, 48)])
def test_deformation_keeps_image_target_and_weight_aligned(shape):
    mask = torch.zeros(2, 1, *shape, dtype=torch.bool)
    mask[..., 8:20, 20:40] = True
    batch = Batch(image=mask + 0.1, clean=mask.float(), target=torch.cat((~mask, mask), 1), weight=(~mask).float())
    augmented = apply_strong_augmentation(batch, 0.15, torch.Generator().manual_seed(0))
    foreground = augmented.target[:, 1:]
    assert not torch.equal(augmented.target, batch.target)
    assert augmented.image.isfinite().all()
    assert ((augmented.clean > 0.5) == foreground).float().mean() > 0.97
    assert torch.equal(augmented.weight == 0, foreground)
    assert (augmented.target.sum(1) == 1).all()


@pytest.mark.parametrize("num_cases, probability", [(3, 1), (12, 10 / 12), (13, 10 / 13), (100, 0.1)])
def test_supervised_strong_view_probability_decreases_with_labeled_cases(dataset, num_cases, probability):
    trainer = start_trainer("Supervised", patch_size=8)
    calls = []
    trainer.do_split = lambda: ([None] * num_cases, [])
    trainer.strong_view = calls.append
    raw_batch = next(trainer.dataloader_train)
    raw_batch = raw_batch._replace(labeled=raw_batch.labeled._replace(intensity_params=[]))
    for _ in range(300):
        trainer.prepare_labeled_batch(raw_batch)
    assert len(calls) / 300 == pytest.approx(probability, abs=0.06)
