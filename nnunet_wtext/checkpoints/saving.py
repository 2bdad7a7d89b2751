"""Write a fold's checkpoints atomically, and keep the previous one as a fallback."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnunet_wtext.checkpoints.checksum import compute_tensor_checksum
from nnunet_wtext.checkpoints.names import BEST, FINAL, LATEST, PREVIOUS
from nnunet_wtext.checkpoints.paths import find_checkpoint, get_checkpoint_paths
from nnunet_wtext.checkpoints.schema import Checkpoint
from nnunet_wtext.integration import compat
from nnunet_wtext.utils import files
from nnunet_wtext.utils.locks import acquire_lock

LOCK_TIMEOUT_SECONDS = 10
"""The workers of a killed run hold its lock for a few more seconds."""


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` in the installed nnU-Net's format, whatever the extension of `path`.

    Writing the latest or the final checkpoint renames an existing checkpoint_latest to checkpoint_previous.
    """
    path = get_checkpoint_paths(path)[0]
    content = _to_serializable(checkpoint, cpu_copies={})
    if path.stem == FINAL:  # as in nnU-Net 2.9: training never continues from it
        del content["optimizer_state"]
        del content["grad_scaler_state"]
    else:
        content["wtext"]["checksum"] = compute_tensor_checksum(content)
    with files.write_atomically(path) as temporary_path:
        compat.save_checkpoint_file(content, temporary_path)
        files.flush_to_disk(temporary_path)
        if path.stem in (LATEST, FINAL):
            _rename_latest_to_previous(path.parent)
    _remove_other_format(path)


def copy_latest_to_best(fold_directory: Path) -> None:
    """Copy checkpoint_latest to checkpoint_best."""
    latest_path = get_checkpoint_paths(fold_directory / LATEST)[0]
    best_path = latest_path.with_stem(BEST)
    files.copy_file(latest_path, best_path)
    _remove_other_format(best_path)


@contextmanager
def lock_output_directory(fold_directory: Path) -> Iterator[None]:
    """Lock `fold_directory` against other runs, and delete the temporary files that a killed run left in it."""
    with acquire_lock(fold_directory / ".lock", timeout=LOCK_TIMEOUT_SECONDS, holder="Another run"):
        files.remove_temporary_files(fold_directory)
        yield


def _rename_latest_to_previous(fold_directory: Path) -> None:
    if latest_path := find_checkpoint(fold_directory / LATEST):
        previous_path = latest_path.replace(latest_path.with_stem(PREVIOUS))
        _remove_other_format(previous_path)


def _remove_other_format(path: Path) -> None:
    """Delete the checkpoint that has the name of `path` and the other extension."""
    for other_path in get_checkpoint_paths(path):
        if other_path != path:
            other_path.unlink(missing_ok=True)


def _to_serializable(value: Any, cpu_copies: dict[Any, torch.Tensor]) -> Any:
    """Convert `value` to CPU tensors and built-in types, which any machine loads with `weights_only=True`.

    `cpu_copies` caches the converted tensors, so that aliased tensors stay aliased.
    """
    if isinstance(value, torch.Tensor):
        cache_key = (value.device, value.data_ptr(), value.shape, value.dtype)
        if cache_key not in cpu_copies:
            cpu_copies[cache_key] = value.detach().cpu()
        return cpu_copies[cache_key]
    if isinstance(value, dict):
        return {key: _to_serializable(item, cpu_copies) for key, item in value.items()}
    if isinstance(value, list):
        return [_to_serializable(item, cpu_copies) for item in value]
    if isinstance(value, tuple):
        return tuple(_to_serializable(item, cpu_copies) for item in value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return value
