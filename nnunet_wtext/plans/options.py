"""The options under the key "wtext" of a plans configuration: their names, defaults and meaning."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from nnunet_wtext.errors import WtextError, make_unknown_name_error

FORMAT = 3
_FORMAT_1_DEFAULTS = {
    "epochs": 1000,
    "optimizer": "sgd",
    "warmup": 0.3,
    "paste_share": 0.5,
    "cut_share": 0.0,
    "stem": "plain",
    "branches": ["lf", "hf"],
    "guidance": True,
    "wait_for_classes": False,
    "seek_rare_foreground": False,
    "sr_weight": 0.5,
    "guidance_weight": 0.5,
    "target_weight": 0.5,
    "similarity_weight": 0.5,
}
"""The values that options had in format 1 if they were unset."""
_FORMAT_2_DEFAULTS = {"match_orientation": False}
"""The same for formats 1 and 2."""
_DEFAULT_LEARNING_RATES = {"sgd": 1e-2, "adamw": 3e-3, "muon": 1.2e-2}
_DEFAULT_WEIGHT_DECAYS = {"sgd": 3e-5, "adamw": 1e-2, "muon": 5e-2}


def _coerce_to_tuple(value: Any) -> Any:
    if isinstance(value, str) and value.lower() in ("", "none"):
        return ()
    return (value,) if isinstance(value, str | int | float) else value


AS_TUPLE = BeforeValidator(_coerce_to_tuple)
"""Lets a tuple field take a single value, or "none" for the empty tuple."""
NonNegative = Annotated[float, Field(ge=0)]
ProperFraction = Annotated[float, Field(ge=0, lt=1)]


class StrictModel(BaseModel):
    """An immutable model that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Options(StrictModel):
    """The options of all trainers. Plans store them by field name, and docs/options.md mirrors their docstrings."""

    format: Literal[3] = 3
    """Version of these options. Leave it out."""
    epochs: int = Field(default=100, ge=1)
    """Length of the run."""
    steps_per_epoch: int = Field(default=250, ge=1)
    """Optimiser steps per epoch. Online validation takes a tenth as many batches."""
    minutes: float | None = Field(default=None, gt=0)
    """Train for this wall time, to the nearest epoch, in place of `epochs`."""
    base_features: int | None = Field(default=None, ge=2)
    """Width of the first stage. Each later one doubles it. Unset: the plans' widths."""
    max_features: int | None = Field(default=None, ge=2)
    """Width at which the doubling stops. Unset: the plans' widest."""
    stem: Literal["haar", "plain"] | None = None
    """`haar` gives the network all Haar bands of a scan, on a grid of half its size. `plain` keeps the plans' network,
    and has patch-free average the voxels. Unset: `haar`, unless patches are under 96 voxels across.
    `nnUNetTrainerBCP` and XNet-Plus always keep the plans' network."""
    optimizer: Literal["sgd", "adamw", "muon"] = "muon"
    """`sgd` is nnU-Net's, and needs far more steps."""
    learning_rate: float | None = Field(default=None, gt=0)
    """Initial rate, decayed polynomially. Unset: 0.01 for `sgd`, 0.003 for `adamw`, 0.012 for `muon`."""
    weight_decay: NonNegative | None = None
    """Unset: 3e-5 for `sgd`, 0.01 for `adamw`, 0.05 for `muon`."""
    background_logit: NonNegative = 0.0
    """The network starts out favouring the background by this much, which spares a short run its first steps."""
    mixed_precision: bool = True
    """Train in float16 on a GPU, as nnU-Net does, and in bfloat16 on a CPU that has instructions for it."""
    seed: int | None = Field(default=None, ge=0, lt=2**32)
    """Fixes initial weights, sampling and augmentation. Unset: drawn at the start."""
    mirror_axes: Annotated[tuple[Literal[0, 1, 2], ...] | None, AS_TUPLE] = None
    """Axes mirrored in training, by the teacher and in prediction, or `none`. Unset: as `match_orientation`
    finds, but none if the labelled masks hold classes that only their sides tell apart, such as two kidneys."""
    max_rotation: float | None = Field(default=None, ge=0, le=180)
    """Limit on nnU-Net's random rotations, in degrees. Unset: as `match_orientation` finds."""
    match_orientation: bool = True
    """Mirror only along axes where flipped scans resemble the others, and rotate by at most 30 degrees unless that
    holds for both axes of a slice. Otherwise mirror and rotate as nnU-Net does."""
    test_mirroring: bool | None = None
    """Average predictions over `mirror_axes`. Unset: yes, except for patch-free."""
    seek_rare_foreground: bool = True
    """If under 60% of random labelled patches hold foreground, centre twice nnU-Net's share of them on it.
    In self-training, draw an empty patch once more instead."""
    strong_view: Literal["none", "unlabeled", "all", "auto"] | None = None
    """Which patches get strong changes on top of nnU-Net's augmentation. With `auto` a step's labelled patches get
    them with a chance of 10 over the number of labelled cases. Unset: `unlabeled` with a pool, and `auto` without."""
    warp: NonNegative = 0.06
    """Strength of the smooth deformation in the strong view."""

    unlabeled: str | None = Field(default=None, pattern=r"^\w[\w.-]*$")
    """A further folder of the raw dataset, such as `imagesTs`, that joins `imagesUnlabeled` in the pool."""
    warmup: ProperFraction = 0.15
    """Share of the run that is supervised, before the teacher starts."""
    wait_for_classes: bool = True
    """Go on with the warm-up, for up to half of the run, until the network finds every class in its labelled data."""
    ema_decay: ProperFraction = 0.99
    """Weight of the teacher's own parameters in their moving average with the student's. UniMatch's default is 0."""
    box_ratio: float = Field(default=2 / 3, gt=0, lt=1)
    """Side of the pasted box over the side of the patch."""
    paste_share: float = Field(default=0.25, ge=0, le=1)
    """Share of self-training steps with copy-paste. The others take whole labelled and unlabelled patches."""
    paste_in_warmup: bool = False
    """Paste between labelled patches during the warm-up."""
    pseudo_weight: NonNegative = 1.0
    """Loss weight of a pseudo-labelled voxel. A labelled one has 1. It also weights the baselines' unlabelled loss."""
    confidence: ProperFraction = 0.0
    """Pseudo-labels with a lower probability are left out of the loss. UniMatch's default is 0.95."""
    component_filter: Literal["safe", "always", "never"] = "never"
    """Keep only the largest component of a pseudo-label: for classes of which each labelled case has just one,
    for every class, or for none. The first two erase a second kidney or lesion in the pool."""

    branches: Annotated[tuple[Literal["lf", "hf"], ...], AS_TUPLE] = ()
    """Side branches. With any, WT-BCP trains the paper's network, XNet-Plus, to which the next three apply."""
    wavelet: str = "haar"
    """Any discrete wavelet of PyWavelets."""
    side_weight: NonNegative = 0.25
    """Weight of each side branch's Dice + cross-entropy."""
    consistency_weight: NonNegative = 0.1
    """Weight of the Dice loss between the main output and each side output."""

    downsampling: Annotated[tuple[Literal[1, 2, 4], ...] | None, AS_TUPLE] = None
    """Patch-free's factor per axis. Unset: 2, but 1 along thick slices."""
    memory_gb: float | None = Field(default=None, gt=0)
    """GPU memory that the whole-volume plan aims at. Unset: what the plans use, and at least 8."""
    cut_share: float = Field(default=0.5, ge=0, le=1)
    """Chance that a training step keeps just over half of a whole volume along an axis, for each axis on its own."""
    guidance: bool = False
    """Use the paper's guidance module."""
    sr_weight: NonNegative = 0.0
    """Weight of the super-resolution loss."""
    guidance_weight: NonNegative = 0.0
    """Weight of the super-resolution loss inside the guidance crop."""
    target_weight: NonNegative = 0.0
    """Weight of task fusion's target-enhanced loss."""
    similarity_weight: NonNegative = 0.0
    """Weight of task fusion's similarity loss."""

    @field_validator("wavelet")
    @classmethod
    def _check_wavelet(cls, name: str) -> str:
        import pywt

        if name not in pywt.wavelist(kind="discrete"):
            raise ValueError("not a discrete wavelet of PyWavelets, such as haar, db2 or sym4")
        return name

    @field_validator("mirror_axes", "branches")
    @classmethod
    def _remove_duplicates(cls, values: tuple | None) -> tuple | None:
        return None if values is None else tuple(dict.fromkeys(values))

    @property
    def effective_learning_rate(self) -> float:
        """`learning_rate`, or the optimizer's default if it is unset."""
        return self.learning_rate or _DEFAULT_LEARNING_RATES[self.optimizer]

    @property
    def effective_weight_decay(self) -> float:
        """`weight_decay`, or the optimizer's default if it is unset."""
        return _DEFAULT_WEIGHT_DECAYS[self.optimizer] if self.weight_decay is None else self.weight_decay


