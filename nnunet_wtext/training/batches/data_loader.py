"""One set of worker processes that reads the crops of labeled, unlabeled and validation batches, in order."""

import atexit
import itertools
import math
import multiprocessing
import os
import signal
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnunet_wtext.errors import WtextError
from nnunet_wtext.training.batches.augmentation import Crops, SubBatch
from nnunet_wtext.training.batches.sampling import FULL_SCAN_FRACTIONS, Allocator, PatchSampler, allocate_tensor
from nnunet_wtext.training.run.signals import STOP_SIGNALS

MAX_WORKERS = 12
PREFETCH_FACTOR = 2
"""Number of batches requested in advance from each worker."""
# The last element of a random seed, after the run's seed and the step.
_LABELED_STREAM = 0
_UNLABELED_STREAM = 1
_FIRST_VALIDATION_STREAM = 2
_CROP_FRACTIONS_STREAM = 99
# Python's default, a fork server, is killed by a signal to the whole job, imports torch and the user's script
# again, and gives each worker its own copy of the cases.
_MULTIPROCESSING_CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")


class RawBatch(NamedTuple):
    """The crops of one training or validation step, before `augment_batch`."""

    labeled: Crops
    unlabeled: Crops | None = None


class BatchRequest(NamedTuple):
    """Identifies one batch of a run."""

    step: int
    """Number of completed training steps."""
    with_unlabeled: bool
    validation_index: int | None = None
    """Index among the validation batches that follow `step`. None for a training batch."""


@dataclass
class BatchGenerator:
    """A batch is a function of `seed` and its request, so neither the number of workers nor resuming changes it."""

    seed: int
    batch_size: int
    """Summed over all ranks."""
    batch_indices: range
    """The samples of each batch that this rank loads."""
    oversample_fraction: float
    is_foreground_rare: bool
    """Doubles `oversample_fraction` in every training step that does not replace empty patches."""
    labeled_sampler: PatchSampler
    validation_sampler: PatchSampler
    unlabeled_sampler: PatchSampler | None = None
    replaces_empty_patches: bool = True
    """Whether a semi-supervised step selects patches that hold foreground, if it is rare."""

    def generate_batch(self, request: BatchRequest, allocate: Allocator = allocate_tensor) -> RawBatch:
        """Sample and crop this rank's patches. Labeled and unlabeled patches get the same size."""
        seed = (self.seed, request.step)
        oversample_fraction = self.oversample_fraction
        if request.validation_index is None:
            samplers = {_LABELED_STREAM: self.labeled_sampler}
            if request.with_unlabeled and self.unlabeled_sampler:
                samplers[_UNLABELED_STREAM] = self.unlabeled_sampler
            if self.is_foreground_rare and not (request.with_unlabeled and self.replaces_empty_patches):
                oversample_fraction *= 2
            crop_fractions = self.labeled_sampler.sample_crop_fractions((*seed, _CROP_FRACTIONS_STREAM))
        else:
            samplers = {_FIRST_VALIDATION_STREAM + request.validation_index: self.validation_sampler}
            crop_fractions = FULL_SCAN_FRACTIONS
        specs_by_sampler = {}
        for stream, sampler in samplers.items():
            specs_by_sampler[sampler] = sampler.sample_patches(
                (*seed, stream), self.batch_size, self.batch_indices, min(1, oversample_fraction), crop_fractions
            )
        size = np.max([spec.size for spec in itertools.chain(*specs_by_sampler.values())], axis=0)
        crops = [sampler.crop_patches(specs, size, allocate) for sampler, specs in specs_by_sampler.items()]
        return RawBatch(*crops)


