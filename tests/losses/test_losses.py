"""Each loss against a naive formula or nnU-Net's implementation."""

import math

import numpy as np
import pytest
import torch
from batchgeneratorsv2.transforms.utils.deep_supervision_downsampling import DownsampleSegForDSTransform
from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss, DC_and_CE_loss
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss

from nnunet_wtext.losses.consistency import compute_consistency_loss, compute_side_losses
from nnunet_wtext.losses.segmentation import SegmentationLoss
from nnunet_wtext.losses.task_fusion import (
    compute_spatial_similarity_loss,
    compute_target_enhanced_loss,
    fuse_foreground,
)

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def make_loss_inputs(seed, regions, shape=(4, 6)):
    """Return logits, a target and a weight of 0, 0.5 or 1, for 2 samples and 3 channels."""
    torch.manual_seed(seed)
    logits = 2 * torch.randn(2, 3, *shape)
    target = SegmentationLoss(regions).to_one_hot_prediction(torch.rand(2, 3, *shape))
    weight = torch.randint(3, (2, 1, *shape)) / 2
    return logits, target, weight


def compute_naive_dice(probabilities, target, weight, regions, batch_dice):
    sample_groups = [[0, 1]] if batch_dice else [[0], [1]]
    channels = [0, 1, 2] if regions else [1, 2]
    scores = []
    for samples in sample_groups:
        for channel in channels:
            p = np.asarray(probabilities[samples, channel], float)
            y = np.asarray(target[samples, channel], float)
            w = np.asarray(weight[samples, 0], float)
            scores.append((2 * (w * p * y).sum() + 1e-5) / ((w * (p + y)).sum() + 1e-5))
    return np.mean(scores)


def compute_naive_cross_entropy(probabilities, target, weight, regions):
    total = 0.0
    for sample, channel, row, column in np.ndindex(*probabilities.shape):
        probability = probabilities[sample, channel, row, column]
        is_positive = target[sample, channel, row, column]
        voxel_weight = weight[sample, 0, row, column]
        if regions:
            total -= voxel_weight * math.log(probability if is_positive else 1 - probability) / 3
        elif is_positive:
            total -= voxel_weight * math.log(probability)
    return float(total / weight.sum())


def compute_naive_mask(probabilities, regions):
    return probabilities > 0.5 if regions else probabilities == probabilities.amax(1, keepdim=True)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("batch_dice", [False, True])
def test_segmentation_and_consistency_losses_match_naive_formulas(seed, regions, batch_dice):
    logits, target, weight = make_loss_inputs(seed, regions)
    probabilities = logits.sigmoid() if regions else logits.softmax(1)
    criterion = SegmentationLoss(regions, batch_dice)
    cross_entropy = compute_naive_cross_entropy(probabilities, target, weight, regions)
    dice = compute_naive_dice(probabilities, target, weight, regions, batch_dice)
    assert criterion(logits, target, weight).item() == pytest.approx(cross_entropy - dice, abs=1e-5)

    side_probabilities = criterion.to_probabilities(torch.randn_like(logits))
    main_mask = compute_naive_mask(probabilities, regions)
    side_mask = compute_naive_mask(side_probabilities, regions)
    main_dice = compute_naive_dice(probabilities, side_mask, weight, regions, batch_dice)
    side_dice = compute_naive_dice(side_probabilities, main_mask, weight, regions, batch_dice)
    consistency = compute_consistency_loss(criterion, probabilities, side_probabilities, weight)
    assert consistency.item() == pytest.approx(1 - (main_dice + side_dice) / 2, abs=1e-5)


@pytest.mark.parametrize("batch_dice", [False, True])
def test_deep_supervision_loss_with_ignore_label_matches_nnunet(batch_dice):
    labels = torch.randint(4, (2, 1, 8, 8, 8))
    logits_list = [torch.randn(2, 3, size, size, size) for size in (8, 4, 2)]
    dice_kwargs = {"batch_dice": batch_dice, "smooth": 1e-5, "ddp": False, "do_bg": False}
    nnunet_loss = DC_and_CE_loss(dice_kwargs, {}, ignore_label=3, dice_class=MemoryEfficientSoftDiceLoss)
    downsample = DownsampleSegForDSTransform([1, 0.5, 0.25])
    pyramids = [downsample(segmentation=sample)["segmentation"] for sample in labels]
    labels_per_scale = [torch.stack(samples) for samples in zip(*pyramids, strict=True)]
    expected = DeepSupervisionWrapper(nnunet_loss, [2 / 3, 1 / 3, 0])(logits_list, labels_per_scale)
    target = torch.cat([labels == label for label in range(3)], 1)
    weight = (labels != 3).float()
    criterion = SegmentationLoss(batch_dice=batch_dice)
    torch.testing.assert_close(criterion.compute_deep_supervision_loss(logits_list, target, weight), expected)


