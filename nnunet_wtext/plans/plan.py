"""A typed view of one configuration of nnU-Net's plans, with its inherited entries and its dataset.json."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_wtext.datasets.dataset_json import DATASET_JSON, DatasetJson, get_num_channels
from nnunet_wtext.datasets.layout import Dataset
from nnunet_wtext.errors import WtextError, make_unknown_name_error
from nnunet_wtext.io.reader_geometry import ReaderGeometry
from nnunet_wtext.plans.labels import LabelManager
from nnunet_wtext.plans.options import Options, migrate_options, validate_model
from nnunet_wtext.plans.topology import Architecture, build_network
from nnunet_wtext.utils.files import Json, read_json

PLANNER_CONFIGURATIONS = ("2d", "3d_fullres", "3d_lowres", "3d_cascade_fullres")
"""The configurations that nnU-Net's planner writes."""
_TORCH_RESAMPLER = "resample_torch_fornnunet"
_LINEAR_RESAMPLER_KWARGS: dict[str, Json] = {
    "resample_data_or_seg_to_shape": {"is_seg": False, "order": 1, "order_z": 0, "force_separate_z": None},
    _TORCH_RESAMPLER: {"is_seg": False, "force_separate_z": None},
}
"""nnU-Net's default resampler for probabilities, and its faster equivalent."""
_NNUNET_FIELDS = ("spacing", "patch_size", "batch_size", "data_identifier", "architecture")
_PLUGIN_FIELDS = ("planned_spacing", "planned_batch_size", "sided_labels")
_CONFIGURATION_FIELDS = (*_NNUNET_FIELDS, *_PLUGIN_FIELDS)
"""The fields of `Plan` that a configuration stores under the same name."""


