"""Augmentation on the device, with batchgeneratorsv2 as the reference."""

from unittest import mock

import numpy as np
import pytest
import torch
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.contrast import ContrastTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from scipy import stats

from nnunet_wtext.training.batches import store
from nnunet_wtext.training.batches.augmentation import Crops, SubBatch, augment_batch
from nnunet_wtext.training.batches.augmentation_pipeline import AugmentationPipeline
from nnunet_wtext.training.batches.intensity import copy_to_device
from nnunet_wtext.training.batches.sampling import PatchSampler
from tests.helpers import CPU, start_trainer


def augment_on_device(pipeline, images):
    """Apply the device implementations of the pipeline's intensity transforms."""
    num_channels = images.shape[1]
    params_per_patch = [pipeline.sample_intensity_params(num_channels, images.ndim - 2) for _ in images]
    labels = torch.zeros_like(images[:, :1], dtype=torch.int16)
    crops = Crops(
        untransformed=SubBatch(np.arange(len(images)), images, labels),
        affine_transformed=SubBatch(np.arange(0), images[:0], labels[:0]),
        affine_matrices=np.empty(0),
        max_label=0,
        intensity_params=pipeline.collate_intensity_params(params_per_patch, num_channels),
        masked_channels=[],
    )
    return augment_batch(crops, CPU, torch.Generator().manual_seed(0))


def build_nnunet_transforms(patch_size, rotation, slicewise=False):
    return nnUNetTrainer.get_training_transforms(
        patch_size, rotation, deep_supervision_scales=None, mirror_axes=None, do_dummy_2d_data_aug=slicewise
    )


