"""Infer the class names and the label table of a dataset from its masks."""

import re
from collections.abc import Sequence
from pathlib import Path

from nnunet_wtext.datasets.dataset_json import DatasetJson
from nnunet_wtext.datasets.label_table import build_label_entries, parse_ignore_value
from nnunet_wtext.errors import DataError, ValidationIssue, WtextError, find_duplicates, format_name_list
from nnunet_wtext.io.formats import split_file_ending
from nnunet_wtext.io.label_table import INTERPOLATED_KEY
from nnunet_wtext.io.mask_codes import COLOR_FLAG, format_code
from nnunet_wtext.io.masks import normalize_label_name, parse_slicer_segments
from nnunet_wtext.io.read import read_nrrd_metadata
from nnunet_wtext.preprocessing.mask_conventions import find_palette_indices, infer_classes
from nnunet_wtext.preprocessing.mask_survey import MaskClasses, MaskSurvey, survey_masks

MAX_CLASSES = 255
_DEFAULT_SEGMENT_NAME_PATTERN = r"(Segment|Label)_\d+"


def infer_labels(
    mask_paths: Sequence[Path], class_names: Sequence[str], ignore_value: int | str | None = None
) -> DatasetJson:
    """Return the "labels" entry of dataset.json and, if the masks have other values or colours, the label table.

    Args:
        mask_paths: The mask files.
        class_names: In the order of their values, or of their indices in a shared palette. If empty, they are 3D
            Slicer's segment names, or generated.
        ignore_value: The value, the colour or the palette index of the voxels that are not annotated.
    """
    ignore_code = parse_ignore_value(ignore_value)
    segment_names, paths_with_segments = _read_segment_names(mask_paths)
    if all(re.fullmatch(_DEFAULT_SEGMENT_NAME_PATTERN, name) for name in segment_names):
        segment_names = []
        paths_with_segments = set()
    has_ignore_segment = "ignore" in map(normalize_label_name, segment_names)
    segment_names = [name for name in segment_names if normalize_label_name(name) != "ignore"]

    surveys = survey_masks([path for path in mask_paths if path not in paths_with_segments], ignore_code)
    _check_lossless(surveys)
    palette_indices = find_palette_indices(surveys)
    if ignore_code not in palette_indices:
        codes_at_index = (code for code, index in palette_indices.items() if code and index == ignore_code)
        ignore_code = next(codes_at_index, ignore_code)
    classes = infer_classes(surveys, ignore_code, num_names=len(class_names))
    if classes.codes and not class_names and len(segment_names) > 1:
        first_path = next(path for path in mask_paths if path in paths_with_segments)
        message = "names its segments, and other masks only number them"
        fix = "pass the names in the order of those numbers, with --labels"
        raise DataError(ValidationIssue(first_path, message, fix))
    class_names = class_names or segment_names
    _check_class_count(mask_paths[0].parent, classes.codes, len(class_names))
    _check_ignore_code(mask_paths[0].parent, classes, surveys, ignore_code)

    codes = classes.codes
    if len(codes) < len(class_names):
        codes = list(range(1, len(class_names) + 1))
    if any(0 < code <= len(codes) for code in codes):  # a gray level that is a valid label must keep its value
        palette_indices = {}
    codes = sorted(codes, key=lambda code: palette_indices.get(code, code))
    name_by_code = dict(zip(codes, _get_class_names(class_names, codes), strict=True))
    entries = build_label_entries(name_by_code, ignore_code, classes.background_code, palette_indices)
    if has_ignore_segment:
        entries["labels"]["ignore"] = len(codes) + 1
    if classes.is_interpolated:
        entries[INTERPOLATED_KEY] = True
    return entries


def _read_segment_names(mask_paths: Sequence[Path]) -> tuple[list[str], set[Path]]:
    """Return the distinct names of the 3D Slicer segments in the masks, and the masks that have segments."""
    names_by_key = {}
    paths_with_segments = set()
    for path in mask_paths:
        for segment in parse_slicer_segments(read_nrrd_metadata(path)):
            names_by_key[normalize_label_name(segment.name)] = segment.name
            paths_with_segments.add(path)
    return list(names_by_key.values()), paths_with_segments


def _check_lossless(surveys: Sequence[MaskSurvey]) -> None:
    """Raise for each JPEG mask that has more than one foreground value."""
    problem = "is a JPEG, whose lossy compression creates spurious label values"
    issues = [
        ValidationIssue(survey.path, problem, "save the masks as PNG")
        for survey in surveys
        if split_file_ending(survey.path)[1] in (".jpg", ".jpeg") and len(survey.counts.keys() - {0}) > 1
    ]
    if issues:
        raise DataError(*issues)


def _format_codes(codes: Sequence[int]) -> str:
    return format_name_list([str(format_code(code)) for code in codes]) or "0 alone"


def _check_class_count(mask_directory: Path, codes: Sequence[int], num_names: int) -> None:
    """Raise unless `codes` can be assigned to `num_names` classes, or to one class each, without ambiguity."""
    num_classes = num_names or len(codes)
    if not 0 < num_classes <= MAX_CLASSES or len(codes) > num_classes:
        fix = "export them as label maps, without smoothing"
        if num_names:
            fix = f"name all {len(codes)} with --labels, or pass the value of unannotated voxels as --ignore-value"
        raise DataError(ValidationIssue(mask_directory, f"holds masks with the values {_format_codes(codes)}", fix))
    if len(codes) < num_classes and max(codes, default=0) > num_classes:
        message = f"holds only the values [{_format_codes(codes)}], for {num_classes} class names"
        raise DataError(ValidationIssue(mask_directory, message, "pass --labels one name for each value"))


def _check_ignore_code(
    mask_directory: Path, classes: MaskClasses, surveys: Sequence[MaskSurvey], ignore_code: int | None
) -> None:
    """Raise if colour masks lack the ignore value, which is then likely to be a palette index and not a colour."""
    has_colors = max(classes.codes, default=0) >= COLOR_FLAG
    if has_colors and ignore_code is not None and not any(ignore_code in survey.counts for survey in surveys):
        message = f"holds masks with the colours {_format_codes(classes.codes)}, but not {format_code(ignore_code)}"
        raise DataError(ValidationIssue(mask_directory, message, "pass one of those colours as --ignore-value"))


def _get_class_names(class_names: Sequence[str], codes: Sequence[int]) -> list[str]:
    """Return the validated `class_names` with normalized whitespace or, if there are none, default names."""
    if class_names:
        names = [" ".join(name.split()) for name in class_names]
    elif len(codes) == 1:
        names = ["foreground"]
    else:
        names = [f"label_{format_code(code)}".replace("#", "") for code in codes]
    invalid_names = find_duplicates(["background", "ignore", "", *names])
    if invalid_names:
        raise WtextError(
            f"The class name '{invalid_names[0]}' is reserved, empty or repeated. Pass other names with --labels."
        )
    return names