def migrate_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Convert stored options to the current format, keeping the meaning that they were stored with."""
    if settings.get("format") == 1:
        return {**_FORMAT_1_DEFAULTS, **_FORMAT_2_DEFAULTS, **settings, "format": FORMAT}
    if settings.get("format") == 2:
        return {**_FORMAT_2_DEFAULTS, **settings, "format": FORMAT}
    return dict(settings)


def get_preset(name: str, num_dimensions: int) -> dict[str, Any]:
    """Return the values of a preset of `wtext configure`, for a 2D or 3D configuration."""
    is_3d = num_dimensions == 3
    cpu_values = {
        "base_features": 8,
        "max_features": 128,
        "batch_size": 2 if is_3d else 8,
        "background_logit": 4.0 if is_3d else 0.0,
    }
    presets: dict[str, dict[str, Any]] = {
        "cpu-small": {
            **cpu_values,
            "epochs": 6 if is_3d else 9,
            "test_mirroring": False,
            "patch_voxels": 200_000 if is_3d else 128 * 128,
        },
        "cpu-long": {**cpu_values, "epochs": 40, "patch_voxels": 400_000 if is_3d else 256 * 256},
        "nnunet": {"optimizer": "sgd", "epochs": 1000},
        "paper": {
            **_FORMAT_1_DEFAULTS,
            **_FORMAT_2_DEFAULTS,
            "epochs": 120,
            "strong_view": "none",
            "paste_share": 1.0,
            "paste_in_warmup": True,
            "pseudo_weight": 0.5,
            "component_filter": "always",
            "side_weight": 1.0,
            "consistency_weight": 1.0,
        },
    }
    if name not in presets:
        raise make_unknown_name_error("preset", name, presets)
    return presets[name]


def merge_presets(
    names: Sequence[str], num_dimensions: int, values: Mapping[str, Any], format_version: int = FORMAT
) -> dict[str, Any]:
    """Merge the presets with these `names` and then `values`. Later entries override earlier ones.

    With `format_version=2`, return what they meant in that format, to continue a benchmark that it started.
    """
    merged: dict[str, Any] = {}
    for name in names:
        merged.update(get_preset(name, num_dimensions))
        if format_version == 2 and name == "cpu-small":
            merged["epochs"] = 8 if num_dimensions == 3 else 12
    if format_version == 2:
        merged.update(_FORMAT_2_DEFAULTS, patch_voxels=None)
    merged.update(values)
    return merged


def check_mirror_axes(options: Options, num_dimensions: int) -> None:
    """Raise a `WtextError` if `options.mirror_axes` has an axis that the configuration lacks."""
    mirror_axes = list(options.mirror_axes or ())
    if any(axis >= num_dimensions for axis in mirror_axes):
        raise WtextError(f"mirror_axes={mirror_axes}: a 2D configuration has only axes 0 and 1.")


def validate_model[M: BaseModel](model: type[M], values: Mapping[str, Any], source: str) -> M:
    """Build `model` from `values`, or raise a `WtextError` that names their `source` and each invalid key."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        messages = []
        for detail in error.errors():
            key = ".".join(map(str, detail["loc"]))
            if detail["type"] == "extra_forbidden":
                messages.append(str(make_unknown_name_error("option", key, model.model_fields)))
            elif detail["type"] == "missing":
                messages.append(f"'{key}' is missing.")
            else:
                messages.append(f"{key}={detail['input']!r}: {detail['msg']}.")
        raise WtextError(f"In {source}: " + " ".join(messages)) from None
