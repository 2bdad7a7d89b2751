"""Derive a network's topology with nnU-Net's own rules, and build the network that plans describe."""

from collections.abc import Sequence
from typing import Any, TypedDict

from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from torch import nn

from nnunet_wtext.plans.options import Options
from nnunet_wtext.utils.files import Json

MIN_FEATURE_MAP = 4
"""The smallest side of a feature map, in voxels."""


class Architecture(TypedDict):
    """A network as nnU-Net's plans describe it."""

    network_class_name: str
    arch_kwargs: Json
    _kw_requires_import: list[str]


def replace_arch_kwargs(architecture: Architecture, **changes: Any) -> Architecture:
    """Return a copy of `architecture` with `changes` applied to its "arch_kwargs"."""
    return {**architecture, "arch_kwargs": {**architecture["arch_kwargs"], **changes}}


def apply_feature_options(architecture: Architecture, options: Options) -> Architecture:
    """Return `architecture` with the features per stage that `base_features` and `max_features` give."""
    if not (options.base_features or options.max_features):
        return architecture
    features = architecture["arch_kwargs"]["features_per_stage"]
    base_features = options.base_features or features[0]
    max_features = options.max_features or max(*features, base_features)
    features = _compute_features_per_stage(base_features, max_features, num_stages=len(features))
    return replace_arch_kwargs(architecture, features_per_stage=features)


def fit_architecture(
    architecture: Architecture, spacing: Sequence[float], size: Sequence[int], max_poolings: int = 999
) -> tuple[Architecture, list[int]]:
    """Return `architecture` with stages for an input of `size` voxels, and `size` rounded up to its total stride."""
    _, strides, kernel_sizes, padded_size, _ = get_pool_and_conv_props(spacing, size, MIN_FEATURE_MAP, max_poolings)
    kwargs = architecture["arch_kwargs"]
    num_stages = len(strides)
    features = kwargs["features_per_stage"]
    planner_max_features = 512 if len(size) == 2 else 320
    max_features = max(*features, planner_max_features)
    list_lengths = {
        "n_conv_per_stage": num_stages,
        "n_blocks_per_stage": num_stages,
        "n_conv_per_stage_decoder": num_stages - 1,
    }
    depths = {key: _resize_list(kwargs[key], length) for key, length in list_lengths.items() if key in kwargs}
    fitted_architecture = replace_arch_kwargs(
        architecture,
        n_stages=num_stages,
        features_per_stage=_compute_features_per_stage(features[0], max_features, num_stages),
        strides=[list(stride) for stride in strides],
        kernel_sizes=[list(kernel_size) for kernel_size in kernel_sizes],
        **depths,
    )
    return fitted_architecture, [int(side) for side in padded_size]


def _compute_features_per_stage(base_features: int, max_features: int, num_stages: int) -> list[int]:
    return [min(base_features * 2**stage, max_features) for stage in range(num_stages)]


def _resize_list(values: Sequence[int], length: int) -> list[int]:
    """Truncate `values` to `length`, or pad them by repeating the last."""
    return [values[min(index, len(values) - 1)] for index in range(length)]


def build_network(
    architecture: Architecture, num_channels: int, num_heads: int, deep_supervision: bool = False
) -> nn.Module:
    """Build the network of `architecture`, with `num_channels` input and `num_heads` output channels."""
    return get_network_from_plans(
        architecture["network_class_name"],
        architecture["arch_kwargs"],
        architecture["_kw_requires_import"],
        num_channels,
        num_heads,
        deep_supervision=deep_supervision,
    )
