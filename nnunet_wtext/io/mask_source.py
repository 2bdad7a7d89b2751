"""Identify the scan that a mask was predicted from. The identifier follows the checksum in the mask's header."""

import hashlib
import os
import uuid
from collections.abc import Sequence
from pathlib import Path

from nnunet_wtext.io.content_hash import compute_voxel_hash
from nnunet_wtext.io.dicom import DicomSeries
from nnunet_wtext.io.scan import Scan

SOURCE_KEY = "wtext_source"
"""The key of the result of `compute_source_id`, in a scan's nnU-Net properties and in its mask's `Scan.metadata`."""
_HASH_LENGTH = 16
"""In hexadecimal digits. The checksum and two hashes must fit into the 80 bytes of NIfTI's description."""


def compute_location_hash(path: Path) -> str:
    """Hash the absolute `path`, and the UID of a series, since a drive or an inbox holds one series after another."""
    # A de-identified series without a UID matches by its voxels alone.
    series_uid = (path.uid or uuid.uuid4()) if isinstance(path, DicomSeries) else ""
    return hashlib.sha256(os.fsencode(f"{os.path.realpath(path)}\0{series_uid}")).hexdigest()[:_HASH_LENGTH]


def compute_source_id(scans: Sequence[Scan]) -> str:
    """Return "LOCATION-CONTENT": the hashes of the path and of the voxels of one case's `scans`."""
    channels = (channel for scan in scans for channel in scan.voxels)
    content_hash = compute_voxel_hash(channels, scans[0].shape)[:_HASH_LENGTH]
    return f"{compute_location_hash(scans[0].path)}-{content_hash}"


def is_same_source(first_id: str, second_id: str) -> bool:
    """Return whether two source IDs share a hash. A scan that was either edited or moved is still the same scan."""
    return not set(first_id.split("-")).isdisjoint(second_id.split("-"))


def has_same_voxels(first_id: str, second_id: str) -> bool:
    """Return whether two source IDs both have a content hash, and it is the same."""
    content_hash = first_id.partition("-")[2]
    return bool(content_hash) and content_hash == second_id.partition("-")[2]
