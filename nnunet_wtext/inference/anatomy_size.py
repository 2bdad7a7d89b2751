"""Measure how large the imaged anatomy is. That tells one body part from another where the intensities do not."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

MIN_SIZE_FACTOR = 1.35
"""A size within this factor of the training scans' geometric mean is never unusual."""
NUM_STANDARD_DEVIATIONS = 3.5
MIN_CASE_COUNT = 3
"""The mean and the spread of fewer cases would reveal their sizes."""


def compute_body_size(channel: np.ndarray, extent_mm: Sequence[float]) -> list[float]:
    """Return the size in mm, along each axis, of the voxels of `channel` that are brighter than its mean.

    It is the side of a box with the same variance, so neither the surrounding air nor single voxels change it much.
    `extent_mm` is the size of the whole `channel`.
    """
    is_body = channel >= min(channel.mean(), channel.max())  # the mean of a constant image may be rounded up
    sizes = []
    for axis, length in enumerate(is_body.shape):
        profile = is_body.sum(tuple(other for other in range(is_body.ndim) if other != axis))
        variance = np.cov(np.arange(length), aweights=profile, ddof=0)
        sizes.append(math.sqrt(12 * variance + 1) * extent_mm[axis] / length)
    return sizes


def compute_size_limits(sizes: Sequence[Sequence[float]]) -> list[Any]:
    """Return [lower, upper] limits along each axis, from the mean and the spread of the log `sizes`, or []."""
    if len(sizes) < MIN_CASE_COUNT:
        return []
    log_sizes = np.log(sizes)
    margin = np.maximum(math.log(MIN_SIZE_FACTOR), NUM_STANDARD_DEVIATIONS * log_sizes.std(0, ddof=1))
    return [[float(f"{limit:.3g}") for limit in np.exp(log_sizes.mean(0) + sign * margin)] for sign in (-1, 1)]


def is_outside_limits(size: Sequence[float], limits: list[Any]) -> bool:
    """Return whether `size` is outside the result of `compute_size_limits` along any axis."""
    return any(not low <= length <= high for length, low, high in zip(size, *limits, strict=True))
