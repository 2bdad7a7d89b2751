"""Derive the reader orientation, the mirror axes and the rotation limit from a dataset's scans."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from nnunet_wtext.datasets.cases import Case, find_cases, read_images
from nnunet_wtext.datasets.layout import IMAGES_UNLABELED, REFERENCE_DIRECTORY, Dataset
from nnunet_wtext.datasets.preprocessed import PreprocessedCase, list_case_names, report_damaged_case
from nnunet_wtext.errors import DataError, WtextError, raise_if_fatal
from nnunet_wtext.integration import compat
from nnunet_wtext.io.formats import ITK_IO_BY_ENDING
from nnunet_wtext.io.geometry import SPACING_2D_SENTINEL, ReferenceOrientation, ScanOrientation
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.io.reader_geometry import REORIENTING_READER, check_orientations, format_aligned_reader_name
from nnunet_wtext.plans.laterality import LabeledVolume, find_lateral_labels
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.plans.symmetry import find_symmetric_axes, make_thumbnail
from nnunet_wtext.utils.files import Json
from nnunet_wtext.utils.runtime import map_in_threads

MAX_THUMBNAILS = 32
ALIGNED_MAX_ROTATION = 30.0
"""In degrees, for scans that all lie alike. It is what nnU-Net allows in 3D."""
MAX_LATERALITY_CASES = 12
MAX_LATERALITY_SIDE = 96
"""Volumes are subsampled to at most this many voxels per axis."""


def find_labeled_directory(plan: Plan, *, exact: bool = False) -> Path:
    """Return the directory of the plan's preprocessed labeled cases.

    Unless `exact`, fall back to their copy on a coarser whole-volume grid, which is sufficient for analysis.
    """
    dataset = Dataset(plan.dataset_name)
    expected_directory = dataset.preprocessed / plan.data_identifier
    candidates = [expected_directory]
    if not exact:
        coarse_directories = sorted(dataset.preprocessed.glob(f"{plan.data_identifier}_whole_*"))
        candidates += [path for path in coarse_directories if "__" not in path.name]  # "__" marks unlabeled scans
    for directory in candidates:
        if list_case_names(directory):
            return directory
    command = f"nnUNetv2_preprocess -d {dataset.number} -c {plan.name} -plans_name {plan.plans_name}"
    raise WtextError(f"{expected_directory} holds no cases. Run: {command}")


def select_aligned_reader(plan: Plan) -> str:
    """Return the name of the reader that gives new scans the orientation of the preprocessed labeled cases."""
    if plan.reader not in ("SimpleITKIO", REORIENTING_READER):
        return plan.reader
    directory = find_labeled_directory(plan)
    orientations = {}
    is_2d = True
    for name in list_case_names(directory):
        with report_damaged_case(directory, name):
            properties = compat.load_properties(directory, name)
        orientations[name] = _get_orientation(properties, plan)
        is_2d &= max(properties["spacing"]) > (SPACING_2D_SENTINEL - 1) * min(properties["spacing"])
    raise_if_fatal(check_orientations(orientations, is_2d, directory))
    reference = ReferenceOrientation.from_mean(list(orientations.values()), is_2d)
    first_mask = directory.parent / REFERENCE_DIRECTORY / f"{next(iter(orientations))}{plan.file_ending}"
    # nnU-Net ignores a length unit other than millimeters, so the plans are in that unit.
    if plan.file_ending in ITK_IO_BY_ENDING and read_scan(first_mask).header.unit != 1:
        return f"OrientedReader{reference.code}"
    return format_aligned_reader_name(reference)


def _get_orientation(properties: Json, plan: Plan) -> ScanOrientation:
    """Return the orientation of a case from its nnU-Net properties, in SimpleITK's axis order."""
    ndim = len(properties["sitk_stuff"]["spacing"])
    direction = np.eye(3)
    direction[:ndim, :ndim] = np.reshape(properties["sitk_stuff"]["direction"], (ndim, ndim))
    size = np.take(properties["shape_before_cropping"], plan.transpose_backward)[::-1].tolist()
    return ScanOrientation.from_grid(direction, properties["spacing"][::-1], size)


