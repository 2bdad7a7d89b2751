import numpy as np
import torch

from nnunet_wtext.training.batches.augmentation import augment_batch
from tests.helpers import CPU, start_trainer


def test_batch_has_distinct_cases_and_every_case_is_sampled(dataset):
    sampler = start_trainer("Supervised").data_loader.batch_generator.labeled_sampler
    sampler.cases = range(60)
    sampler.store = range(60)  # so that `spec.volume` is the case's index
    sampled_cases = set()
    for step in range(300):
        first, second = sampler.sample_patches((0, step), 2, range(2), oversample_fraction=0.33)
        assert first.volume != second.volume
        sampled_cases.update((first.volume, second.volume))
    assert sampled_cases == set(range(60))


def test_uncropped_scan_is_complete_at_every_offset_in_its_padding(dataset):
    sampler = start_trainer("PatchFree").data_loader.batch_generator.validation_sampler
    num_voxels = sampler.store[sampler.cases[0]].shape.prod()
    offsets = set()
    for spec in sampler.sample_patches([0], 40, range(40), oversample_fraction=0.5):
        labels = sampler.crop_patches([spec], spec.size).untransformed.labels
        scan_voxels = (labels >= 0).nonzero()
        assert len(scan_voxels) == num_voxels
        offsets.add(tuple(scan_voxels[0].tolist()))
    assert len(offsets) == (spec.size - spec.volume.shape + 1).prod() > 1


def test_cropped_volume_is_a_box_at_a_random_offset_in_its_scan(dataset):
    sampler = start_trainer("PatchFree").data_loader.batch_generator.labeled_sampler
    sampler.pipeline.spatial_transform = None
    offsets = set()
    for spec in sampler.sample_patches([0], 30, range(30), oversample_fraction=0, crop_fractions=(1, 0.55, 1)):
        _, clean, labels = augment_batch(sampler.crop_patches([spec], spec.size), CPU, torch.Generator())
        scan = spec.volume.image[0]
        length = spec.size[1]
        assert 0.55 * scan.shape[1] - 1 < length < scan.shape[1]
        boxes = [scan[:, start : start + length].ravel() for start in range(scan.shape[1] - length + 1)]
        is_match = [np.array_equal(clean[labels >= 0], box) for box in boxes]
        offsets.add(is_match.index(True))
    assert len(offsets) > 3
