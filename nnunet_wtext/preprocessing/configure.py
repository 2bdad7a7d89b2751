"""Add a derived configuration to the plans of a dataset."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from nnunet_wtext.datasets.layout import Dataset
from nnunet_wtext.errors import WtextError
from nnunet_wtext.plans.options import (
    AS_TUPLE,
    Options,
    check_mirror_axes,
    merge_presets,
    migrate_options,
    validate_model,
)
from nnunet_wtext.plans.plan import PLANNER_CONFIGURATIONS, Plan, get_configuration, get_inheritance_chain, load_plan
from nnunet_wtext.plans.topology import fit_architecture
from nnunet_wtext.preprocessing.voxel_budget import count_weighted_voxels, select_patch_size, select_spacing
from nnunet_wtext.utils.files import Json, read_json, write_json
from nnunet_wtext.utils.locks import acquire_lock

_GEOMETRY_KEYS = {"batch_size", "patch_size", "spacing", "patch_voxels"}
MAX_PLAIN_STEM_FRACTION = 0.5
"""Of `patch_voxels`. A larger patch gets the Haar stem, which costs about half as much per voxel."""
_NAME_PATTERN = r"[A-Za-z0-9]+([_.-][A-Za-z0-9]+)*"


class ConfigurationSettings(Options):
    """The options, and the nnU-Net configuration keys that can be set together with them."""

    batch_size: PositiveInt | None = None
    patch_size: Annotated[tuple[PositiveInt, ...] | None, AS_TUPLE] = None
    spacing: Annotated[tuple[PositiveFloat, ...] | None, AS_TUPLE] = None
    patch_voxels: int | None = Field(default=None, ge=512)
    """The most voxels in a patch. It decides `spacing`, `patch_size` and `stem`, unless `patch_size` is set."""


@dataclass(frozen=True)
class ConfigurationResult:
    """The result of `configure`."""

    dataset: Dataset
    plan: Plan

    @property
    def options(self) -> Options:
        """The options of the new configuration."""
        return self.plan.options

    @property
    def configuration(self) -> Json:
        """The new configuration, including its inherited keys."""
        return get_configuration(self.plan.source, self.plan.name)

    @property
    def needs_preprocessing(self) -> bool:
        """Whether the configuration has no preprocessed data yet."""
        return not (self.dataset.preprocessed / self.plan.data_identifier).is_dir()


def configure(
    id_or_name: int | str,
    name: str,
    values: Json | None = None,
    *,
    base: str = "3d_fullres",
    presets: Sequence[str] = (),
    plans_name: str = "nnUNetPlans",
) -> ConfigurationResult:
    """Write a configuration to the plans of a dataset.

    Args:
        id_or_name: The ID or name of the dataset.
        name: The name of the new configuration.
        values: Options, `batch_size`, `patch_size`, `patch_voxels` or `spacing`. They override `presets`.
        base: The configuration to inherit from.
        presets: Names of presets, which are applied to `base` in order.
        plans_name: The name of the plans file, without ".json".
    """
    if not re.fullmatch(_NAME_PATTERN, name) or name in (*PLANNER_CONFIGURATIONS, base):
        raise WtextError(
            f"'{name}' cannot name a new configuration. Use letters and digits, joined by single '_', '.' or '-', "
            f"and neither '{base}' nor a name of nnU-Net's planner. For example: 'quick'."
        )
    dataset = Dataset.find(id_or_name)
    plans_path = dataset.get_plans_file(plans_name)
    with acquire_lock(plans_path.with_suffix(".lock")):
        plans = read_json(plans_path)
        parent = get_configuration(plans, base)
        num_dimensions = len(parent["patch_size"])
        inherited_values = migrate_options(parent.get("wtext", {}))
        new_values = merge_presets(presets, num_dimensions, values or {})
        settings = validate_model(ConfigurationSettings, inherited_values | new_values, f"configuration '{name}'")
        check_mirror_axes(settings, num_dimensions)
        has_explicit_spacing = settings.spacing is not None
        settings = _apply_voxel_budget(settings, load_plan(dataset, base, plans_name))
        options = settings.model_dump(mode="json", exclude_unset=True, exclude=_GEOMETRY_KEYS)
        plans["configurations"][name] = {
            "inherits_from": base,
            **_build_nnunet_entries(settings, parent),
            "wtext": {"format": settings.format, **options},
        }
        if name in get_inheritance_chain(plans, base):
            raise WtextError(f"'{base}' inherits from '{name}'. Choose another name or another --from.")
        write_json(plans_path, plans)
    plan = load_plan(dataset, name, plans_name)
    if not has_explicit_spacing and plan.spacing != parent["spacing"]:  # the user does not expect another step
        from nnunet_wtext.preprocessing.planning import preprocess_dataset  # nnU-Net's planner is slow to import

        preprocess_dataset(dataset, name, plans_name)
    return ConfigurationResult(dataset, plan)


def _apply_voxel_budget(settings: ConfigurationSettings, parent: Plan) -> ConfigurationSettings:
    """Fill in the unset `spacing`, `patch_size` and `stem` of `settings` from its `patch_voxels`."""
    patch_voxels = settings.patch_voxels
    if patch_voxels is None or settings.patch_size:
        return settings
    changes: Json = {}
    patch_size = parent.patch_size
    architecture = parent.architecture
    if settings.spacing or count_weighted_voxels(architecture, patch_size) > patch_voxels:
        spacing = _broadcast_to_axes(settings.spacing or select_spacing(parent, patch_voxels), parent.num_dimensions)
        if len(spacing) != parent.num_dimensions:
            return settings  # `_build_nnunet_entries` reports it
        patch_size = select_patch_size(parent, spacing, patch_voxels)
        architecture, _ = fit_architecture(architecture, spacing, patch_size)
        changes = {"spacing": tuple(spacing), "patch_size": tuple(patch_size)}
    if (
        settings.stem is None
        and count_weighted_voxels(architecture, patch_size) > MAX_PLAIN_STEM_FRACTION * patch_voxels
    ):
        changes["stem"] = "haar"
    return settings.model_copy(update=changes)


def _build_nnunet_entries(settings: ConfigurationSettings, parent: Json) -> Json:
    """Return the nnU-Net keys that override `parent`.

    A new spacing or patch size gets a matching architecture, and a new spacing gets its own data identifier.
    """
    entries: Json = {}
    if settings.batch_size:
        entries["batch_size"] = settings.batch_size
    if not settings.spacing and not settings.patch_size:
        return entries

    num_dimensions = len(parent["patch_size"])
    spacing = _broadcast_to_axes(settings.spacing or parent["spacing"], num_dimensions)
    patch_size = _broadcast_to_axes(settings.patch_size or parent["patch_size"], num_dimensions)
    if len(spacing) != num_dimensions or len(patch_size) != num_dimensions:
        raise WtextError(
            f"spacing and patch_size each take {num_dimensions} values for this configuration, "
            f"got spacing={spacing} and patch_size={patch_size}."
        )
    if spacing != parent["spacing"]:
        median_shape = np.array(parent["median_image_size_in_voxels"]) * parent["spacing"] / spacing
        spacing_suffix = "x".join(f"{value:g}" for value in spacing)
        entries["spacing"] = spacing
        entries["median_image_size_in_voxels"] = median_shape.round().tolist()
        entries["data_identifier"] = f"{parent['data_identifier']}_at_{spacing_suffix}"
        if not settings.patch_size:
            patch_size = [min(size, math.ceil(median)) for size, median in zip(patch_size, median_shape, strict=True)]

    architecture, fitted_patch_size = fit_architecture(parent["architecture"], spacing, patch_size)
    if architecture["arch_kwargs"]["n_stages"] < 2:
        raise WtextError(f"patch_size={patch_size} is too small for a U-Net. Use 8 voxels or more on two axes.")
    if settings.patch_size and fitted_patch_size != patch_size:
        suggestion = ",".join(map(str, fitted_patch_size))
        raise WtextError(
            f"patch_size={patch_size} is not divisible by the network's strides. Use patch_size={suggestion}."
        )
    entries["architecture"] = architecture
    entries["patch_size"] = fitted_patch_size
    return entries


def _broadcast_to_axes(values: Sequence[Any], num_dimensions: int) -> list[Any]:
    """Repeat a single value for each axis. Return other `values` unchanged."""
    if len(values) == 1:
        return [values[0]] * num_dimensions
    return list(values)
