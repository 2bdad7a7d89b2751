"""nnU-Net's sliding-window inference, with windows and mirrored copies batched, for an ensemble of networks."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from torch import Tensor, nn
from torch.nn import functional as F

from nnunet_wtext.architectures.interface import as_segmentation_network
from nnunet_wtext.errors import WtextError
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.utils.runtime import has_half_precision

CPU_BATCH_VOXELS = 2**18
GPU_BATCH_VOXELS = 2**21
TILE_STEP_SIZE = 0.5
"""The largest step between windows, as a fraction of the patch size. This is nnU-Net's default."""
MAX_UNIFORM_RANGE = 1e-4
"""A window with a smaller intensity range holds only air or padding."""
Window = tuple[slice | int, ...]
"""The index of one patch in a (channels, z, y, x) tensor. For a 2D network, z is an integer."""


# nnU-Net's compute_gaussian is not used: it computes in float64, so a few of its float16 weights round differently
# (16 of 89,600 for a 40x56x40 patch), which could change the masks of existing models.
@functools.lru_cache(maxsize=2)
def compute_gaussian(patch_size: tuple[int, ...]) -> Tensor:
    """Return nnU-Net's float16 importance map: a Gaussian with sigma = `patch_size` / 8, a peak of 10 and no zeros."""
    profiles = [torch.exp(-0.5 * ((torch.arange(size) - size // 2) / (size / 8)) ** 2) for size in patch_size]
    outer_product = functools.reduce(lambda product, profile: product[..., None] * profile, profiles)
    weights = (10 * outer_product).half()
    return weights.clamp_min(weights[weights > 0].min())


class Predictor:
    """Predicts the mean logits of `networks`. They share one accumulator, so memory does not grow with their number.

    Args:
        networks: The ensemble, such as one network per fold.
        plan: Gives the patch size and the labels.
        mirror_axes: The spatial axes of test-time mirroring.
        device: Where the networks run.
        half: Use autocast if `device` supports half precision.
    """

    def __init__(
        self,
        networks: Sequence[nn.Module],
        plan: Plan,
        mirror_axes: Sequence[int] | None,
        device: torch.device,
        half: bool = True,
    ) -> None:
        self.networks = [network.to(device).eval() for network in networks]
        self.plan = plan
        self.device = device
        self.use_autocast = half and has_half_precision(device)
        mirror_dims = [axis + 2 for axis in mirror_axes or ()]
        self.flips: list[tuple[int, ...]] = []  # every subset of mirror_dims, starting with the empty one
        for dim_count in range(len(mirror_dims) + 1):
            self.flips += itertools.combinations(mirror_dims, dim_count)
        batch_voxels = CPU_BATCH_VOXELS if device.type == "cpu" else GPU_BATCH_VOXELS
        self.batch_size = max(1, batch_voxels // math.prod(plan.patch_size))
        self.is_patch_free = as_segmentation_network(networks[0]).padding_spec is not None
        if self.is_patch_free:
            torch.backends.cudnn.benchmark = False  # it would autotune again for each input shape

    def fits_one_window(self, image: Tensor) -> bool:
        """Return whether `image` is no larger than the patch size along every axis of the patch."""
        patch_size = self.plan.patch_size
        spatial_shape = image.shape[-len(patch_size) :]
        return all(size <= limit for size, limit in zip(spatial_shape, patch_size, strict=True))

    @torch.inference_mode()
    def predict_logits(self, image: Tensor) -> Tensor:
        """Return the (classes, z, y, x) logits of a (channels, z, y, x) image. Retry in float32 after an overflow."""
        logits = self._predict_with_cpu_fallback(image, torch.half)
        if not is_finite(logits):
            del logits
            logits = self._predict_with_cpu_fallback(image, torch.float32)
            if not is_finite(logits):
                raise WtextError("The network's output is NaN or infinite in float32 too. Its weights are not usable.")
        return logits

    def _predict_with_cpu_fallback(self, image: Tensor, dtype: torch.dtype) -> Tensor:
        """Accumulate the windows in `dtype` on `self.device`, or on the CPU if the device runs out of memory."""
        try:
            return self._predict_sliding_window(image, self.device, dtype)
        except torch.OutOfMemoryError:
            pass  # leaving the handler frees the tensors that the traceback references
        return self._predict_sliding_window(image, torch.device("cpu"), dtype)

    def _predict_sliding_window(self, image: Tensor, results_device: torch.device, dtype: torch.dtype) -> Tensor:
        use_autocast = self.use_autocast and dtype == torch.half
        patch_size = self.plan.patch_size
        padded, crop = _pad_to_patch_size(image, patch_size)
        steps = compute_steps_for_sliding_window(padded.shape[-len(patch_size) :], patch_size, TILE_STEP_SIZE)
        windows = _list_windows(steps, patch_size, num_slices=padded.shape[1])
        if len(windows) == 1:
            logits = self._predict_with_mirroring(padded[windows[0]][None], use_autocast).to(results_device)
            return logits.reshape(-1, *padded.shape[1:])[crop]

        gaussian = None
        if any(len(axis_steps) > 1 for axis_steps in steps):  # otherwise the windows are disjoint 2D slices
            gaussian = compute_gaussian(tuple(patch_size)).to(results_device)
        num_heads = self.plan.labels.num_segmentation_heads
        logits_sum = torch.zeros(num_heads, *padded.shape[1:], dtype=dtype, device=results_device)
        weight_sum = torch.zeros_like(logits_sum[:1])
        for window, logits in self._iterate_window_logits(padded, windows, use_autocast):
            if gaussian is None:
                logits_sum[window] = logits.to(results_device)
            else:
                logits_sum[window] += logits.to(results_device) * gaussian
                weight_sum[window] += gaussian
        if gaussian is not None:
            logits_sum.div_(weight_sum)
        return logits_sum[crop]

    def _iterate_window_logits(
        self, image: Tensor, windows: Sequence[Window], use_autocast: bool
    ) -> Iterator[tuple[Window, Tensor]]:
        """Yield each window with its logits. Uniform windows of the same value share one forward pass."""
        groups: dict[object, list[Window]] = {}
        for index, window in enumerate(windows):
            key = get_uniform_value(image[window]) or index
            groups.setdefault(key, []).append(window)
        windows_per_batch = max(1, self.batch_size // len(self.flips))
        for batch_groups in itertools.batched(groups.values(), windows_per_batch):
            patches = [image[group[0]] for group in batch_groups]
            batch_logits = self._predict_with_mirroring(torch.stack(patches), use_autocast)
            for group, logits in zip(batch_groups, batch_logits, strict=True):
                for window in group:
                    yield window, logits

    def _predict_with_mirroring(self, patches: Tensor, use_autocast: bool) -> Tensor:
        """Return the logits of a batch of `patches`, averaged over all flips and networks."""
        patches = patches.to(self.device)
        num_patches = len(patches)
        logits_sum = None
        for flips in itertools.batched(self.flips, max(1, self.batch_size // num_patches)):
            is_identity = flips == ((),)
            batch = patches if is_identity else torch.cat([patches.flip(dims) for dims in flips])
            for network in self.networks:
                with torch.autocast(self.device.type, enabled=use_autocast):
                    output = network(batch)
                if output.is_cpu:
                    output = output.float()
                for flip_index, dims in enumerate(flips):
                    logits = output.narrow(0, flip_index * num_patches, num_patches)
                    if dims:
                        logits = logits.flip(dims)
                    logits_sum = logits if logits_sum is None else logits_sum.add_(logits)
                del output, logits  # freed before the next forward pass
        assert logits_sum is not None
        num_predictions = len(self.flips) * len(self.networks)
        if num_predictions > 1:
            logits_sum.div_(num_predictions)
        return logits_sum


def _pad_to_patch_size(image: Tensor, patch_size: Sequence[int]) -> tuple[Tensor, tuple[slice, ...]]:
    """Zero-pad the last axes of `image` evenly to at least `patch_size`. Also return the index that reverts this."""
    padding: list[int] = []
    crop = [slice(None)] * (image.ndim - len(patch_size))
    for size, min_size in zip(image.shape[-len(patch_size) :], patch_size, strict=True):
        total = max(0, min_size - size)
        before = total // 2
        padding = [before, total - before, *padding]  # F.pad starts with the last axis
        crop.append(slice(before, before + size))
    return F.pad(image, padding), tuple(crop)


def _list_windows(steps: Sequence[Sequence[int]], patch_size: Sequence[int], num_slices: int) -> list[Window]:
    """Return a window for each combination of start indices in `steps`, in every slice if `patch_size` is 2D."""
    axis_indices: list[Sequence[slice | int]] = []
    if len(patch_size) == 2:
        axis_indices.append(range(num_slices))
    for starts, size in zip(steps, patch_size, strict=True):
        axis_indices.append([slice(start, start + size) for start in starts])
    return [(slice(None), *spatial_index) for spatial_index in itertools.product(*axis_indices)]


def is_finite(logits: Tensor) -> bool:
    """Return whether all `logits` are finite, without allocating a mask of their size. Both extremes propagate NaN."""
    return bool(logits.amin().isfinite() & logits.amax().isfinite())


def get_uniform_value(patch: Tensor) -> tuple[float, ...] | None:
    """Return each channel's rounded minimum if every channel's range is below `MAX_UNIFORM_RANGE`, else None."""
    spatial_dims = tuple(range(1, patch.ndim))
    minimum = patch.amin(spatial_dims)
    maximum = patch.amax(spatial_dims)
    if (maximum - minimum).max() < MAX_UNIFORM_RANGE:
        return tuple(minimum.round(decimals=3).tolist())
    return None
