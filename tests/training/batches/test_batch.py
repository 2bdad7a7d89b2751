import numpy as np
import pytest
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch.nn import functional as F

from nnunet_wtext.architectures.interface import NetworkOutputs
from nnunet_wtext.training.batches.augmentation import AugmentedBatch
from nnunet_wtext.training.batches.batch import Batch, build_labeled_batch, random_flip_batch
from tests.helpers import start_trainer


def space_to_depth(tensor):
    """Move the eight voxels of each 2x2x2 cell into the channel dimension."""
    subsampled = [tensor[..., z::2, y::2, x::2] for z, y, x in np.ndindex(2, 2, 2)]
    return torch.cat(subsampled, 1).float().requires_grad_()


def test_random_flip_applies_to_all_tensors_along_allowed_axes_only():
    tensor = torch.arange(8.0).reshape(1, 1, 2, 2, 2).expand(64, -1, -1, -1, -1)
    flipped = random_flip_batch(Batch(tensor, tensor, tensor, tensor), [0, 2], np.random.default_rng(0))
    assert all(torch.equal(field, flipped.image) for field in flipped)
    assert set(flipped.image[:, 0, 0, 0, 0].tolist()) == {0, 1, 4, 5}


def test_regions_become_channels_and_the_ignore_label_gets_zero_weight():
    label_manager = LabelManager({"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}, [1, 2])
    patches = AugmentedBatch(image=None, clean=None, labels=torch.tensor([[[-1, 0, 1, 2, 3]]]))
    batch = build_labeled_batch(patches, label_manager)
    assert batch.target.int().tolist() == [[[0, 0, 1, 1, 0], [0, 0, 0, 1, 0]]]
    assert batch.weight.tolist() == [[[1, 1, 1, 1, 0]]]


def test_subsampling_aligns_outputs_with_targets_and_reaches_every_voxel(dataset):
    trainer = start_trainer("PatchFree", sr_weight=0.5, target_weight=0.5, similarity_weight=0.5)
    batch = trainer.prepare_labeled_batch(next(trainer.dataloader_train))
    random_labels = torch.randint(3, batch.image[:, 0].shape)
    batch = batch._replace(target=F.one_hot(random_labels).movedim(-1, 1))
    exact_outputs = {"main": space_to_depth(50 * batch.target), "super_resolution": space_to_depth(batch.clean)}
    zeros = torch.zeros_like(exact_outputs["main"])
    trainer.network = lambda _: NetworkOutputs([zeros[:, :3]], {}, zeros[:, :1], exact_outputs)
    trainer.mirror_axes = ()
    trainer.rng = None
    for step in range(50):
        trainer.step = step
        terms = {name: value for name, (_, value) in trainer.losses(batch).items()}
        assert terms.pop("segmentation").item() == pytest.approx(-1)
        assert max(terms.values()) < 1e-9
        _, super_resolution_loss = trainer.losses(batch._replace(clean=batch.clean + 1))["super-resolution"]
        super_resolution_loss.backward()
    assert exact_outputs["super_resolution"].grad.all()