def resolve_mirror_axes(plan: Plan) -> Plan:
    """Fill in an unset `mirror_axes` and `max_rotation` from the dataset.

    With lateral labels no axis is mirrored, because any one flip, combined with the rotations, can swap left and right.
    """
    options = plan.options
    if options.mirror_axes is not None and options.max_rotation is not None:
        return plan
    symmetric_axes = find_symmetric_axes(_load_thumbnails(plan)) if options.match_orientation else [0, 1, 2]
    if options.max_rotation is None:
        has_any_slice_orientation = 1 in symmetric_axes and 2 in symmetric_axes
        plan = plan.with_options(max_rotation=180.0 if has_any_slice_orientation else ALIGNED_MAX_ROTATION)
    if options.mirror_axes is None:
        lateral_labels = find_dataset_lateral_labels(plan)
        first_axis = 3 - plan.num_dimensions  # a 2D network does not see the axis across the slices
        mirror_axes = [axis - first_axis for axis in symmetric_axes if axis >= first_axis and not lateral_labels]
        plan = replace(plan, sided_labels=lateral_labels).with_options(mirror_axes=mirror_axes)
    return plan


def _load_thumbnails(plan: Plan) -> list[np.ndarray]:
    """Return thumbnails of the first channel of labeled and unlabeled scans, in the network's axis order.

    They are all raw or all preprocessed, because normalization clips the intensities of a CT.
    """
    dataset = Dataset(plan.dataset_name)
    subsets = dict.fromkeys([IMAGES_UNLABELED, plan.options.unlabeled or IMAGES_UNLABELED])
    if dataset.has_raw and plan.reader_geometry.is_supported:
        cases = dataset.list_labeled_cases(plan.description)
        for subset in subsets:
            cases += find_cases(dataset.raw / subset, plan.num_channels, plan.file_ending).cases
        thumbnails = map_in_threads(partial(_load_raw_thumbnail, plan), _select_evenly(cases, MAX_THUMBNAILS))
        if readable_thumbnails := [thumbnail for thumbnail in thumbnails if thumbnail is not None]:
            return readable_thumbnails

    labeled_directory = find_labeled_directory(plan)
    unlabeled_directories = [labeled_directory.with_name(f"{labeled_directory.name}__{subset}") for subset in subsets]
    preprocessed_cases = [
        PreprocessedCase(directory, name)
        for directory in (labeled_directory, *unlabeled_directories)
        for name in list_case_names(directory)
    ]
    return [_load_preprocessed_thumbnail(case) for case in _select_evenly(preprocessed_cases, MAX_THUMBNAILS)]


def _load_raw_thumbnail(plan: Plan, case: Case) -> np.ndarray | None:
    try:
        scans = read_images(case, plan.num_channels)
    except DataError:  # preprocessing reports it, if the run needs it
        return None
    image, _ = plan.reader_geometry.convert_scans(scans[:1])
    return make_thumbnail(image[0].transpose(plan.transpose_forward))


def _load_preprocessed_thumbnail(case: PreprocessedCase) -> np.ndarray:
    with report_damaged_case(*case):
        return make_thumbnail(compat.open_arrays(*case)[0][0])


def _select_evenly[T](items: list[T], max_count: int) -> list[T]:
    """Return at most `max_count` of `items`, at even intervals."""
    count = min(len(items), max_count)
    return [items[index * len(items) // count] for index in range(count)]


def find_dataset_lateral_labels(plan: Plan) -> list[int]:
    """Return the label values that mirroring would confuse, from evenly spaced labeled cases."""
    directory = find_labeled_directory(plan)
    names = list_case_names(directory)
    stride = math.ceil(len(names) / MAX_LATERALITY_CASES)
    return find_lateral_labels(_load_subsampled_volume(plan, directory, name) for name in names[::stride])


def _load_subsampled_volume(plan: Plan, directory: Path, name: str) -> LabeledVolume:
    with report_damaged_case(directory, name):
        data, segmentation = compat.open_arrays(directory, name)
        properties = compat.load_properties(directory, name)
        shape = segmentation.shape[1:]
        strides = [math.ceil(side / MAX_LATERALITY_SIDE) for side in shape]
        slices = [slice(None, None, stride) for stride in strides]
        image = data[:][:, *slices]
        mask = segmentation[:][0, *slices]
    original_spacing = np.take(properties["spacing"], plan.transpose_forward)
    extent = original_spacing * np.array(properties["shape_after_cropping_and_before_resampling"])
    ignore_label = plan.description["labels"].get("ignore", -1)
    mask = np.where((mask < 0) | (mask == ignore_label), 0, mask)
    return LabeledVolume(image=image, mask=mask.astype(int), spacing=extent / shape * strides)
