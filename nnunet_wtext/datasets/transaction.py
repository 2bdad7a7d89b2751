"""Change many files of a dataset atomically. If the process is killed, the next command completes the change."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nnunet_wtext.utils import files
from nnunet_wtext.utils.locks import acquire_lock

STAGING_DIRECTORY = ".adding"
"""A subdirectory of each directory that changes. It holds the new files under their final relative paths."""
_JOURNAL_FILE = ".committed.json"


@contextmanager
def lock_dataset(raw_directory: Path, timeout: float | None = None) -> Iterator[None]:
    """Exclude other changes to the dataset, and complete that of a killed process. See `acquire_lock` for `timeout`."""
    with acquire_lock(raw_directory / ".adding.lock", timeout=timeout, holder="Another `wtext add` or `wtext import`"):
        recover_transaction(raw_directory)
        yield


@contextmanager
def stage_transaction(raw_directory: Path) -> Iterator[Path]:
    """Yield an empty staging directory, and install its files unless an error occurs. Requires `lock_dataset`."""
    staging_directory = raw_directory / STAGING_DIRECTORY
    files.remove_path(staging_directory)
    try:
        yield staging_directory
    except BaseException:
        files.remove_path(staging_directory)
        raise
    commit_transaction(raw_directory, other_directories=[], moves=[])


def commit_transaction(
    raw_directory: Path, other_directories: Sequence[Path], moves: Sequence[tuple[Path, Path]]
) -> None:
    """Apply the (source, target) `moves` within `raw_directory`, and install the staged files of all directories."""
    journal = {
        "moves": [[str(path.relative_to(raw_directory)) for path in move] for move in moves],
        "others": [os.path.relpath(directory.resolve(), raw_directory.resolve()) for directory in other_directories],
    }
    files.write_json(raw_directory / _JOURNAL_FILE, journal)
    recover_transaction(raw_directory)


def recover_transaction(raw_directory: Path) -> None:
    """Apply what remains of the committed transaction in `raw_directory`, if there is one."""
    journal_path = raw_directory / _JOURNAL_FILE
    if not journal_path.is_file():
        return
    with acquire_lock(raw_directory / ".finishing.lock"):
        if not journal_path.is_file():  # another process has completed it
            return
        journal = files.read_json(journal_path)
        for source, target in journal["moves"]:
            if (raw_directory / source).exists():
                _move(raw_directory / source, raw_directory / target)
        other_directories = [(raw_directory.resolve() / path).resolve() for path in journal["others"]]
        for directory in (raw_directory, *other_directories):
            _install_staged_files(directory)
        journal_path.unlink()


def _install_staged_files(directory: Path) -> None:
    staging_directory = directory / STAGING_DIRECTORY
    for staged_path in sorted(path for path in staging_directory.rglob("*") if path.is_file()):
        _move(staged_path, directory / staged_path.relative_to(staging_directory))
    files.remove_path(staging_directory)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
