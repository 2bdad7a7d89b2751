"""Run nnU-Net's planner without importing the caller's script again."""

import multiprocessing
import multiprocessing.dummy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from nnunet_wtext.integration import compat


@contextmanager
def avoid_spawned_processes() -> Iterator[None]:
    """Make nnU-Net's planner use threads and, on Linux, fork. A spawned process would import `__main__` again."""
    start_method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else start_method, force=True)
    threaded_multiprocessing = SimpleNamespace(get_context=lambda _: multiprocessing.dummy)
    try:
        with mock.patch(f"{compat.PROCESS_POOL_MODULE}.multiprocessing", threaded_multiprocessing):
            yield
    finally:
        multiprocessing.set_start_method(start_method, force=True)
