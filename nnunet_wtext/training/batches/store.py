"""Open preprocessed cases, cache them in memory, and read boxes from them."""

import math
from typing import Any, NamedTuple

import numpy as np

from nnunet_wtext.datasets.preprocessed import PreprocessedCase, report_damaged_case
from nnunet_wtext.integration import compat
from nnunet_wtext.training.batches.augmentation import PADDING_LABEL

MAX_CACHE_BYTES = 256 * 2**20
"""Limit of each `VolumeStore`, in each process. A cached case is decompressed only once."""


class Volume(NamedTuple):
    """The arrays of one preprocessed case. Unless they are cached, only the indexed part is decompressed."""

    case: PreprocessedCase
    image: Any
    """(C, z, y, x)."""
    labels: Any
    """(1, z, y, x)."""
    shape: np.ndarray
    """(z, y, x)."""

    def copy_box(self, low: np.ndarray, high: np.ndarray, image: np.ndarray, labels: np.ndarray) -> None:
        """Copy the box `[low, high)` to the origin of `image` and `labels`, and pad what the scan does not cover."""
        source_low = np.clip(low, 0, self.shape)
        source_high = np.clip(high, 0, self.shape)
        if (source_high <= source_low).any():
            image[...] = 0
            labels[...] = PADDING_LABEL
            return
        source_slices = list(map(slice, source_low.tolist(), source_high.tolist()))
        for source, destination, padding in ((self.image, image, 0), (self.labels, labels, PADDING_LABEL)):
            interior = _fill_margins(destination, source_low - low, source_high - low, padding)
            with report_damaged_case(*self.case):
                interior[...] = source[:, *source_slices]

    def read_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the whole image and label map."""
        with report_damaged_case(*self.case):
            return self.image[:], self.labels[:]

    def read_subsampled_labels(self, max_side: int = 192) -> np.ndarray:
        """Return the whole label map, strided so that no side exceeds `max_side`."""
        with report_damaged_case(*self.case):
            slices = [slice(None, None, math.ceil(side / max_side)) for side in self.labels.shape[1:]]
            return self.labels[:][:, *slices]


def _fill_margins(array: np.ndarray, low: np.ndarray, high: np.ndarray, value: int) -> np.ndarray:
    """Fill the (C, z, y, x) `array` with `value` outside `[low, high)`, and return a view of the interior."""
    for axis, (start, stop) in enumerate(zip(low, high, strict=True), start=1):
        before, array, after = np.split(array, (start, stop), axis)
        before[...] = value
        after[...] = value
    return array


class VolumeStore:
    """Maps a case to its `Volume`, and keeps cases in memory up to `MAX_CACHE_BYTES`."""

    def __init__(self) -> None:
        self.cache: dict[PreprocessedCase, Volume] = {}
        self.cached_bytes = 0

    def __getitem__(self, case: PreprocessedCase) -> Volume:
        if case in self.cache:
            return self.cache[case]
        with report_damaged_case(*case):
            image, labels = compat.open_arrays(*case)
            shape = np.array(image.shape[1:])
            num_bytes = 4 * np.prod(image.shape) + 2 * np.prod(labels.shape)  # float32 and int16
            if self.cached_bytes + num_bytes > MAX_CACHE_BYTES:
                return Volume(case, image, labels, shape)
            self.cache[case] = Volume(case, image[:], labels[:], shape)
            self.cached_bytes += num_bytes
        return self.cache[case]
