"""The patch-free plan: an input shape that holds any labeled scan, and a network that fits in memory."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape

from nnunet_wtext.errors import WtextError
from nnunet_wtext.plans.options import Options
from nnunet_wtext.plans.plan import Plan, get_inheritance_chain
from nnunet_wtext.plans.topology import Architecture, fit_architecture
from nnunet_wtext.utils.files import Json

INPUT_MARGIN_FACTOR = 1.05
"""Leaves room for translation, and for new scans that are slightly larger."""
SPACING_GROWTH_FACTOR = 1.05
"""The finest spacing grows by this factor until one scan fits in memory."""
ACTIVATIONS_IN_8_GB = {2: 85_000_000 * 12, 3: 560_000_000 * 2}
"""The activations per batch for which nnU-Net's planner assumes 8 GB, by number of spatial axes."""
_ENCODER_KEYS = (
    *("n_stages", "features_per_stage", "conv_op", "kernel_sizes", "strides", "conv_bias"),
    *("norm_op", "norm_op_kwargs", "dropout_op", "dropout_op_kwargs", "nonlin", "nonlin_kwargs"),
)


def plan_whole_volume(plan: Plan, fingerprint: Json, world_size: int = 1) -> Plan:
    """Return the plan for one forward pass per scan, on a coarser grid if one scan does not fit on a GPU otherwise.

    The result is the same for every fold. `base_features` is ignored, so narrowing a network never changes its
    grid. A batch size that the user has not set shrinks to what `world_size` GPUs hold together.
    """
    spacing = np.array(plan.spacing, dtype=float)
    downsampling = plan.options.downsampling
    if downsampling and len(downsampling) != len(spacing):
        raise WtextError(f"`downsampling` needs {len(spacing)} factors for this configuration, one per axis.")
    budget = compute_activation_budget(plan)
    while True:
        architecture, max_input_shape = _fit_to_spacing(plan, fingerprint, spacing)
        activations = count_activations(
            architecture, max_input_shape, plan.num_channels, plan.labels.num_segmentation_heads
        )
        if activations <= budget:
            break
        spacing = np.round(np.maximum(spacing, spacing.min() * SPACING_GROWTH_FACTOR), 4)  # finest axes first

    batch_size = plan.batch_size
    if not plan.has_explicit_batch_size:
        scans_per_gpu = int(budget // activations)
        batch_size = max(world_size, min(batch_size, world_size * scans_per_gpu))
    whole_volume_plan = replace(
        plan,
        patch_size=max_input_shape,
        architecture=architecture,
        batch_size=batch_size,
        planned_batch_size=plan.batch_size,
    )
    if spacing.tolist() == plan.spacing:
        return whole_volume_plan
    spacing_name = "x".join(f"{value:g}" for value in spacing)
    return replace(
        whole_volume_plan,
        spacing=spacing.tolist(),
        planned_spacing=plan.spacing,
        data_identifier=f"{plan.data_identifier}_whole_{spacing_name}",
    )


def _fit_to_spacing(plan: Plan, fingerprint: Json, spacing: np.ndarray) -> tuple[Architecture, list[int]]:
    """Return the patch-free architecture and the largest input shape for the labeled scans at `spacing`."""
    options = plan.options
    factors = list(options.downsampling or get_default_downsampling(spacing.tolist()))
    shapes = _compute_resampled_shapes(fingerprint, plan.transpose_forward, spacing)
    max_shape = shapes.max(0)
    downsampled_shape = np.ceil(max_shape * INPUT_MARGIN_FACTOR / factors).astype(int)
    # Stopping at a total stride of 32 (64 in 2D) keeps that shape from being rounded up far.
    unet, padded_shape = fit_architecture(
        plan.architecture, (spacing * factors).tolist(), downsampled_shape.tolist(), max_poolings=7 - len(spacing)
    )
    if unet["arch_kwargs"]["n_stages"] < 2:
        raise WtextError(
            f"A volume of {max_shape.tolist()} voxels is too small for patch-free. "
            "Use nnUNetTrainerSupervised, or lower `downsampling` or raise `memory_gb` with `wtext configure`."
        )
    max_input_shape = [side * factor for side, factor in zip(padded_shape, factors, strict=True)]
    dataset_kwargs: Json = {}
    if not options.cut_share:  # only cropped volumes train the network on inputs smaller than the smallest scan
        dataset_kwargs["smallest"] = shapes.min(0).tolist()
    dataset_kwargs["regions"] = plan.labels.has_regions
    return make_patch_free_architecture(unet, factors, options, **dataset_kwargs), max_input_shape


def describe_whole_volume(plan: Plan) -> str:
    """Return a message with the input shape, batch size and estimated memory of a whole-volume plan."""
    factors = plan.architecture["arch_kwargs"]["downsampling"]
    num_heads = plan.labels.num_segmentation_heads
    activations = count_activations(plan.architecture, plan.patch_size, plan.num_channels, num_heads)
    memory_gb = 8 * activations / ACTIVATIONS_IN_8_GB[plan.num_dimensions]
    message = (
        f"Whole-volume plan: canvas {plan.patch_size}, downsampled by {factors}, batch {plan.batch_size}. "
        f"Each scan of a GPU's share takes up to about {memory_gb:.1f} GB."
    )
    if plan.planned_spacing:
        message += (
            f" The scans do not fit in memory at the planned spacing {plan.planned_spacing}, so the grid "
            f"is coarser: {plan.spacing}. A larger `memory_gb` gives a finer one."
        )
    return message


def get_default_downsampling(spacing: list[float]) -> list[int]:
    """Return a factor per axis: 2, but 1 for an axis with at least twice the finest spacing."""
    return [2 if value < 2 * min(spacing) else 1 for value in spacing]


def compute_activation_budget(plan: Plan) -> float:
    """Return the memory of one GPU in activations per batch, which is the unit of nnU-Net's planner."""
    default_budget = ACTIVATIONS_IN_8_GB[plan.num_dimensions]
    if plan.options.memory_gb:
        return default_budget * plan.options.memory_gb / 8
    with torch.device("meta"):
        network: Any = plan.build_network()
    planner_configuration = get_inheritance_chain(plan.source, plan.name)[-1]
    planner_batch_size = plan.source["configurations"][planner_configuration]["batch_size"]
    return max(default_budget, int(network.compute_conv_feature_map_size(plan.patch_size)) * planner_batch_size)


def count_activations(architecture: Architecture, max_input_shape: list[int], num_channels: int, num_heads: int) -> int:
    """Count one sample's activations: encoder, both decoders, and what the batch and validation keep at full size."""
    kwargs = architecture["arch_kwargs"]
    num_voxels = math.prod(max_input_shape)
    # Full-size tensors: logits, probabilities and targets per head; images and their copies per channel; weights.
    total = num_voxels * (4 * num_heads + 6 * num_channels + 2)
    num_voxels //= math.prod(kwargs["downsampling"])
    for num_features, stride in zip(kwargs["features_per_stage"], kwargs["strides"], strict=True):
        num_voxels //= math.prod(stride)
        total += num_voxels * num_features * (3 + 1 + 2 * 2)  # residual block, fused skip, two decoders of two layers
    return total


def _compute_resampled_shapes(fingerprint: Json, transpose_forward: list[int], spacing: np.ndarray) -> np.ndarray:
    """Return the shapes of the cropped labeled scans at `spacing`, as a (scans, axes) array."""
    axes = transpose_forward[-len(spacing) :]
    shapes = [
        compute_new_shape(np.take(shape, axes), np.take(original_spacing, axes), spacing)
        for shape, original_spacing in zip(fingerprint["shapes_after_crop"], fingerprint["spacings"], strict=True)
    ]
    return np.array(shapes)


def make_patch_free_architecture(
    unet: Architecture, factors: list[int], options: Options, **dataset_kwargs: Any
) -> Architecture:
    """Describe a `PatchFreeNet` with the encoder of `unet`.

    Args:
        factors: Downsampling factor per axis.
        dataset_kwargs: The network's arguments that depend on the dataset: `smallest` and `regions`.
    """
    kwargs = {key: unet["arch_kwargs"][key] for key in _ENCODER_KEYS}
    kwargs["downsampling"] = factors
    kwargs.update(dataset_kwargs)
    if options.stem == "haar":
        kwargs["bands"] = True
    kwargs["guidance"] = options.guidance
    guidance_weight = options.guidance_weight if options.guidance else 0.0
    super_resolution_weights = (options.sr_weight, guidance_weight, options.target_weight, options.similarity_weight)
    kwargs["super_resolution"] = any(super_resolution_weights)
    return {
        "network_class_name": "nnunet_wtext.architectures.PatchFreeNet",
        "arch_kwargs": kwargs,
        "_kw_requires_import": list(unet["_kw_requires_import"]),
    }
