import pickle

import numpy as np
import pytest
import torch

from nnunet_wtext.training.batches.augmentation import augment_batch
from nnunet_wtext.training.batches.data_loader import BatchRequest
from nnunet_wtext.training.batches.sampling import PatchSampler
from nnunet_wtext.utils import files
from tests.helpers import CPU, start_trainer


def get_patch_size(crops):
    return crops.untransformed.image.shape[2:]


def test_each_rank_gets_its_samples_of_the_same_batch(dataset):
    trainer = start_trainer("BCP", batch_size=3)
    batch_generator = pickle.loads(pickle.dumps(trainer.data_loader.batch_generator))  # as for a spawned worker

    def generate_clean_images():
        raw_batch = batch_generator.generate_batch(BatchRequest(5, with_unlabeled=True))
        return [augment_batch(crops, CPU, trainer.generator).clean for crops in raw_batch]

    global_images = generate_clean_images()
    for batch_indices in (range(0, 3, 2), range(1, 3, 2)):
        batch_generator.batch_indices = batch_indices
        for local_image, global_image in zip(generate_clean_images(), global_images, strict=True):
            torch.testing.assert_close(local_image, global_image[list(batch_indices)], atol=1e-4, rtol=0)


def test_one_large_scan_does_not_enlarge_other_batches(dataset):
    path = dataset.preprocessed / "dataset_fingerprint.json"
    fingerprint = files.read_json(path)
    fingerprint["shapes_after_crop"][0] = [24, 80, 80]
    files.write_json(path, fingerprint)
    trainer = start_trainer("PatchFreeBCP", warmup=0, batch_size=2)
    assert trainer.configuration_manager.patch_size[1] > 80
    sizes = set()
    for step in range(8):
        labeled, unlabeled = trainer.data_loader.batch_generator.generate_batch(BatchRequest(step, with_unlabeled=True))
        assert get_patch_size(labeled) == get_patch_size(unlabeled)
        sizes.add(get_patch_size(unlabeled))
    assert len(sizes) > 1
    assert np.max(list(sizes)) <= 64


def test_training_crops_axes_independently_and_validation_crops_none(dataset):
    batch_generator = start_trainer("PatchFreeBCP", cut_share=0.25, batch_size=2).data_loader.batch_generator

    def generate_patch_sizes(num_steps, **request_fields):
        requests = [BatchRequest(step, **request_fields) for step in range(num_steps)]
        return np.array([get_patch_size(batch_generator.generate_batch(request).labeled) for request in requests])

    uncropped_size = generate_patch_sizes(20, with_unlabeled=False, validation_index=0).min(0)
    sampler = batch_generator.validation_sampler
    assert (uncropped_size >= np.min([sampler.store[case].shape for case in sampler.cases], axis=0)).all()
    is_cropped = generate_patch_sizes(200, with_unlabeled=True) < uncropped_size
    assert is_cropped.mean(0) == pytest.approx([0.25] * 3, abs=0.08)
    assert len(np.unique(is_cropped, axis=0)) == 8


@pytest.mark.parametrize(
    "kind, options, expected_count",
    [
        ("Supervised", {"base": "2d"}, 4),
        ("BCP", {"base": "2d"}, 4),
        ("Supervised", {"base": "2d", "seek_rare_foreground": False}, 2),
        ("Supervised", {}, 2),
    ],
)
def test_rare_foreground_doubles_oversampling_in_supervised_steps(dataset, monkeypatch, kind, options, expected_count):
    def count_foreground_patches(self, specs, size, allocate):
        return sum(spec.force_foreground for spec in specs)

    monkeypatch.setattr("nnunet_wtext.trainers.adapter.MIN_FOREGROUND_PATCH_FRACTION", 0.9)
    batch_generator = start_trainer(kind, batch_size=6, **options).data_loader.batch_generator
    monkeypatch.setattr(PatchSampler, "crop_patches", count_foreground_patches)
    assert batch_generator.generate_batch(BatchRequest(0, with_unlabeled=False)).labeled == expected_count
    assert batch_generator.generate_batch(BatchRequest(0, with_unlabeled=False, validation_index=0)).labeled == 2
    assert batch_generator.generate_batch(BatchRequest(0, with_unlabeled=True)).labeled == 2
