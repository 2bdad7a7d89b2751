"""Aggregate statistics of a model's training scans, to detect outliers at inference. They describe no single case."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_wtext.datasets.dataset_json import get_foreground_classes
from nnunet_wtext.datasets.layout import FINGERPRINT_FILE
from nnunet_wtext.errors import DataError, ValidationIssue
from nnunet_wtext.inference.anatomy_size import compute_body_size, compute_size_limits, is_outside_limits
from nnunet_wtext.inference.storage_orientation import find_most_common_permutation, read_validation_permutations
from nnunet_wtext.io.geometry import SPACING_2D_SENTINEL
from nnunet_wtext.io.scan import Scan
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.utils import files

TRAINING_STATISTICS_FILE = "training_scans.json"
TRAINING_STATISTICS_FORMAT = 2
LOW_INTENSITIES_KEY = "wtext_traits"
"""The key in nnU-Net's properties for the result of `compute_low_intensities`, which needs the raw voxels."""
SPACING_OUTLIER_FACTOR = 2.0
VOLUME_OUTLIER_FACTOR = 3.0
WRONG_UNIT_FACTOR = 5.0
MIN_INTENSITY_MARGIN = 0.4
"""In standard deviations of a scan."""
_MAX_AIR_HU = -500
_MAX_CT_FOREGROUND_LOW_HU = 500
_MAX_UNSAMPLED_AXIS_SIZE = 32
Range = list[Any]
"""[minimum, maximum], each a number or a list of numbers. Empty if nothing was measured."""


def subsample_volume(volume: Any, num_voxels: int = 50_000) -> Any:
    """Return a strided view of a (channels, z, y, x) array or tensor, with about `num_voxels` per channel."""
    shape = volume.shape[1:]
    num_long_axes = sum(size > _MAX_UNSAMPLED_AXIS_SIZE for size in shape)
    reduction = math.prod(shape) / num_voxels
    stride = max(1, round(reduction ** (1 / max(1, num_long_axes))))
    slices = [slice(None, None, stride if size > _MAX_UNSAMPLED_AXIS_SIZE else 1) for size in shape]
    return volume[:, *slices]


def compute_low_intensities(scans: Sequence[Scan]) -> list[float]:
    """Return the 2nd percentile of the raw intensities of each channel."""
    return [float(np.quantile(channel, 0.02)) for scan in scans for channel in subsample_volume(scan.voxels)]


def compute_intensity_quantiles(image: Any) -> np.ndarray:
    """Return five quantiles of each channel of a (channels, z, y, x) network input, as one vector."""
    sample = np.asarray(subsample_volume(image))
    return np.quantile(sample.reshape(len(sample), -1), [0.05, 0.25, 0.5, 0.75, 0.95], axis=1).ravel()


def measure_body_size(plan: Plan, image: Any, scan_spacing: Sequence[float]) -> list[float]:
    """Return the size in mm of the body in the network input `image`, along each axis of the network."""
    extent_mm = np.multiply(image.shape[1:], plan.get_resampling_spacings(scan_spacing)[1])
    return compute_body_size(np.asarray(subsample_volume(image)[0]), extent_mm)[-plan.num_dimensions :]


def _compute_field_of_view(plan: Plan, cropped_shape: Sequence[int], scan_spacing: Sequence[float]) -> list[float]:
    """Return the size in mm of a scan's non-zero voxels. `cropped_shape` and the result have the network's axes."""
    extent_mm = np.multiply(cropped_shape, plan.get_resampling_spacings(scan_spacing)[0])
    return extent_mm[-plan.num_dimensions :].tolist()


def _is_2d_dataset(plan: Plan) -> bool:
    """Return whether the scans are single slices, which are often tiles and then have no characteristic size."""
    return min(plan.source["original_median_shape_after_transp"]) == 1


def _compute_range(rows: Iterable[Any]) -> Range:
    table = np.array(list(rows), float)
    if not len(table):
        return []
    round_values = np.vectorize(lambda value: float(f"{value:.5g}"))  # fixed decimals would round a cell's volume to 0
    return [round_values(table.min(0)).tolist(), round_values(table.max(0)).tolist()]


def _drop_2d_sentinel(spacing: Sequence[float]) -> list[float]:
    """Return `spacing` without the placeholder that stands for the slice thickness of a 2D image."""
    return [value for value in spacing if value < (SPACING_2D_SENTINEL - 1) * min(spacing)]


def _get_spacing_extremes(spacing: Sequence[float]) -> list[float]:
    """Return the finest and the coarsest spacing of a scan."""
    return [min(spacing), max(_drop_2d_sentinel(spacing))]


def compute_voxel_volume_ml(spacing: Sequence[float]) -> float:
    """Return the volume of one voxel with `spacing` in mm. A 2D image counts as 1 mm thick."""
    return math.prod(_drop_2d_sentinel(spacing)) / 1000


