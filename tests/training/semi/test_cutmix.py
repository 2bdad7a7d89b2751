"""CutMix moves one box of the requested volume, in all tensors of a batch alike."""

import numpy as np
import pytest
import torch

from nnunet_wtext.training.batches.batch import Batch
from nnunet_wtext.training.semi.cutmix import apply_cutmix, sample_box


def make_indexed_batch(batch_size, shape):
    """Return a batch in which every tensor is a function of the voxel's flat index."""
    index = torch.arange(batch_size * np.prod(shape)).reshape(batch_size, 1, *shape).float()
    return Batch(image=index, clean=-index, target=index % 3 == 0, weight=index % 2)


@pytest.mark.parametrize("shape", [(400, 300), (100, 300, 200)])
def test_box_is_inside_the_patch_and_has_the_requested_volume(shape):
    rng = np.random.default_rng(0)
    aspect_ratios = []
    for fraction in rng.uniform(0.02, 1, 200):
        box = sample_box(np.array(shape), fraction, rng)
        assert all(0 <= side.start < side.stop <= size for side, size in zip(box, shape, strict=True))
        relative_sides = np.array([side.stop - side.start for side in box]) / shape
        assert relative_sides.prod() == pytest.approx(fraction, rel=0.05)
        aspect_ratios.append(relative_sides.max() / relative_sides.min())
    assert 2 < max(aspect_ratios) < 3.5


@pytest.mark.parametrize("shape", [(20, 30), (12, 16, 20)])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_each_patch_gets_one_box_with_its_targets_and_weights(shape, batch_size):
    batch = make_indexed_batch(batch_size, shape)
    mixed = apply_cutmix(batch, (0.25, 0.5), 1, np.random.default_rng(0))
    assert torch.equal(mixed.clean, -mixed.image)
    assert torch.equal(mixed.target, mixed.image % 3 == 0)
    assert torch.equal(mixed.weight, mixed.image % 2)
    for index in range(batch_size):
        is_replaced = mixed.image[index, 0] != batch.image[index, 0]
        positions = is_replaced.nonzero()
        assert (positions.amax(0) - positions.amin(0) + 1).prod() == len(positions)
        assert 0.2 < is_replaced.float().mean() < 0.55
        if batch_size > 1:
            assert torch.equal(mixed.image[index, 0][is_replaced], batch.image[index - 1, 0][is_replaced])


def test_patches_are_mixed_with_the_given_probability():
    batch = make_indexed_batch(400, (4, 4))
    mixed = apply_cutmix(batch, (0.02, 0.4), 0.3, np.random.default_rng(0))
    assert (mixed.image != batch.image).flatten(1).any(1).float().mean() == pytest.approx(0.3, abs=0.06)
