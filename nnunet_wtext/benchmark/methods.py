"""The methods that a benchmark can compare."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from nnunet_wtext.errors import WtextError, make_unknown_name_error
from nnunet_wtext.integration.registry import find_trainer_class
from nnunet_wtext.trainers.base import BaseTrainer
from nnunet_wtext.trainers.semi_supervised import SemiSupervisedTrainer

_BUDGET_PATTERN = re.compile(r"(?P<number>\d*\.?\d+)(?P<unit>min|h|x)")


@dataclass(frozen=True)
class Method:
    """A trainer with the options that define one row of a benchmark."""

    trainer: str
    options: dict[str, Any] = field(default_factory=dict)
    all_labels: bool = False
    """Train on all training cases, whatever the label budget."""
    half_resolution: bool = False
    teacher: str | None = None
    """The method whose model labels the unlabeled scans before this one trains."""
    minutes: float | None = None
    """A stock trainer's wall time, from the suffix `@30min` or `@2h`."""
    time_factor: float | None = None
    """A stock trainer's wall time over that of the slowest other method, from the suffix `@4x`."""
    own_schedule: bool = False
    """Whether a stock trainer runs as under `nnUNetv2_train`, from the suffix `@own`."""

    @property
    def is_stock(self) -> bool:
        """Whether the trainer does not derive from the plugin's, so that it reads none of the options."""
        return not issubclass(find_trainer_class(self.trainer), BaseTrainer)

    @property
    def needs_unlabeled_scans(self) -> bool:
        """Whether the method is semi-supervised."""
        return bool(self.teacher) or issubclass(find_trainer_class(self.trainer), SemiSupervisedTrainer)

    def get_minutes(self, shared_minutes: float | None) -> float | None:
        """Return the wall time of a training if it is known in advance. `shared_minutes` is the option `minutes`."""
        if self.own_schedule:
            return None
        return self.minutes or (shared_minutes and shared_minutes * (self.time_factor or 1))


_PAPER_LOSS_WEIGHT = 0.5


def _make_patch_free_method(*losses: str, guidance: bool = False) -> Method:
    """Return the patch-free method with the auxiliary `losses` at the paper's weight, and the others at 0."""
    weights = {
        f"{loss}_weight": _PAPER_LOSS_WEIGHT if loss in losses else 0.0
        for loss in ("sr", "target", "similarity", "guidance")
    }
    return Method("nnUNetTrainerPatchFree", {**weights, "guidance": guidance})


_BOTH_BRANCHES = {"branches": ["lf", "hf"]}
METHODS = {
    "supervised": Method("nnUNetTrainerSupervised"),
    "stock": Method("nnUNetTrainer"),
    "full-resolution": Method("nnUNetTrainerSupervised", {"stem": "plain"}),
    "half-resolution": Method("nnUNetTrainerSupervised", {"stem": "plain"}, half_resolution=True),
    "mean-teacher": Method("nnUNetTrainerMeanTeacher"),
    "cps": Method("nnUNetTrainerCPS"),
    "unimatch": Method("nnUNetTrainerUniMatch"),
    "bcp": Method("nnUNetTrainerBCP"),
    "wtbcp-lf": Method("nnUNetTrainerWTBCP", {"branches": ["lf"]}),
    "wtbcp-hf": Method("nnUNetTrainerWTBCP", {"branches": ["hf"]}),
    "wtbcp-no-consistency": Method("nnUNetTrainerWTBCP", {**_BOTH_BRANCHES, "consistency_weight": 0}),
    "wtbcp-branches": Method("nnUNetTrainerWTBCP", _BOTH_BRANCHES),
    "wtbcp": Method("nnUNetTrainerWTBCP"),
    "patch-free-plain": _make_patch_free_method(),
    "patch-free-sr": _make_patch_free_method("sr"),
    "patch-free-tel": _make_patch_free_method("sr", "target"),
    "patch-free-tfm": _make_patch_free_method("sr", "target", "similarity"),
    "patch-free-sgm": _make_patch_free_method(guidance=True),
    "patch-free-paper": _make_patch_free_method("sr", "target", "similarity", "guidance", guidance=True),
    "patch-free": Method("nnUNetTrainerPatchFree"),
    "patch-free-bcp": Method("nnUNetTrainerPatchFreeBCP"),
    "all-labels": Method("nnUNetTrainerSupervised", all_labels=True),
    "patch-free-all-labels": Method("nnUNetTrainerPatchFree", all_labels=True),
    "self-training": Method("nnUNetTrainerSupervised", teacher="supervised"),
}
METHOD_SETS = {
    "wtbcp-ablation": ["bcp", "wtbcp-lf", "wtbcp-hf", "wtbcp-no-consistency", "wtbcp-branches", "wtbcp"],
    "patch-free-ablation": [f"patch-free-{variant}" for variant in ("plain", "sr", "tel", "tfm", "sgm", "paper")],
}


def get_method(name: str) -> Method:
    """Return the method `name`: a key of `METHODS` or a trainer's class name, optionally with a budget after "@"."""
    base_name, separator, budget = name.partition("@")
    method = METHODS.get(base_name, Method(base_name))
    if not separator:
        return method
    if budget == "own":
        return replace(method, own_schedule=True)
    match = _BUDGET_PATTERN.fullmatch(budget)
    if not match or float(match["number"]) == 0:
        raise WtextError(f"The budget in '{name}' must be a time (@30min, @2h), a multiple of ours (@4x), or @own.")
    number = float(match["number"])
    if match["unit"] == "x":
        return replace(method, time_factor=number)
    return replace(method, minutes=60 * number if match["unit"] == "h" else number)


def expand_methods(names: Iterable[str]) -> list[str]:
    """Replace each set in `names` by its methods, and return all in the report's order. Raise if one is unknown."""
    selected = set()
    for name in names:
        selected.update(METHOD_SETS.get(name.strip().lower()) or [normalize_method_name(name)])
    return sorted(selected, key=get_method_sort_key)


def normalize_method_name(name: str) -> str:
    """Return `name` in lowercase, except for a trainer's class name. Raise if it is no method."""
    base_name, separator, budget = name.strip().partition("@")
    if base_name.lower() in METHODS:
        base_name = base_name.lower()
    else:
        _check_trainer_exists(base_name)
    name = f"{base_name}{separator}{budget.lower()}"
    if separator and not get_method(name).is_stock:
        raise WtextError(f"'{name}': only a stock trainer takes a budget after '@'. Set `epochs` or `minutes` instead.")
    return name


def _check_trainer_exists(name: str) -> None:
    try:
        find_trainer_class(name)
    except WtextError as error:
        if name.lower().startswith("nnunet"):
            raise
        method_error = make_unknown_name_error("method", name.lower(), [*METHODS, *METHOD_SETS])
        raise WtextError(f"{method_error}\n{error}") from error


def get_method_sort_key(name: str) -> tuple[int, str]:
    """Return a key that sorts methods as `METHODS` does, and other trainers after them."""
    base_name = name.partition("@")[0]
    return [*METHODS, base_name].index(base_name), name


def sort_methods(names: Iterable[str]) -> list[str]:
    """Return the distinct `names` in the order of `METHODS` if it has them all, else in their given order."""
    distinct_names = list(dict.fromkeys(names))
    if all(name in METHODS for name in distinct_names):
        return sorted(distinct_names, key=get_method_sort_key)
    return distinct_names
