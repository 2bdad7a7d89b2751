"""Copy-paste, and how the BCP trainer composes the student's batch from labeled and unlabeled patches."""

import numpy as np
import pytest
import torch

from nnunet_wtext.training.batches.batch import Batch
from nnunet_wtext.training.semi.copy_paste import mix_batches, sample_box_masks
from tests.helpers import start_trainer
from tests.training.helpers import build_student_batch


def make_constant_batch(value):
    tensor = torch.full((2, 1, 6, 9, 12), value)
    return Batch(tensor, tensor, tensor, tensor)


def make_numbered_batch(first_id, has_foreground):
    """Return four one-pixel patches whose images count up from `first_id`."""
    foreground = torch.tensor(has_foreground, dtype=torch.bool).view(-1, 1, 1, 1)
    image = first_id + torch.arange(4.0).view(-1, 1, 1, 1)
    return Batch(image, image, torch.cat((~foreground, foreground), 1), torch.ones_like(image))


def fill_with_patch_ids(crops, sign):
    for number, patch in enumerate(crops.untransformed.image, start=1):
        patch.fill_(sign * number)


def trace_patch_ids(trainer, num_steps):
    """Return the source patches of each sample, per step. Labeled IDs count from 1, and unlabeled IDs from -1."""
    trainer.data_loader.batch_generator.labeled_sampler.pipeline.spatial_transform = None
    patch_ids = []
    for step in range(num_steps):
        trainer.step = step
        raw_batch = next(trainer.dataloader_train)
        fill_with_patch_ids(raw_batch.labeled, sign=1)
        if raw_batch.unlabeled is not None:
            fill_with_patch_ids(raw_batch.unlabeled, sign=-1)
        batch = build_student_batch(trainer, raw_batch)
        patch_ids.append([tuple(sample.unique().int().tolist()) for sample in batch.clean])
    return patch_ids


@pytest.mark.parametrize("seed", range(4))
def test_image_target_and_weight_are_mixed_with_the_same_box(seed):
    labeled = make_constant_batch(1.0)
    masks = sample_box_masks(labeled.image, 2 / 3, inverted=[False, True], rng=np.random.default_rng(seed))
    mixed = mix_batches(labeled, make_constant_batch(2.0), masks)
    assert all(torch.equal(tensor, mixed.image) for tensor in mixed)
    for box_mask in (mixed.image[0, 0] == 2, mixed.image[1, 0] == 1):
        voxels = box_mask.nonzero()
        assert (voxels.amax(0) - voxels.amin(0) + 1).tolist() == [4, 6, 8]
        assert len(voxels) == 4 * 6 * 8


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"warmup": 0.9}, [[(1,), (2,)]] * 2),
        ({"warmup": 0.9, "paste_in_warmup": True}, [[(1, 2), (1, 2)]] * 2),
        ({"paste_share": 1}, [[(-1, 1), (-2, 2)]] * 2),
        ({"paste_share": 0}, [[(1,), (-2,)], [(2,), (-1,)]]),
        ({"paste_share": 0, "batch_size": 1}, [[(1,)], [(-1,)]]),
        ({"paste_share": 0, "batch_size": 3}, [[(1,), (3,), (-2,)], [(2,), (-1,), (-3,)]]),
    ],
)
def test_student_batch_contains_the_expected_source_patches(dataset, options, expected):
    trainer = start_trainer("BCP", **{"warmup": 0, "warp": 0, "batch_size": 2} | options)
    assert trace_patch_ids(trainer, num_steps=2) == expected


def test_empty_patch_is_replaced_when_foreground_is_rare(dataset):
    trainer = start_trainer("BCP", base="2d", batch_size=4, paste_share=0, strong_view="none")
    sampler = trainer.data_loader.batch_generator.labeled_sampler
    assert sampler.estimate_foreground_fraction() == pytest.approx(0.55, abs=0.2)

    patch_ids = []
    trainer.losses = lambda batch: patch_ids.append(batch.image.flatten().tolist())
    trainer.pseudo_labelled = lambda batch: batch
    for is_foreground_rare in (False, True):
        trainer.is_foreground_rare = is_foreground_rare
        trainer.semi_supervised_step(make_numbered_batch(0, [0, 1, 1, 1]), make_numbered_batch(10, [1, 1, 1, 0]))
    assert patch_ids == [[0, 2, 11, 13], [1, 2, 11, 12]]
