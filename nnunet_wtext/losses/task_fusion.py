"""The losses of the patch-free network's task-fusion module (TFM).

They compare two fused images: A, the predicted foreground probability times the super-resolution output, and B, the
target's foreground times the input image.
"""

import torch
from torch import Tensor


def fuse_foreground(channels: Tensor, image: Tensor, weight: Tensor, *, regions: bool) -> Tensor:
    """Multiply `image` by the foreground of `channels`, which are (B, K, ...) probabilities or targets.

    The result is scaled by the square root of `weight`, so that squared errors are weighted by `weight`.
    """
    foreground = channels.float().amax(1, keepdim=True) if regions else 1 - channels[:, :1].float()
    return foreground * weight.sqrt() * image.float()


def compute_target_enhanced_loss(fused_prediction: Tensor, fused_target: Tensor) -> Tensor:
    """Return mean((A - B)²)."""
    return (fused_prediction - fused_target).square().mean()


def compute_spatial_similarity_loss(fused_prediction: Tensor, fused_target: Tensor) -> Tensor:
    """Return mean((AAᵀ - BBᵀ)²) over all pairs of the V voxels, exactly, in memory linear in V.

    With S = A + B and D = A - B, both V x C, the squared norm is (⟨SᵀS, DᵀD⟩ + ⟨SᵀD, DᵀS⟩) / 2. Unlike
    the expansion in A and B, it subtracts no large, nearly equal numbers as the prediction improves.
    """
    with torch.autocast(fused_prediction.device.type, enabled=False):
        a = fused_prediction.float().flatten(2)
        b = fused_target.float().flatten(2)
        num_voxels = a.shape[2]
        s = a + b
        d = a - b
        gram_ss = s @ s.mT / num_voxels
        gram_dd = d @ d.mT / num_voxels
        gram_sd = s @ d.mT / num_voxels
        return (gram_ss * gram_dd + gram_sd * gram_sd.mT).sum((1, 2)).mean() / 2
