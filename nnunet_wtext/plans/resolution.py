"""Resolve a plan, so that the plans saved with a model state exactly what was trained."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nnunet_wtext.datasets.layout import get_nnunet_root
from nnunet_wtext.errors import WtextError
from nnunet_wtext.io.reader_geometry import REORIENTING_READER, ReaderGeometry
from nnunet_wtext.plans.dataset_analysis import resolve_mirror_axes, select_aligned_reader
from nnunet_wtext.plans.options import check_mirror_axes
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.plans.topology import apply_feature_options
from nnunet_wtext.plans.wavelet import get_default_stem
from nnunet_wtext.utils.files import Json

_MAX_DISPLAYED_VALUE_LENGTH = 80


def get_model_directory(plan: Plan, trainer_name: str) -> Path:
    """Return nnU-Net's results directory for all folds of a trainer and a plan."""
    return get_nnunet_root("nnUNet_results") / plan.dataset_name / f"{trainer_name}__{plan.plans_name}__{plan.name}"


def resolve_plan(
    plan: Plan, trainer_name: str, defaults: Json, adapt: Callable[[Plan], Plan], saved_plans: Json | None
) -> Plan:
    """Fill in every option, the readers and the network. The result is the same for every fold.

    Args:
        defaults: The trainer's defaults for options.
        adapt: The trainer's hook that changes the network or the patch.
        saved_plans: The plans of this model if its training has started. An option that the user has not set keeps
            its saved value, even if the default has changed since.
    """
    if plan.trainer == trainer_name:
        return plan
    saved_plan = Plan.from_plans(saved_plans, plan.name, plan.description) if saved_plans else None
    plan = _resolve_options(plan, defaults, saved_plan)
    plan = _resolve_readers(plan, saved_plan)
    plan = resolve_mirror_axes(plan)
    plan = adapt(plan)
    if saved_plan and plan.planned_batch_size and saved_plan.planned_batch_size in (None, plan.planned_batch_size):
        plan = replace(plan, batch_size=saved_plan.batch_size)  # the run may resume on another number of GPUs
    return replace(plan, architecture=apply_feature_options(plan.architecture, plan.options), trainer=trainer_name)


def _resolve_options(plan: Plan, defaults: Json, saved_plan: Plan | None) -> Plan:
    saved_settings = saved_plan.settings if saved_plan else {}
    saved_lateral_labels = saved_plan.sided_labels if saved_plan else None
    user_settings = {key: value for key, value in plan.settings.items() if value is not None}
    plan = replace(plan, settings=defaults | saved_settings | user_settings)
    check_mirror_axes(plan.options, plan.num_dimensions)
    plan = replace(plan, settings=plan.options.model_dump(mode="json"), sided_labels=saved_lateral_labels)
    return plan.with_options(stem=plan.options.stem or get_default_stem(plan.patch_size))


def _resolve_readers(plan: Plan, saved_plan: Plan | None) -> Plan:
    if saved_plan and saved_plan.planned_reader == plan.reader:
        reader = saved_plan.reader
        nnunet_reader = saved_plan.nnunet_reader
    else:
        reader = select_aligned_reader(plan)
        if ReaderGeometry(reader).nearest_nnunet_reader == plan.reader == REORIENTING_READER:
            nnunet_reader = plan.reader  # nnU-Net ensembles only models whose plans name the same reader
        else:
            nnunet_reader = reader
    return replace(plan, reader=reader, nnunet_reader=nnunet_reader, planned_reader=plan.reader)


def check_plans_unchanged(saved_plans: Json, plan: Plan, model_directory: Path) -> None:
    """Raise a `WtextError` that names each entry whose value differs between `saved_plans` and `plan`."""
    old_entries = _flatten_plans(saved_plans, plan.name)
    new_entries = _flatten_plans(plan.to_json(), plan.name)
    changes = []
    for key, old_value in old_entries.items():
        new_value = new_entries.get(key, old_value)
        if key == "format" or new_value == old_value:
            continue
        if len(old_value) + len(new_value) < _MAX_DISPLAYED_VALUE_LENGTH:
            changes.append(f"{key} (was {old_value}, is {new_value})")
        else:
            changes.append(key)
    if changes:
        raise WtextError(
            f"{model_directory} was trained with other settings: {'; '.join(changes)}. Restore them, "
            "or give the new settings a new configuration name with `wtext configure`."
        )


def _flatten_plans(plans: Json, configuration_name: str) -> dict[str, str]:
    """Return the top-level entries, those of one configuration, and its options, each as JSON text."""
    configuration = plans["configurations"][configuration_name]
    entries = {**plans, **configuration, **configuration.get("wtext", {})}
    return {
        key: json.dumps(value, sort_keys=True)
        for key, value in entries.items()
        if key not in ("configurations", "wtext")
    }
