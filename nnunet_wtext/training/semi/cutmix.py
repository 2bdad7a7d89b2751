"""CutMix (Yun et al., ICCV 2019) within a batch, in 2D and 3D."""

import numpy as np
import torch

from nnunet_wtext.training.batches.batch import Batch
from nnunet_wtext.training.semi.copy_paste import mix_batches

MAX_ASPECT_RATIO = 1 / 0.3
"""The largest ratio of two sides of a box, each as a fraction of that side of the patch."""


def sample_box(shape: np.ndarray, volume_fraction: float, rng: np.random.Generator) -> list[slice]:
    """Return a box of random aspect ratio and position that covers `volume_fraction` of a patch of `shape`."""
    # The logarithms of the relative sides sum to that of `volume_fraction`, and none is positive.
    mean_log_side = np.log(volume_fraction) / len(shape)
    deviations = rng.uniform(0, np.log(MAX_ASPECT_RATIO), len(shape))
    deviations -= deviations.mean()
    if deviations.max() > -mean_log_side:
        deviations *= -mean_log_side / deviations.max()
    size = np.rint(shape * np.exp(mean_log_side + deviations)).astype(int).clip(1, shape)
    corner = rng.integers(0, shape - size + 1)
    return list(map(slice, corner, corner + size))


def apply_cutmix(
    batch: Batch, volume_range: tuple[float, float], probability: float, rng: np.random.Generator
) -> Batch:
    """Replace one box of each patch by that box of the previous patch, in the images, targets and weights.

    A batch of one patch, as each of several GPUs may have, takes the box from itself, shifted by half of each side.

    Args:
        volume_range: The bounds of the uniformly sampled fraction of the patch that a box covers.
        probability: The probability that a patch is mixed.
    """
    shape = np.array(batch.image.shape[2:])
    masks = torch.zeros_like(batch.weight, dtype=torch.bool)
    for mask in masks:
        if rng.uniform() < probability:
            mask[0, *sample_box(shape, rng.uniform(*volume_range), rng)].fill_(True)
    if len(masks) > 1:
        shifts = [1]
        dims = [0]
    else:
        shifts = (shape // 2).tolist()
        dims = list(range(2, masks.ndim))
    source = Batch(*(tensor.roll(shifts, dims) for tensor in batch))
    return mix_batches(source, batch, masks)
