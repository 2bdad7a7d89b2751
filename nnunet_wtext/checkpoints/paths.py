"""Find a fold's checkpoint files. As in nnU-Net, a name stands for its file with either extension."""

from pathlib import Path

from nnunet_wtext.checkpoints.names import BEST, FINAL, LATEST, PREVIOUS
from nnunet_wtext.integration.compat import CHECKPOINT_EXTENSIONS


def get_checkpoint_paths(path: Path) -> list[Path]:
    """Return `path` with each extension. The one that the installed nnU-Net writes comes first."""
    stem = path.with_suffix("") if path.suffix in CHECKPOINT_EXTENSIONS else path
    return [stem.with_name(stem.name + extension) for extension in CHECKPOINT_EXTENSIONS]


def find_checkpoint(path: Path) -> Path | None:
    """Return `path` if it exists, else the existing file of that name with a checkpoint extension, else None."""
    return next(filter(Path.is_file, (path, *get_checkpoint_paths(path))), None)


def list_checkpoints(fold_directory: Path) -> list[Path]:
    """Return the fold's checkpoints, newest first."""
    paths = (find_checkpoint(fold_directory / name) for name in (FINAL, LATEST, PREVIOUS, BEST))
    return [path for path in paths if path]
