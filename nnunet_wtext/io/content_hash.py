"""Hashes of voxel data, to detect duplicate and modified scans."""

import hashlib
from collections.abc import Iterable

import numpy as np

from nnunet_wtext.io.scan import Scan


def compute_scan_hash(scans: Iterable[Scan]) -> str:
    """Hash a case's raw voxels, invariant to file name, format, header, dtype, axis order and flips."""
    hasher = hashlib.sha256()
    for scan in scans:
        for channel in scan.voxels:
            profiles = [_serialize_profile(profile) for profile in _compute_axis_profiles(channel)]
            for profile in sorted(profiles):  # sorting removes the axis order
                hasher.update(hashlib.sha256(profile).digest())
    return hasher.hexdigest()[:32]


def compute_voxel_hash(voxels: Iterable[np.ndarray], shape: tuple[int, ...]) -> str:
    """Hash (z, y, x) channels in storage order, so that any modification, a flip too, changes the hash."""
    hasher = hashlib.sha256(str(shape).encode())
    for channel in voxels:
        for plane in channel:
            hasher.update(np.ascontiguousarray(plane, dtype=np.float32).data)
    return hasher.hexdigest()


def _compute_axis_profiles(channel: np.ndarray) -> list[np.ndarray]:
    """Return, for each axis of a (z, y, x) array, the exact sum of the float32 bit patterns in each of its slices."""
    z_profile, y_profile, x_profile = (np.zeros(size, np.uint64) for size in channel.shape)
    for index, plane in enumerate(channel):
        bits = (plane.astype(np.float32) + np.float32(0)).view(np.uint32)  # the addition turns -0.0 into 0.0
        row_sums = bits.sum(1, dtype=np.uint64)
        z_profile[index] = row_sums.sum()
        y_profile += row_sums
        x_profile += bits.sum(0, dtype=np.uint64)
    return [z_profile, y_profile, x_profile]


def _serialize_profile(profile: np.ndarray) -> bytes:
    """Return the same bytes for a profile and for its reverse."""
    little_endian = profile.astype("<u8")
    return min(little_endian.tobytes(), little_endian[::-1].tobytes())
