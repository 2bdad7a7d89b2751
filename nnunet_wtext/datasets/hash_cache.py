"""Cache a content hash of each case, so that its files are read again only when they change."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from nnunet_wtext.datasets.cases import Case
from nnunet_wtext.errors import DataError, WtextError
from nnunet_wtext.utils import files
from nnunet_wtext.utils.files import Json
from nnunet_wtext.utils.locks import acquire_lock
from nnunet_wtext.utils.runtime import map_scans

FORMAT = 1


def get_file_stats(case: Case) -> list[list[Any]]:
    """Return [name, size in bytes, mtime in ns] for each file of `case` that exists."""
    return [[path.name, path.stat().st_size, path.stat().st_mtime_ns] for path in case.files if path.is_file()]


def get_case_hashes(
    cache_path: Path, cases: Mapping[str, Case], compute_hash: Callable[[Case], str], save: bool = True
) -> dict[str, str]:
    """Return the content hash of each case, recomputing those whose file size or mtime changed.

    Args:
        cache_path: JSON cache. Its entries that are not in `cases` are returned too.
        cases: Cases by cache key.
        compute_hash: Called for each stale case. On `DataError` the cached hash, or "", is kept.
        save: Write new hashes to `cache_path`.
    """
    entries = _read_entries(cache_path)
    stale_keys = _find_stale_keys(entries, cases)
    if stale_keys and not save:
        entries |= _compute_entries(stale_keys, entries, cases, compute_hash)
    elif stale_keys:
        with ExitStack() as stack:
            with suppress(OSError):  # if the directory is read-only, the next run hashes them again
                stack.enter_context(acquire_lock(cache_path.with_suffix(".lock")))
            entries = _read_entries(cache_path)  # another process may have updated the cache
            entries |= _compute_entries(_find_stale_keys(entries, cases), entries, cases, compute_hash)
            with suppress(WtextError):
                files.write_json(cache_path, {"format": FORMAT, "cases": entries})
    return {key: entry["hash"] for key, entry in entries.items()}


def _read_entries(cache_path: Path) -> dict[str, Json]:
    if not cache_path.is_file():
        return {}
    content = files.read_json(cache_path)
    files.check_format_version(cache_path, content["format"], FORMAT)
    return content["cases"]


def _find_stale_keys(entries: Mapping[str, Json], cases: Mapping[str, Case]) -> list[str]:
    return [key for key, case in cases.items() if entries.get(key, {}).get("files") != get_file_stats(case)]


def _compute_entries(
    keys: list[str], old_entries: Mapping[str, Json], cases: Mapping[str, Case], compute_hash: Callable[[Case], str]
) -> dict[str, Json]:
    def compute_entry(key: str) -> Json:
        file_stats = get_file_stats(cases[key])
        try:
            content_hash = compute_hash(cases[key])
        except DataError:  # the code that uses the case reports it
            content_hash = old_entries.get(key, {}).get("hash", "")
        return {"files": file_stats, "hash": content_hash}

    return dict(zip(keys, map_scans(compute_entry, keys, "Identifying scans"), strict=True))
