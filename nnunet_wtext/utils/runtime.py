"""The CPUs, memory, devices and environment of this process, and progress display."""

import ctypes
import math
import os
import platform
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import track

from nnunet_wtext.errors import WtextError

if TYPE_CHECKING:
    import torch

MAX_CONCURRENT_SCANS = 4
# Parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def get_cpu_count() -> int:
    """Return the number of cores allotted to this process by CPU affinity, the cgroup quota and SLURM."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, min(limits))


def get_thread_count() -> int:
    """Return the number of compute threads: the allotted cores, capped by OMP_NUM_THREADS."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if not requested.isdigit():
        return get_cpu_count()
    return max(1, min(get_cpu_count(), int(requested)))


def configure_malloc() -> None:
    """Make glibc reuse the memory that a training step frees. Page faults otherwise take a tenth of the next step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def get_peak_memory_bytes() -> int | None:
    """Return the peak resident set size of this process, or None on Windows."""
    if sys.platform == "win32":
        return None
    import resource

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def find_device(name: str | None = None) -> "torch.device":
    """Return the device `name`, by default CUDA if available and else the CPU. Raises if its type is unavailable."""
    import torch

    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    name = name or ("cuda" if availability["cuda"] else "cpu")
    if not availability.get(name.partition(":")[0]):
        choices = " or ".join(device_type for device_type, is_available in availability.items() if is_available)
        raise WtextError(f"There is no device '{name}' here. Set the device to {choices}.")
    return torch.device(name)


def has_half_precision(device: "torch.device") -> bool:
    """Return whether `device` has native 16-bit arithmetic: CUDA, or a CPU with AVX-512 BF16."""
    import torch

    return device.type == "cuda" or (device.type == "cpu" and torch.cpu._is_avx512_bf16_supported())


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], *, num_workers: int | None = None
) -> Iterator[R]:
    """Yield `function(item)` in order, at most `num_workers` items ahead of the consumer, so memory stays bounded."""
    # Executor.map(buffersize=) does this, but needs Python 3.14, and this code must run on 3.12.
    num_workers = num_workers or min(get_cpu_count(), MAX_CONCURRENT_SCANS)
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(num_workers) as executor:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > num_workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def format_duration(seconds: float) -> str:
    """Format a duration as "45 s", "12 min" or "2.5 h"."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    if minutes < 90:
        return f"{minutes} min"
    return f"{seconds / 3600:.1f} h"


def track_progress[T](items: Iterable[T], description: str, total: int) -> Iterable[T]:
    """Iterate over `items` with a progress bar on stderr, unless `total` is below 2."""
    return track(items, description, total=total, console=Console(stderr=True), disable=total < 2)


def map_scans[T, R](function: Callable[[T], R], items: Sequence[T], description: str) -> list[R]:
    """Apply `function` to `items` in up to `MAX_CONCURRENT_SCANS` threads, with a progress bar."""
    return list(track_progress(map_in_threads(function, items), description, len(items)))


@contextmanager
def override_environment(**variables: str) -> Iterator[None]:
    """Set environment variables, and restore their previous values on exit."""
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
