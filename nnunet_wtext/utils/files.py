"""Read text files with clear errors, and write files atomically."""

import hashlib
import json
import os
import platform
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nnunet_wtext.errors import DataError, ValidationIssue, WriteError, WtextError, find_duplicates, get_error_reason

Json = dict[str, Any]
"""A parsed JSON object."""
STALE_TIMEOUT_SECONDS = 3600
"""Another host's temporary path is stale once nothing in it has been modified for this long."""
_TEMPORARY_PREFIX = ".draft-"
_SCRATCH_NAME = "scratch"
_TEMPORARY_PART_PATTERN = re.compile(rf"{re.escape(_TEMPORARY_PREFIX)}\w+-\d+-\w{{8}}-({_SCRATCH_NAME}[/\\])?")
_HOST_ID = hashlib.sha256(platform.node().encode()).hexdigest()[:6]
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_last_write_mtime_ns: dict[Path, int] = {}
"""Each directory's mtime after this process last wrote there. While it is unchanged, there are no new stale paths."""


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte order mark. Raises `DataError` on failure."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(ValidationIssue(path, "is not UTF-8 text", "save it with the encoding UTF-8")) from error
    except OSError as error:
        raise DataError(ValidationIssue(path, f"cannot be read ({error.strerror})", "check the path")) from error


def read_json(path: Path) -> Any:
    """Parse a JSON file. Raises `DataError` for invalid JSON and for duplicate keys."""

    def build_object(pairs: list[tuple[str, Any]]) -> Json:
        duplicates = find_duplicates(key for key, _ in pairs)
        if duplicates:
            raise DataError(ValidationIssue(path, f"has the key '{duplicates[0]}' twice", "remove the duplicate"))
        return dict(pairs)

    try:
        return json.loads(read_text(path), object_pairs_hook=build_object)
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON ({error.msg})"
        raise DataError(ValidationIssue(path, problem, f"correct line {error.lineno}, column {error.colno}")) from error


def _make_temporary_path(directory: Path, name: str) -> Path:
    """Return an unused hidden path that encodes this host and PID. Creates `directory` and removes stale paths."""
    directory.mkdir(parents=True, exist_ok=True)
    if _last_write_mtime_ns.get(directory) != directory.stat().st_mtime_ns:
        for path in directory.glob(f"{_TEMPORARY_PREFIX}*"):
            with suppress(OSError):  # already removed, or owned by another user
                if _is_stale(path):
                    remove_path(path)
    return directory / f"{_TEMPORARY_PREFIX}{_HOST_ID}-{os.getpid()}-{uuid.uuid4().hex[:8]}-{name}"


def _is_stale(temporary_path: Path) -> bool:
    """Return whether the writer has died: by its PID on this host, else by the time since the last modification."""
    host_match = re.match(rf"{re.escape(_TEMPORARY_PREFIX)}{_HOST_ID}-(\d+)-", temporary_path.name)
    if host_match and os.name == "posix":
        try:
            os.kill(int(host_match[1]), 0)  # signal 0 only tests that the process exists
        except ProcessLookupError:
            return True
        return False
    last_modified = max(path.stat().st_mtime for path in (temporary_path, *temporary_path.rglob("*")))
    return time.time() - last_modified > STALE_TIMEOUT_SECONDS


@contextmanager
def report_write_errors(path: Path, *library_errors: type[Exception]) -> Iterator[None]:
    """Convert an `OSError`, or one of `library_errors`, to a `WriteError` that names the final location of `path`."""
    error_types: tuple[type[Exception], ...] = (OSError, *library_errors)
    try:
        yield
    except WtextError:
        raise
    except error_types as error:
        reason = getattr(error, "strerror", None) or get_error_reason(error)
        raise WriteError(Path(_TEMPORARY_PART_PATTERN.sub("", str(path))), reason) from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same file ending, and rename the file or directory made there to `path`."""
    with report_write_errors(path):
        temporary_path = _make_temporary_path(path.parent, path.name)
        try:
            yield temporary_path
            temporary_path.replace(path)
            _last_write_mtime_ns[path.parent] = path.parent.stat().st_mtime_ns
        finally:
            remove_path(temporary_path)


@contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield a hidden temporary directory inside `parent`, so that moving its files to `parent` is atomic."""
    with report_write_errors(parent):
        temporary_path = _make_temporary_path(parent, _SCRATCH_NAME)
        temporary_path.mkdir()
        try:
            yield temporary_path
        finally:
            remove_path(temporary_path)
            _last_write_mtime_ns[parent] = parent.stat().st_mtime_ns


def remove_path(path: Path) -> None:
    """Remove a file or a directory tree, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path) -> None:
    """Remove the temporary paths that killed processes left. The caller must be the only writer to `directory`."""
    for path in directory.glob(f"{_TEMPORARY_PREFIX}*"):
        remove_path(path)


def flush_to_disk(path: Path) -> None:
    """Call `fsync` on the file. Network file systems report an exceeded quota only here."""
    with report_write_errors(path), path.open("rb+") as stream:
        os.fsync(stream.fileno())


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, as UTF-8."""
    write_bytes(path, text.encode())


def write_json(path: Path, content: Any) -> None:
    """Write `content` atomically, as indented JSON."""
    write_text(path, json.dumps(content, indent=2) + "\n")


def write_csv(path: Path, table: Any) -> None:
    """Write a pandas DataFrame atomically, without its index and with formula-like cells escaped."""
    escaped_table = table.map(escape_csv_cell).rename(columns=escape_csv_cell)
    write_text(path, escaped_table.to_csv(index=False, lineterminator="\n"))


def copy_file(source: Path, destination: Path) -> None:
    """Copy a file's content atomically."""
    with write_atomically(destination) as temporary_path:
        shutil.copyfile(source, temporary_path)


def escape_csv_cell(cell: Any) -> Any:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES):
        return f"'{cell}"
    return cell


def escape_markdown(text: str) -> str:
    """Escape Markdown syntax and collapse whitespace, for one line or table cell."""
    return re.sub(r"[\\`*_\[\]<>|&$~!]", r"\\\g<0>", " ".join(text.split()))


def compute_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of a file."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def check_format_version(path: Path, version: object, max_version: int) -> None:
    """Raise `DataError` unless the format `version` stored in `path` is an integer up to `max_version`."""
    if not isinstance(version, int) or version > max_version:
        problem = f"has format {version}, and this release reads formats up to {max_version}"
        raise DataError(ValidationIssue(path, problem, "upgrade nnunet_wtext"))