@pytest.mark.parametrize("batch_dice", [False, True])
def test_region_loss_with_unit_weights_matches_nnunet(batch_dice):
    logits, target, weight = make_loss_inputs(0, regions=True)
    dice_kwargs = {"batch_dice": batch_dice, "smooth": 1e-5, "ddp": False, "do_bg": True}
    expected = DC_and_BCE_loss({}, dice_kwargs)(logits, target)
    criterion = SegmentationLoss(regions=True, batch_dice=batch_dice)
    torch.testing.assert_close(criterion(logits, target, torch.ones_like(weight)), expected)


@pytest.mark.parametrize("regions", [False, True])
def test_zero_weight_voxels_affect_no_loss_or_gradient(regions):
    logits, target, weight = make_loss_inputs(0, regions, shape=(8, 8))
    weight[:, :, 2:5] = 0
    is_ignored = (weight == 0).expand_as(logits)
    side_logits = torch.randn(2, 3, 4, 4, requires_grad=True)
    criterion = SegmentationLoss(regions)

    def compute_total_loss(logits, target):
        image = torch.ones_like(weight)
        fused_prediction = fuse_foreground(criterion.to_probabilities(logits), image, weight, regions=regions)
        fused_target = fuse_foreground(target, image, weight, regions=regions)
        side_losses = compute_side_losses(criterion, logits, {"lf": side_logits}, target, weight)
        return (
            criterion(logits, target, weight)
            + sum(side_losses.values())
            + compute_target_enhanced_loss(fused_prediction, fused_target)
            + compute_spatial_similarity_loss(fused_prediction, fused_target)
        )

    loss = compute_total_loss(logits.requires_grad_(), target)
    loss.backward()
    assert logits.grad[~is_ignored].any()
    assert not logits.grad[is_ignored].any()
    assert not side_logits.grad[:, :, 1].any()
    assert compute_total_loss(logits + 9 * is_ignored * torch.randn_like(logits), target ^ is_ignored) == loss


def test_loss_is_finite_when_all_weights_are_zero():
    logits, target, weight = make_loss_inputs(0, regions=False)
    assert SegmentationLoss()(logits, target, 0 * weight).isfinite()


@pytest.mark.parametrize("regions", [False, True])
def test_chunking_preserves_loss_and_gradient(monkeypatch, regions):
    logits = torch.randn(2, 3, 7, 6, 5, requires_grad=True)
    weight = torch.rand(2, 1, 7, 6, 5)
    criterion = SegmentationLoss(regions)
    target = criterion.logits_to_one_hot(torch.randn_like(logits))
    results = []
    for limit in (10**6, 400):
        monkeypatch.setattr("nnunet_wtext.losses.segmentation.MAX_LOGITS_PER_CHUNK", limit)
        loss = criterion(logits, target, weight)
        results.append((loss, torch.autograd.grad(loss, logits)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("seed, num_channels", [(0, 1), (1, 2), (2, 4)])
def test_fusion_losses_match_naive_formulas(seed, num_channels):
    logits, target, weight = make_loss_inputs(seed, regions=False, shape=(3, 4, 5))
    restored, image = torch.randn(2, 2, num_channels, 3, 4, 5)
    probabilities = logits.softmax(1)
    unit_weight = torch.ones_like(weight)
    fused_prediction = fuse_foreground(probabilities, restored, unit_weight, regions=False)
    fused_target = fuse_foreground(target, image, unit_weight, regions=False)
    error = probabilities[:, 1:].sum(1, keepdim=True) * restored - target[:, 1:].any(1, keepdim=True) * image
    torch.testing.assert_close(compute_target_enhanced_loss(fused_prediction, fused_target), error.square().mean())

    prediction_similarity = fused_prediction.flatten(2).mT @ fused_prediction.flatten(2)
    target_similarity = fused_target.flatten(2).mT @ fused_target.flatten(2)
    assert prediction_similarity.shape == (2, 60, 60)
    expected = (prediction_similarity - target_similarity).square().mean()
    torch.testing.assert_close(compute_spatial_similarity_loss(fused_prediction, fused_target), expected)
    assert compute_spatial_similarity_loss(fused_target, fused_target) == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_spatial_similarity_is_accurate_at_full_size_under_autocast(device, dtype):
    torch.manual_seed(0)
    fused_target = torch.randn(1, 2, 192, 192, 128, device=device) + 1
    fused_prediction = (fused_target + 0.01 * torch.randn_like(fused_target)).to(dtype).requires_grad_()
    with torch.autocast(device, dtype):
        loss = compute_spatial_similarity_loss(fused_prediction, fused_target)
    loss.backward()
    a = fused_prediction.detach()[0].flatten(1).double()
    b = fused_target[0].flatten(1).double()
    squared_norm = (a @ a.T).square().sum() - 2 * (a @ b.T).square().sum() + (b @ b.T).square().sum()
    assert loss.item() == pytest.approx(squared_norm.item() / a.shape[1] ** 2, rel=2e-3)
    assert fused_prediction.grad.isfinite().all()
