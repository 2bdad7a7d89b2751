"""The ranks of a run: a single process, those of nnU-Net's -num_gpus, or those of torchrun."""

import os
from typing import Any

import torch
from torch import distributed

from nnunet_wtext.errors import WtextError
from nnunet_wtext.integration import compat
from nnunet_wtext.utils.runtime import configure_malloc, find_device, get_cpu_count, get_thread_count


class DistributedContext:
    """This process's rank and device, and collectives for small values. They use gloo, so no GPU waits for them."""

    def __init__(self, device: torch.device) -> None:
        find_device(device.type)  # raises if there is no such device
        compat.join_torchrun_process_group(device)
        if distributed.is_available() and distributed.is_initialized():
            self.rank = distributed.get_rank()
            self.world_size = distributed.get_world_size()
            self.local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.world_size))
            device_index = int(os.environ.get("LOCAL_RANK", self.rank))
        else:
            self.rank = 0
            self.world_size = 1
            self.local_world_size = 1
            device_index = device.index or 0
        self.device = device
        if device.type == "cuda":
            self.device = torch.device("cuda", device_index)
            torch.cuda.set_device(self.device)
        self._group: Any = distributed.new_group(backend="gloo") if self.world_size > 1 else None

    @property
    def cores_per_rank(self) -> int:
        """The number of this machine's CPU cores that each of its ranks may use."""
        return max(1, get_cpu_count() // self.local_world_size)

    def configure_cpu_threads(self) -> None:
        """Limit torch to `cores_per_rank` threads and tune malloc, if the device is the CPU."""
        if self.device.type == "cpu":
            torch.set_num_threads(min(get_thread_count(), self.cores_per_rank))
            configure_malloc()

    def get_local_batch_indices(self, batch_size: int) -> range:
        """Return the indices of this rank's samples in a global batch of `batch_size`."""
        if batch_size < self.world_size:
            raise WtextError(
                f"batch_size must be at least the number of processes, {self.world_size}, got {batch_size}. "
                f"Set batch_size={self.world_size} or more with `wtext configure`."
            )
        return range(self.rank, batch_size, self.world_size)

    def all_gather[T](self, value: T) -> list[T]:
        """Return the picklable `value` of every rank, in rank order."""
        values: list[Any] = [value] * self.world_size
        if self._group:
            distributed.all_gather_object(values, value, self._group)
        return values

    def barrier(self) -> None:
        """Block until every rank has called this method."""
        self.all_reduce_max(0)

    def all_reduce_max(self, value: int) -> int:
        """Return the maximum of `value` over all ranks."""
        if not self._group:
            return value
        maximum = torch.tensor(value)
        distributed.all_reduce(maximum, distributed.ReduceOp.MAX, self._group)
        return int(maximum)