@dataclass(frozen=True)
class Plan:
    """One configuration of nnU-Net's plans.

    A trainer resolves the planner's plan: it writes out every option, and names its own network and reader.
    """

    source: Json
    """The plans that this was read from. The fields below override them."""
    name: str
    """The configuration's name, such as "3d_fullres"."""
    description: DatasetJson
    """The dataset.json."""
    reader: str
    """The reader that the plugin's commands use for new scans."""
    nnunet_reader: str
    """The reader that nnU-Net's commands use for new scans. It orients the labeled cases as `reader` does."""
    planned_reader: str
    """The reader that preprocessed the labeled cases."""
    spacing: list[float]
    patch_size: list[int]
    batch_size: int
    data_identifier: str
    architecture: Architecture
    settings: Json
    """The options that are set explicitly."""
    trainer: str | None = None
    """The name of the trainer class that resolved this plan."""
    planned_spacing: list[float] | None = None
    """The planner's spacing, if whole volumes need a coarser one."""
    planned_batch_size: int | None = None
    """The configuration's batch size, before whole volumes were fitted into memory."""
    sided_labels: list[int] | None = None
    """The lateral label values, which rule out mirroring."""

    @classmethod
    def from_plans(cls, plans: Json, name: str, dataset_json: DatasetJson) -> "Plan":
        """Build the plan of the configuration `name` from the content of a plans file."""
        configuration = get_configuration(plans, name)
        reader = plans.get("wtext_reader") or plans["image_reader_writer"]
        planned_reader = plans.get("wtext_planned_reader")
        if not planned_reader:
            planned_reader = "SimpleITKIO" if reader.startswith("OrientedReader") else reader
        return cls(
            source={key: value for key, value in plans.items() if key not in ("continue_training", "wtext_reader")},
            name=name,
            description=dataset_json,
            reader=reader,
            nnunet_reader=plans["image_reader_writer"],
            planned_reader=planned_reader,
            settings=migrate_options(configuration.get("wtext", {})),
            trainer=plans.get("wtext_trainer"),
            **{key: configuration[key] for key in _CONFIGURATION_FIELDS if key in configuration},
        )

    def to_json(self) -> Json:
        """Convert to the content of a plans file, in which this configuration inherits nothing."""
        plans = deepcopy(self.source)
        configuration = get_configuration(self.source, self.name)
        for key in _CONFIGURATION_FIELDS:
            value = getattr(self, key)
            if value is not None:
                configuration[key] = value
        if self.settings:
            configuration["wtext"] = self.settings
        if self.trainer:
            plans["wtext_trainer"] = self.trainer
            plans["wtext_planned_reader"] = self.planned_reader
            if self.resamples_linearly:
                configuration["resampling_fn_probabilities"] = _TORCH_RESAMPLER
                configuration["resampling_fn_probabilities_kwargs"] = _LINEAR_RESAMPLER_KWARGS[_TORCH_RESAMPLER]
        plans["configurations"][self.name] = deepcopy(configuration)
        if self.reader != self.nnunet_reader:
            plans["wtext_reader"] = self.reader
        plans["image_reader_writer"] = self.nnunet_reader
        return plans

    def with_options(self, **values: Any) -> "Plan":
        """Return a copy in which the given options are set."""
        return replace(self, settings=self.settings | values)

    @cached_property
    def options(self) -> Options:
        """The validated `settings`, with defaults for the rest."""
        return validate_model(Options, self.settings, f'"wtext" of configuration {self.name}')

    @cached_property
    def plans_manager(self) -> PlansManager:
        """nnU-Net's manager for `to_json()`."""
        return PlansManager(self.to_json())

    @cached_property
    def configuration_manager(self) -> ConfigurationManager:
        """nnU-Net's manager for this configuration."""
        return self.plans_manager.get_configuration(self.name)

    @cached_property
    def labels(self) -> LabelManager:
        """nnU-Net's label manager for the dataset."""
        return PlansManager(self.source).get_label_manager(self.description)

    @cached_property
    def resamples_linearly(self) -> bool:
        """Whether probabilities are resampled by one of nnU-Net's linear resamplers, with its default arguments."""
        configuration = get_configuration(self.source, self.name)
        linear_kwargs = _LINEAR_RESAMPLER_KWARGS.get(configuration["resampling_fn_probabilities"])
        return linear_kwargs == configuration["resampling_fn_probabilities_kwargs"]

    @property
    def dataset_name(self) -> str:
        """A name such as "Dataset004_Hippocampus"."""
        return self.source["dataset_name"]

    @property
    def plans_name(self) -> str:
        """A name such as "nnUNetPlans"."""
        return self.source["plans_name"]

    @property
    def num_channels(self) -> int:
        """The number of input channels."""
        return get_num_channels(self.description)

    @property
    def file_ending(self) -> str:
        """The dataset's file ending, such as ".nii.gz"."""
        return self.description["file_ending"]

    @property
    def num_dimensions(self) -> int:
        """The network's number of spatial axes: 2 or 3."""
        return len(self.patch_size)

    @property
    def intensity_statistics(self) -> Json:
        """The labeled foreground's statistics by channel index. The manager also finds the key of older plans."""
        return self.plans_manager.foreground_intensity_properties_per_channel

    @property
    def transpose_forward(self) -> list[int]:
        """The permutation from the reader's axis order to the network's."""
        return self.source["transpose_forward"]

    @property
    def transpose_backward(self) -> list[int]:
        """The permutation from the network's axis order to the reader's."""
        return self.source["transpose_backward"]

    @property
    def has_explicit_batch_size(self) -> bool:
        """Whether the user or a preset has set the batch size, and not nnU-Net's planner."""
        chain = get_inheritance_chain(self.source, self.name)
        user_configurations = [name for name in chain if name not in PLANNER_CONFIGURATIONS]
        return any("batch_size" in self.source["configurations"][name] for name in user_configurations)

    @property
    def reader_geometry(self) -> ReaderGeometry:
        """The geometry of `reader`, with the dataset's median spacing."""
        median_spacing = np.take(self.source["original_median_spacing_after_transp"], self.transpose_backward)
        return ReaderGeometry(self.reader, median_spacing.tolist())

    def get_resampling_spacings(self, scan_spacing: Sequence[float]) -> tuple[list[float], list[float]]:
        """Return the source and target spacing in the network's axis order, from `scan_spacing` in the reader's.

        A 2D network keeps the scan's slice spacing.
        """
        source = [scan_spacing[axis] for axis in self.transpose_forward]
        planned = [*source[: 3 - self.num_dimensions], *self.spacing]
        # Plans have null for an axis that is not resampled.
        target = [old if new is None else new for old, new in zip(source, planned, strict=True)]
        return source, target

    def build_network(self, deep_supervision: bool = False) -> nn.Module:
        """Build the untrained network that `architecture` describes."""
        return build_network(self.architecture, self.num_channels, self.labels.num_segmentation_heads, deep_supervision)


def get_configuration(plans: Json, name: str) -> Json:
    """Return a copy of the configuration `name`, with its inherited entries filled in by nnU-Net."""
    if name not in plans["configurations"]:
        raise make_unknown_name_error("configuration", name, plans["configurations"])
    configuration = PlansManager(plans).get_configuration(name).configuration
    if configuration.get("previous_stage"):
        raise WtextError(f"'{name}' is a cascade, which the plugin cannot run. Use 3d_fullres or 3d_lowres.")
    return {key: value for key, value in configuration.items() if key != "inherits_from"}


def get_inheritance_chain(plans: Json, name: str | None) -> list[str]:
    """Return `name` and the names of the configurations that it inherits from, nearest first."""
    chain: list[str] = []
    while name and name not in chain:
        chain.append(name)
        name = plans["configurations"][name].get("inherits_from")
    return chain


def load_plan(dataset: Dataset, configuration: str, plans_name: str = "nnUNetPlans") -> Plan:
    """Read one configuration of the plans in `dataset`'s preprocessed directory."""
    plans = read_json(dataset.get_plans_file(plans_name))
    return Plan.from_plans(plans, configuration, read_json(dataset.preprocessed / DATASET_JSON))
