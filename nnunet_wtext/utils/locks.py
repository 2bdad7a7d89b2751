"""File locks between processes and hosts, on any shared file system."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from nnunet_wtext.errors import WtextError

LEASE_SECONDS = 30.0
"""Without `flock`, a lock expires when its holder has not renewed the lease for this long."""
_FLOCK_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def acquire_lock(
    path: Path, *, timeout: float | None = None, holder: str = "Another process", remove: bool = False
) -> Iterator[None]:
    """Hold an exclusive lock on `path`. The lock of a killed process is released, or expires.

    Args:
        path: The lock file.
        timeout: Seconds to wait before raising `WtextError`. None waits indefinitely.
        holder: How that error refers to the process that holds the lock.
        remove: Delete the lock file on release. filelock makes a process that waited on it open a new one.
    """
    lock: filelock.BaseFileLock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        try:
            lock.acquire(timeout=-1 if timeout is None else timeout)
        except OSError as error:
            if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
                raise
            # Lustre and some NFS mounts have no flock. Wait long enough for a killed holder's lease to expire.
            lock = filelock.SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS)
            lock.acquire(timeout=-1 if timeout is None else timeout + 1.5 * LEASE_SECONDS)
    except filelock.Timeout:
        raise WtextError(f"{holder} holds {lock.lock_file}. Wait for it to end, or stop it.") from None
    try:
        yield
    finally:
        if remove:
            with suppress(OSError):  # Windows cannot delete an open file
                path.unlink()
        lock.release()
