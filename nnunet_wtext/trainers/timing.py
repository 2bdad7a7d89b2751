"""Measure the time of a training step on this machine."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from nnunet_wtext.architectures.cpu_kernels import optimize_for_cpu
from nnunet_wtext.architectures.interface import as_segmentation_network
from nnunet_wtext.losses.segmentation import SegmentationLoss
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.plans.topology import apply_feature_options
from nnunet_wtext.plans.wavelet import apply_stem_option, get_default_stem
from nnunet_wtext.utils.runtime import get_thread_count, has_half_precision

MIN_TIMED_SECONDS = 1.0
MIN_TIMED_STEPS = 2
MAX_TIMED_STEPS = 20
MAX_TIMED_CPU_VOXELS = 400_000
"""A CPU times a batch of at most this many voxels, and scales the result to the whole batch."""
STEP_OVERHEAD_FACTOR = 1.5
"""The time of a WT-BCP run, with its teacher, augmentation, optimizer and validation, over that of its passes."""


def measure_step_seconds(run_step: Callable[[], object]) -> float:
    """Return the median seconds per call of `run_step`, which must wait for the device before it returns."""
    run_step()  # sets up the kernels
    durations: list[float] = []
    while len(durations) < MIN_TIMED_STEPS or (sum(durations) < MIN_TIMED_SECONDS and len(durations) < MAX_TIMED_STEPS):
        start_time = time.perf_counter()
        run_step()
        durations.append(time.perf_counter() - start_time)
    return float(np.median(durations))


def describe_hardware(device: torch.device) -> str:
    """Return the name of the GPU, or the number of CPU threads."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{get_thread_count()} CPU thread(s)"


def estimate_training_seconds(plan: Plan, device: torch.device) -> float:
    """Time the forward and backward passes of WT-BCP's network on random input, and extrapolate to a whole run.

    It needs no preprocessed data.
    """
    options = plan.with_options(stem=plan.options.stem or get_default_stem(plan.patch_size)).options
    architecture = apply_feature_options(apply_stem_option(plan.architecture, options), options)
    network = optimize_for_cpu(replace(plan, architecture=architecture).build_network()).to(device)
    batch_shape = [plan.batch_size, *plan.patch_size]
    timed_shape = _shrink_batch(plan) if device.type == "cpu" else batch_shape
    image = torch.randn(timed_shape[0], plan.num_channels, *timed_shape[1:], device=device)
    criterion = SegmentationLoss(plan.labels.has_regions, False, False)
    torch.set_num_threads(get_thread_count())

    def run_step() -> float:
        with torch.autocast(device.type, enabled=options.mixed_precision and has_half_precision(device)):
            logits = as_segmentation_network(network).compute_logits(image)
        loss = criterion(logits, logits > 0, torch.ones_like(image[:, :1]))
        loss.backward()
        return loss.item()

    step_seconds = measure_step_seconds(run_step) * math.prod(batch_shape) / math.prod(timed_shape)
    return STEP_OVERHEAD_FACTOR * step_seconds * options.epochs * options.steps_per_epoch


def _shrink_batch(plan: Plan) -> list[int]:
    """Return the (batch size, *patch size) nearest to `MAX_TIMED_CPU_VOXELS` that the network's strides allow."""
    batch_size = min(plan.batch_size, max(1, MAX_TIMED_CPU_VOXELS // math.prod(plan.patch_size)))
    total_strides = np.prod(plan.architecture["arch_kwargs"]["strides"], axis=0)
    multiples = np.array(plan.patch_size) // total_strides
    while (multiples * total_strides).prod() > MAX_TIMED_CPU_VOXELS and multiples.max() > 2:
        multiples[multiples.argmax()] -= 1
    return [batch_size, *(multiples * total_strides).tolist()]