def get_num_workers(device: torch.device, num_cores: int) -> int:
    """Return `nnUNet_n_proc_DA` if it is set, and otherwise the number of cores that training leaves free."""
    requested = os.environ.get("nnUNet_n_proc_DA")
    if requested:
        return min(int(requested), num_cores)
    if device.type == "cpu":
        return min(MAX_WORKERS, num_cores // 8)  # the network needs most of the cores
    return min(MAX_WORKERS, max(1, num_cores - 1))


class SharedBuffers:
    """A worker's shared memory, reused for each batch. Mapping new pages would cost more than reading the crops."""

    def __init__(self) -> None:
        self.buffers: dict[int, Tensor] = {}

    def create_allocator(self) -> Allocator:
        """Create the allocator of one batch. Its tensors overwrite those of the previous batch."""
        indices = itertools.count()

        def allocate_shared(shape: list[int], dtype: torch.dtype) -> Tensor:
            index = next(indices)
            numel = math.prod(shape)
            if index not in self.buffers or len(self.buffers[index]) < numel:
                self.buffers[index] = torch.empty(numel + numel // 8 + 1, dtype=dtype).share_memory_()
            return self.buffers[index][:numel].view(shape)

        return allocate_shared


def _run_worker_loop(batch_generator: BatchGenerator, connection: Any) -> None:
    """Answer each request on `connection` with a batch or an exception, until the parent process exits."""
    # The trainer handles these signals. submitit requeues on SIGUSR2.
    other_signals = [signum for signum in signal.Signals if signum.name in ("SIGINT", "SIGUSR2")]
    for signum in (*STOP_SIGNALS, *other_signals):
        signal.signal(signum, signal.SIG_IGN)
    torch.set_num_threads(1)
    parent: Any = multiprocessing.parent_process()
    buffers = SharedBuffers()
    while parent.sentinel not in wait([connection, parent.sentinel]):
        request = connection.recv()
        try:
            connection.send(batch_generator.generate_batch(request, buffers.create_allocator()))
        except WtextError as error:
            connection.send(error)
        except Exception:
            connection.send(RuntimeError(f"A data loading worker failed:\n{traceback.format_exc()}"))


class Worker:
    """A process that generates batches and a thread that receives them, so that neither blocks training."""

    def __init__(self, batch_generator: BatchGenerator, pin_memory: bool) -> None:
        self.connection, child_connection = _MULTIPROCESSING_CONTEXT.Pipe()
        self.process = _MULTIPROCESSING_CONTEXT.Process(
            target=_run_worker_loop, args=(batch_generator, child_connection), daemon=True
        )
        self.process.start()
        child_connection.close()
        self.receiver = ThreadPoolExecutor(max_workers=1)
        self.pin_memory = pin_memory

    def submit_request(self, request: BatchRequest) -> Future[RawBatch]:
        """Queue `request` without blocking."""
        return self.receiver.submit(self._fetch_batch, request)

    def _fetch_batch(self, request: BatchRequest) -> RawBatch:
        try:
            self.connection.send(request)
            response = self.connection.recv()
        except (OSError, EOFError) as error:
            if not wait([self.process.sentinel], timeout=2):
                raise
            raise WtextError(
                f"A data loading worker died (pid={self.process.pid}). The usual cause is too little memory or shared "
                "memory. Allocate more, or lower nnUNet_n_proc_DA, then resume with --c."
            ) from error
        if isinstance(response, Exception):
            raise response
        self._last_shared_batch = response  # while it is referenced, torch need not map the worker's buffers again
        return copy_batch(response, self.pin_memory)

    def close(self) -> None:
        """Kill the process, and cancel its queued requests."""
        self.process.kill()
        self.receiver.shutdown(cancel_futures=True)
        self.process.join()
        self.connection.close()


def copy_batch(batch: RawBatch, pin_memory: bool) -> RawBatch:
    """Copy `batch` out of a worker's shared buffers. With `pin_memory`, a GPU can read the copy asynchronously."""

    def copy_sub_batch(sub_batch: SubBatch) -> SubBatch:
        if pin_memory:
            return sub_batch._replace(image=sub_batch.image.pin_memory(), labels=sub_batch.labels.pin_memory())
        return sub_batch._replace(image=sub_batch.image.clone(), labels=sub_batch.labels.clone())

    def copy_crops(crops: Crops) -> Crops:
        return crops._replace(
            untransformed=copy_sub_batch(crops.untransformed),
            affine_transformed=copy_sub_batch(crops.affine_transformed),
        )

    return RawBatch(*(copy_crops(crops) for crops in batch if crops is not None))


class PrefetchingDataLoader:
    """Prefetches the batches that normally come next. Any other request restarts prefetching from that request.

    With `num_workers=0`, batches are generated in the calling process.
    """

    def __init__(
        self,
        batch_generator: BatchGenerator,
        steps_per_epoch: int,
        num_validation_batches: int,
        num_workers: int,
        pin_memory: bool,
    ) -> None:
        self.batch_generator = batch_generator
        self.steps_per_epoch = steps_per_epoch
        self.num_validation_batches = num_validation_batches
        self.num_workers = num_workers
        self.pin_memory = pin_memory
        self.workers: deque[Worker] = deque()
        self._pending: deque[tuple[BatchRequest, Future[RawBatch]]] = deque()

    def create_iterators(
        self, get_position: Callable[[], tuple[int, bool]]
    ) -> tuple[Iterator[RawBatch], Iterator[RawBatch]]:
        """Create infinite iterators of training and validation batches.

        `get_position` returns the run's current step, and whether that step uses unlabeled scans.
        """

        def iter_batches(validation_indices: Iterator[int | None]) -> Iterator[RawBatch]:
            for validation_index in validation_indices:
                step, with_unlabeled = get_position()
                yield self.get_batch(BatchRequest(step, with_unlabeled, validation_index))

        return iter_batches(itertools.repeat(None)), iter_batches(itertools.cycle(range(self.num_validation_batches)))

    def get_batch(self, request: BatchRequest) -> RawBatch:
        """Return the batch of `request`, and prefetch its successors. The first call starts the workers."""
        if not self.num_workers:
            return self.batch_generator.generate_batch(request)
        if not self.workers:
            atexit.register(self.close)  # at exit, multiprocessing sends the ignored SIGTERM and would wait forever
            self.workers.extend(Worker(self.batch_generator, self.pin_memory) for _ in range(self.num_workers))
        while self._pending and self._pending[0][0] != request:
            _, stale_future = self._pending.pop()
            stale_future.cancel()
        while len(self._pending) <= PREFETCH_FACTOR * len(self.workers):
            next_request = self._get_next_request(self._pending[-1][0]) if self._pending else request
            self._pending.append((next_request, self.workers[0].submit_request(next_request)))
            self.workers.rotate()
        _, future = self._pending.popleft()
        return future.result()

    def close(self) -> None:
        """Stop the workers. A later `get_batch` starts new ones."""
        self._pending.clear()
        while self.workers:
            self.workers.pop().close()
        atexit.unregister(self.close)

    def _get_next_request(self, request: BatchRequest) -> BatchRequest:
        if request.validation_index is None:
            step = request.step + 1
            is_epoch_end = step % self.steps_per_epoch == 0
            return request._replace(step=step, validation_index=0 if is_epoch_end else None)
        if request.validation_index + 1 < self.num_validation_batches:
            return request._replace(validation_index=request.validation_index + 1)
        return request._replace(validation_index=None)
