"""Load a checkpoint without running any code that it might hold."""

import logging
import pickle
import zipfile
from contextlib import suppress
from pathlib import Path

from nnunet_wtext.checkpoints.checksum import compute_tensor_checksum
from nnunet_wtext.checkpoints.paths import find_checkpoint, list_checkpoints
from nnunet_wtext.checkpoints.schema import Checkpoint, get_training_state, migrate_checkpoint
from nnunet_wtext.errors import DataError, ValidationIssue
from nnunet_wtext.integration import compat

logger = logging.getLogger(__name__)


class DamagedCheckpointError(DataError):
    """The file is truncated, corrupt, or not a checkpoint."""


def load_checkpoint(path: Path) -> Checkpoint:
    """Read the checkpoint that `path` names, with either extension or none."""
    existing_path = find_checkpoint(path)
    if existing_path is None:
        raise DataError(ValidationIssue(path, "does not exist", "name a fold's checkpoint_final file"))
    try:
        _check_zip_checksums(existing_path)
        content = compat.load_checkpoint_file(existing_path)
        content["network_weights"].items()  # raises unless the file holds a state dict
    except pickle.UnpicklingError as error:
        problem = "is damaged, or holds objects other than tensors and plain data, which could run code"
        issue = ValidationIssue(existing_path, problem, "restore it, or save it again without them")
        raise DamagedCheckpointError(issue) from error
    except Exception as error:
        problem = f"is damaged, or is not a checkpoint ({error!r})"
        raise DamagedCheckpointError(ValidationIssue(existing_path, problem, "restore it from a copy")) from error
    return migrate_checkpoint(content, existing_path)


def load_newest_checkpoint(fold_directory: Path) -> Checkpoint | None:
    """Return the fold's newest intact checkpoint, or None if it has no checkpoint file.

    A newer, damaged file gets the extension ".damaged". If the oldest file is damaged too, its error is raised.
    """
    paths = list_checkpoints(fold_directory)
    for path in paths:
        try:
            return _load_verified_checkpoint(path)
        except DamagedCheckpointError:
            if path == paths[-1]:
                raise
            logger.warning("%s is damaged. Falling back to the checkpoint before it.", path.name)
            # Under its old name, the next save would rotate it over the intact checkpoint.
            with suppress(FileNotFoundError):  # another rank has renamed it
                path.replace(path.with_suffix(".damaged"))
    return None


def _check_zip_checksums(path: Path) -> None:
    """Raise if `path` is a zip archive with a corrupt member. `torch.load` does not check."""
    if zipfile.is_zipfile(path) and path.suffix != ".safetensors":
        with zipfile.ZipFile(path) as archive:
            if corrupt_member := archive.testzip():
                raise zipfile.BadZipFile(f"bad checksum in {corrupt_member}")


def _load_verified_checkpoint(path: Path) -> Checkpoint:
    """Load a checkpoint and verify its checksum. A final one has none, since nnU-Net's tools rewrite its weights."""
    checkpoint = load_checkpoint(path)
    expected_checksum = get_training_state(checkpoint).get("checksum")
    if expected_checksum is not None and expected_checksum != compute_tensor_checksum(checkpoint):
        raise DamagedCheckpointError(ValidationIssue(path, "differs from its checksum", "restore it from a copy"))
    return checkpoint