@dataclass(frozen=True)
class TrainingStatistics:
    """Ranges over the training scans. The field names are the keys of training_scans.json."""

    spacing: Range
    """Of each scan's finest and coarsest spacing, in mm."""
    intensities: Range = field(default_factory=list)
    """Of the results of `compute_intensity_quantiles`."""
    volumes: dict[str, Range] = field(default_factory=dict)
    """In ml, by class name, over the cases that contain the class."""
    body_size: Range = field(default_factory=list)
    """The limits for the result of `measure_body_size`."""
    field_of_view: Range = field(default_factory=list)
    """The limits for the size of the cropped scan, in mm. They stand in for `body_size` if that was not measured."""
    axis_permutation: list[list[int]] = field(default_factory=list)
    """The signed permutation that the reader applied to most of the labeled scans. Empty if unknown."""

    @classmethod
    def from_directory(cls, model_directory: Path, plan: Plan) -> "TrainingStatistics":
        """Read training_scans.json.

        A default nnU-Net model has none, and format 1 has no sizes or orientation. The fingerprint and the
        validation then give what they can.
        """
        fingerprint_path = model_directory / FINGERPRINT_FILE
        path = model_directory / TRAINING_STATISTICS_FILE
        if path.is_file():
            content = files.read_json(path)
            files.check_format_version(path, content.pop("format"), TRAINING_STATISTICS_FORMAT)
            statistics = cls(**content)
        else:
            statistics = cls._from_validation(model_directory, plan)
        if not (statistics.body_size or _is_2d_dataset(plan)) and fingerprint_path.is_file():
            fingerprint = files.read_json(fingerprint_path)
            sizes = [
                _compute_field_of_view(plan, np.take(shape, plan.transpose_forward).tolist(), spacing)
                for shape, spacing in zip(fingerprint["shapes_after_crop"], fingerprint["spacings"], strict=True)
            ]
            statistics = replace(statistics, field_of_view=compute_size_limits(sizes))
        if not statistics.axis_permutation:
            permutations = read_validation_permutations(model_directory, plan.reader_geometry, plan.file_ending)
            statistics = replace(statistics, axis_permutation=find_most_common_permutation(permutations))
        return statistics

    @classmethod
    def _from_validation(cls, model_directory: Path, plan: Plan) -> "TrainingStatistics":
        """Take the spacings from the fingerprint, and the volumes from the validation."""
        median_spacing = plan.source["original_median_spacing_after_transp"]
        fingerprint_path = model_directory / FINGERPRINT_FILE
        spacings = files.read_json(fingerprint_path)["spacings"] if fingerprint_path.is_file() else [median_spacing]
        volumes = []
        for summary_path in model_directory.glob("fold_*/validation/summary.json"):
            for case in files.read_json(summary_path)["metric_per_case"]:
                voxel_counts = [metrics["n_ref"] for metrics in case["metrics"].values()]
                volumes.append([count * compute_voxel_volume_ml(median_spacing) for count in voxel_counts])
        return cls.from_measurements(plan, spacings, quantiles=[], volumes=volumes)

    @classmethod
    def from_measurements(
        cls,
        plan: Plan,
        spacings: Iterable[Any],
        quantiles: Iterable[np.ndarray],
        volumes: Sequence[Sequence[float]],
        body_sizes: Sequence[Sequence[float]] = (),
        permutations: Iterable[np.ndarray] = (),
    ) -> "TrainingStatistics":
        """Aggregate per-case `spacings`, intensity `quantiles`, class `volumes` in ml, sizes and axis permutations."""
        volumes_by_class = zip(*volumes, strict=True)
        volume_ranges = {}
        for name, class_volumes in zip(get_foreground_classes(plan.description), volumes_by_class, strict=False):
            if any(class_volumes):
                volume_ranges[name] = _compute_range(volume for volume in class_volumes if volume)
        return cls(
            spacing=_compute_range(map(_get_spacing_extremes, spacings)),
            intensities=_compute_range(quantiles),
            volumes=volume_ranges,
            body_size=[] if _is_2d_dataset(plan) else compute_size_limits(body_sizes),
            axis_permutation=find_most_common_permutation(permutations),
        )

    def write_json(self, model_directory: Path) -> None:
        """Write training_scans.json."""
        content = {"format": TRAINING_STATISTICS_FORMAT, **asdict(self)}
        files.write_json(model_directory / TRAINING_STATISTICS_FILE, content)

    def check_spacing_unit(self, scan: Scan, plan: Plan) -> None:
        """Raise if the spacing of `scan` suggests a wrong unit on any axis.

        Resampling would then take hours and all memory, or leave the network only a few voxels.
        """
        geometry = plan.reader_geometry
        spacing = geometry.get_properties(scan)["spacing"]
        scan_spacing, network_spacing = map(np.array, plan.get_resampling_spacings(spacing))
        shape = np.take(scan.permute_axes(geometry.find_axis_permutation(scan)).shape, plan.transpose_forward)
        median_extent = np.multiply(
            plan.source["original_median_shape_after_transp"], plan.source["original_median_spacing_after_transp"]
        )
        relative_extent = shape * scan_spacing / median_extent
        scale = scan_spacing / network_spacing
        (min_finest, _), (max_finest, max_coarsest) = self.spacing

        is_too_coarse = (scan_spacing > WRONG_UNIT_FACTOR * max_coarsest) & (relative_extent > WRONG_UNIT_FACTOR)
        is_too_coarse |= min(spacing) > WRONG_UNIT_FACTOR * max_finest
        is_too_coarse &= (scale > 1) & (scale.prod() > WRONG_UNIT_FACTOR**2)
        is_too_fine = (scan_spacing < min_finest / WRONG_UNIT_FACTOR) & (relative_extent < 1 / WRONG_UNIT_FACTOR)
        is_too_fine &= scale < 1
        wrong_spacings = scan_spacing[is_too_coarse | is_too_fine]
        if len(wrong_spacings):
            problem = (
                f"has a spacing of {wrong_spacings[0]:.3g} mm, "
                f"and the training scans {min_finest:.3g} to {max_coarsest:.3g} mm"
            )
            raise DataError(ValidationIssue(scan.path, problem, "correct its spacing, or the unit of that spacing"))

    def find_outlier_flags(
        self, plan: Plan, image: Any, properties: Mapping[str, Any], volumes: Mapping[str, float]
    ) -> list[str]:
        """Return a flag for each way in which the network input `image` or the class `volumes` (ml) are outliers."""
        flags = []
        is_empty = not any(volumes.values())
        if is_empty:
            flags.append("empty mask")
        if self._is_outlier_spacing(properties["spacing"]):
            flags.append("unusual spacing")
        if _is_other_modality(plan, properties.get(LOW_INTENSITIES_KEY)) or self._has_outlier_histogram(image):
            flags.append("unusual intensities")
        if self._has_outlier_size(plan, image, properties):
            flags.append("unusual size of the anatomy")
        if not is_empty:
            for name in self.volumes:
                if self._is_outlier_volume(name, volumes[name]):
                    flags.append(f"unusual volume of {name}")
        return flags

    def _is_outlier_spacing(self, spacing: Sequence[float]) -> bool:
        low, high = np.array(self.spacing)
        extremes = np.array(_get_spacing_extremes(spacing))
        is_outlier = (extremes < low / SPACING_OUTLIER_FACTOR) | (extremes > high * SPACING_OUTLIER_FACTOR)
        return bool(is_outlier.any())

    def _is_outlier_volume(self, class_name: str, volume: float) -> bool:
        low, high = self.volumes[class_name]
        if not low:  # format 1 rounded a tiny volume to 0, so the ratio of the range is unknown
            return False
        if not volume and high / low >= VOLUME_OUTLIER_FACTOR:  # a class of such variable size may be absent
            return False
        factor = max(VOLUME_OUTLIER_FACTOR, high / low)  # lesions vary more than the few labeled ones show
        return not low / factor <= volume <= high * factor

    def _has_outlier_size(self, plan: Plan, image: Any, properties: Mapping[str, Any]) -> bool:
        if self.body_size:
            return is_outside_limits(measure_body_size(plan, image, properties["spacing"]), self.body_size)
        if self.field_of_view:
            cropped_shape = properties["shape_after_cropping_and_before_resampling"]
            size = _compute_field_of_view(plan, cropped_shape, properties["spacing"])
            return is_outside_limits(size, self.field_of_view)
        return False

    def _has_outlier_histogram(self, image: Any) -> bool:
        if not self.intensities:
            return False
        low, high = np.array(self.intensities)
        quantiles = compute_intensity_quantiles(image)
        distance_to_range = np.maximum(low - quantiles, quantiles - high)
        margin = np.maximum(MIN_INTENSITY_MARGIN, (high - low) / 2)
        return bool((distance_to_range > margin).any())


def _is_other_modality(plan: Plan, low_intensities: list[float] | None) -> bool:
    """Return whether a CT channel looks like MRI, or the reverse.

    CT has air near -1000 HU, or at least fat below 0, and MRI has no negative values.
    """
    if not low_intensities:
        return False
    schemes = plan.configuration_manager.configuration["normalization_schemes"]
    for scheme, foreground, low in zip(schemes, plan.intensity_statistics.values(), low_intensities, strict=True):
        if scheme == "CTNormalization":
            is_mismatch = low >= 0 and foreground["percentile_00_5"] < _MAX_CT_FOREGROUND_LOW_HU
        else:
            is_mismatch = low < _MAX_AIR_HU and foreground["min"] >= 0
        if is_mismatch:
            return True
    return False