@pytest.mark.parametrize("shape", [(20, 26), (9, 20, 26)])
@pytest.mark.parametrize(
    "transform",
    [
        *[GaussianBlurTransform(sigma) for sigma in (0.5, 0.57, 0.6, 0.9, 1.0)],
        MultiplicativeBrightnessTransform(1.2, synchronize_channels=False),
        *[ContrastTransform(factor, preserve_range=True, synchronize_channels=False) for factor in (0.8, 1.25)],
        *[
            SimulateLowResolutionTransform(0.63, synchronize_channels=False, synchronize_axes=True, ignore_axes=axes)
            for axes in (None, (0,))
        ],
        *[
            GammaTransform(1.4, p_invert_image, synchronize_channels=False, p_per_channel=1, p_retain_stats=1)
            for p_invert_image in (0, 1)
        ],
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_intensity_transform_matches_the_reference(shape, transform):
    images = 2 * torch.randn(3, 2, *shape) + 1
    pipeline = AugmentationPipeline(RandomTransform(transform), shape)
    expected = torch.stack([transform(image=image.clone())["image"] for image in images])
    actual = augment_on_device(pipeline, images)
    assert pipeline.runs_on_device
    assert torch.equal(actual.clean, images)
    torch.testing.assert_close(actual.image, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device, non_blocking", [("cuda", True), ("mps", False), ("cpu", False)])
def test_only_copies_to_cuda_are_non_blocking(device, non_blocking):
    tensor = mock.Mock()
    copy_to_device(tensor, torch.device(device))
    tensor.to.assert_called_once_with(torch.device(device), non_blocking=non_blocking)


def test_noise_standard_deviation_matches_the_reference():
    images = torch.zeros(1, 1, 200, 200)
    transform = GaussianNoiseTransform((0.07, 0.0701), synchronize_channels=True)
    actual = augment_on_device(AugmentationPipeline(RandomTransform(transform), [200, 200]), images).image
    expected = transform(image=images[0])["image"]
    assert float(actual.std()) == pytest.approx(float(expected.std()), rel=0.02)


def test_distribution_of_intensity_changes_matches_the_nnunet_pipeline():
    np.random.seed(0)
    torch.manual_seed(0)
    pipeline = AugmentationPipeline(build_nnunet_transforms([16, 16], rotation=(0, 0)), [16, 16])
    pipeline.spatial_transform.p_rotation = 0
    pipeline.spatial_transform.p_scaling = 0
    image = torch.randn(2, 16, 16).cumsum(1) / 3
    labels = torch.zeros(1, 16, 16, dtype=torch.int16)
    expected = torch.stack([pipeline.apply_transforms(image.clone(), labels, [16, 16])[0] for _ in range(1500)])
    actual = augment_on_device(pipeline, image.repeat(1500, 1, 1, 1)).image

    def compute_mean_change(augmented):
        return (augmented - image).abs().mean((1, 2, 3)).round(decimals=4)

    assert stats.ks_2samp(compute_mean_change(actual), compute_mean_change(expected)).pvalue > 0.01


@pytest.mark.parametrize("base, slicewise", [("2d", False), ("3d_fullres", False), ("3d_fullres", True)])
@pytest.mark.parametrize("max_cache_bytes", [0, 2**28])
def test_rotation_and_scaling_match_the_reference(dataset, monkeypatch, base, slicewise, max_cache_bytes):
    monkeypatch.setattr(store, "MAX_CACHE_BYTES", max_cache_bytes)
    trainer = start_trainer("Supervised", base=base, patch_size=16)
    size = trainer.plan.patch_size
    composed = build_nnunet_transforms(size, rotation=0.4, slicewise=slicewise)
    initial_size = [64] * len(size)
    if slicewise:
        del composed.transforms[3:]  # keeps the conversions to 2D and back around the spatial transform
        spatial_transform = composed.transforms[1]
        initial_size[0] = size[0]
    else:
        del composed.transforms[1:]
        spatial_transform = composed.transforms[0]
    pipeline = AugmentationPipeline(composed, initial_size)
    sampler = PatchSampler(trainer.data_loader.batch_generator.labeled_sampler.cases, trainer.plan, pipeline)

    def augment_patches(specs, runs_on_device):
        pipeline.runs_on_device = runs_on_device
        return augment_batch(sampler.crop_patches(specs, specs[0].size), CPU, trainer.generator)

    for seed, (p_rotation, p_scaling, scaling) in enumerate([(1, 0, 1), (0, 1, 0.7), (1, 1, 1.4), (0, 0, 1)]):
        spatial_transform.p_rotation = p_rotation
        spatial_transform.p_scaling = p_scaling
        spatial_transform.scaling = scaling
        specs = sampler.sample_patches([seed], 4, range(4), oversample_fraction=0.5)
        actual = augment_patches(specs, runs_on_device=True)
        expected = augment_patches(specs, runs_on_device=False)
        torch.testing.assert_close(actual.image, expected.image, atol=1e-4, rtol=0)
        assert (actual.labels != expected.labels).float().mean() < 2e-3
        assert (actual.labels > 0).any()


def test_masked_channels_are_zero_outside_the_scan(dataset):
    trainer = start_trainer("PatchFree")
    sampler = trainer.data_loader.batch_generator.labeled_sampler
    sampler.pipeline.masked_channels = [0]
    specs = sampler.sample_patches([0], 12, range(12), oversample_fraction=0)
    image, clean, labels = augment_batch(sampler.crop_patches(specs, sampler.size), CPU, trainer.generator)
    is_padding = labels < 0
    assert is_padding.any()
    assert not image[is_padding].any()
    assert not clean[is_padding].any()


def test_clean_image_has_no_intensity_augmentation(dataset):
    trainer = start_trainer("PatchFree", cut_share=0)
    sampler = trainer.data_loader.batch_generator.labeled_sampler
    sampler.pipeline.spatial_transform = None
    num_augmented = 0
    for spec in sampler.sample_patches([0], 20, range(20), oversample_fraction=0):
        image, clean, labels = augment_batch(sampler.crop_patches([spec], spec.size), CPU, trainer.generator)
        np.testing.assert_array_equal(np.sort(clean[labels >= 0]), np.sort(spec.volume.image.ravel()))
        if not torch.equal(image, clean):
            num_augmented += 1
    assert num_augmented > 5
