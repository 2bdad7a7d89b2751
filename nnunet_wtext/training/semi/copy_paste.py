"""Bidirectional copy-paste (Bai et al., CVPR 2023)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nnunet_wtext.training.batches.batch import Batch


def sample_box_masks(image: Tensor, ratio: float, inverted: Sequence[bool], rng: np.random.Generator) -> Tensor:
    """Sample the paper's mask M for each sample: true except in one random box.

    Args:
        image: (B, C, *size). Gives the device and the shape, (B, 1, *size), of the masks.
        ratio: Each side of the box, as a fraction of that side of the image.
        inverted: Per sample, whether to return 1 - M.
    """
    shape = np.array(image.shape[2:])
    box_size = np.maximum((shape * ratio).astype(int), 1)
    masks = torch.empty((len(image), 1, *image.shape[2:]), dtype=torch.bool, device=image.device)
    for mask, is_inverted in zip(masks, inverted, strict=True):
        corner = rng.integers(0, shape - box_size + 1)
        box_slices = map(slice, corner, corner + box_size)
        mask.fill_(not is_inverted)
        mask[0, *box_slices].fill_(is_inverted)
    return masks


def mix_batches(first: Batch, second: Batch, masks: Tensor) -> Batch:
    """Return `masks * first + (1 - masks) * second` for the images, targets and weights.

    With a labeled `first`, this is the paper's X_in for the mask M, and its X_out for 1 - M.
    """
    return Batch(*(torch.where(masks, a, b) for a, b in zip(first, second, strict=True)))
