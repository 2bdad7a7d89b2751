"""A checksum of a checkpoint's tensors. A safetensors file has none, so damage to it would go unnoticed."""

import zlib
from typing import Any

import torch


def compute_tensor_checksum(value: Any, checksum: int = 0) -> int:
    """Return the CRC-32 of all CPU tensors in nested dicts, lists and tuples, continuing from `checksum`."""
    if isinstance(value, torch.Tensor):
        return zlib.crc32(value.contiguous().reshape(-1).view(torch.uint8).numpy().data, checksum)
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            checksum = compute_tensor_checksum(item, checksum)
    return checksum
