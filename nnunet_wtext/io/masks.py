"""Read a mask as the dataset's label values, on its scan's grid."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnunet_wtext.errors import DataError, ValidationIssue, format_name_list
from nnunet_wtext.io.formats import PICTURE_ENDINGS, TIFF_ENDINGS, split_file_ending
from nnunet_wtext.io.grid_alignment import GridMismatchError, align_to_reference_grid
from nnunet_wtext.io.label_table import LABEL_TABLE_KEY, RENUMBERED_KEY, LabelTable
from nnunet_wtext.io.mask_codes import (
    COLOR_FLAG,
    convert_to_integers,
    decode_codes,
    format_code,
    list_codes,
    snap_to_codes,
)
from nnunet_wtext.io.pictures import read_palette
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.io.scan import CHECKSUM_KEY, Scan
from nnunet_wtext.io.write import compute_mask_checksum
from nnunet_wtext.utils.files import read_json

WHITE_VALUES = (255, 65535)
"""What image editors save the 1 of a binary picture as."""
_DATASET_MASK_DIRECTORIES = ("labelsTr", "labelsTs", "gt_segmentations")


class SlicerSegment(NamedTuple):
    """A named segment of a 3D Slicer file. Slicer assigns `value` per file, so only `name` identifies the label."""

    name: str
    layer: int
    value: int


def read_mask(
    path: Path, *, reference: Scan | None = None, labels: LabelTable | None = None, is_prediction: bool = False
) -> Scan:
    """Read a label map as (1, z, y, x) unsigned integers.

    The result `is_nnunet_readable` only if the file stores exactly these values over the extent of `reference`.
    The checksum in its metadata matches its voxels if the checksum in the file matches those of the file.

    Args:
        path: A label map, a picture or a 3D Slicer segmentation.
        reference: The scan to whose grid the mask is aligned.
        labels: Converts values, colours and segment names to labels. Undeclared ones raise `DataError`.
        is_prediction: Whether a model made the mask, so that a value is a class and not the ignore label, if both fit.
    """
    stored = read_scan(path, palette_indices=True)
    table = labels or LabelTable({}, None)
    if segments := parse_slicer_segments(stored.metadata):
        voxels = _merge_segments(path, convert_to_integers(stored), segments, labels)
    else:
        voxels = _convert_codes_to_labels(stored, table, is_prediction)

    is_unchanged = voxels is stored.voxels or np.array_equal(voxels, stored.voxels)
    mask = replace(stored, voxels=voxels, is_nnunet_readable=stored.is_nnunet_readable and is_unchanged)
    checksum = stored.metadata.get(CHECKSUM_KEY)
    if checksum and not is_unchanged and checksum == compute_mask_checksum(stored.voxels):
        mask = replace(mask, metadata=stored.metadata | {CHECKSUM_KEY: compute_mask_checksum(voxels)})

    issues = []
    if table.values is not None and (undeclared := sorted(set(get_label_values(voxels)) - set(table.values))):
        fix = "declare them in dataset.json, or relabel those voxels"
        issues.append(ValidationIssue(path, f"contains the undeclared label(s) {_format_codes(undeclared)}", fix))
    if reference is not None:
        try:
            mask = align_mask_to_scan(mask, reference)
        except DataError as error:
            issues += error.findings
    if issues:
        raise DataError(*issues)
    return mask


def supports_colors(path: Path) -> bool:
    """Return whether a mask in the format of `path` can have one colour per class."""
    return split_file_ending(path)[1] in PICTURE_ENDINGS + TIFF_ENDINGS


def read_palette_codes(stored: Scan) -> np.ndarray | None:
    """Return the codes that a picture shows, given its `stored` palette indices.

    The result is None if it has no palette, or an all-black one that would hide its indices.
    """
    if stored.header.ending not in PICTURE_ENDINGS or len(stored.voxels) > 1 or stored.is_nnunet_readable:
        return None
    if (palette := read_palette(stored.path)) is None:
        return None
    codes = decode_codes(replace(stored, voxels=palette[:, stored.voxels[0]]))
    return codes if codes.any() or stored.voxels.min() == stored.voxels.max() else None


def align_mask_to_scan(mask: Scan, scan: Scan) -> Scan:
    """Return `mask` on the grid of `scan`. Raises `DataError` if that would need resampling."""
    try:
        return align_to_reference_grid(mask, scan)
    except GridMismatchError as error:
        raise DataError(ValidationIssue(mask.path, str(error), "resample the mask onto its image's grid")) from None


def get_label_values(mask: np.ndarray) -> list[int]:
    """Return the non-zero values of `mask`, sorted."""
    return list_codes(mask)


def parse_slicer_segments(metadata: Mapping[str, str]) -> list[SlicerSegment]:
    """Return the segments that the `metadata` of a .seg.nrrd file declares. Other files have none."""
    matches = (re.fullmatch(r"Segment(\d+)_Name", key) for key in metadata)
    segments = []
    for index in sorted(int(match[1]) for match in matches if match):
        # Before version 4.11, Slicer stored no LabelValue: each segment had its own layer and the value 1.
        default_layer = 0 if f"Segment{index}_LabelValue" in metadata else index
        segment = SlicerSegment(
            name=metadata[f"Segment{index}_Name"],
            layer=int(metadata.get(f"Segment{index}_Layer", default_layer)),
            value=int(metadata.get(f"Segment{index}_LabelValue", 1)),
        )
        segments.append(segment)
    return segments


def normalize_label_name(name: str) -> str:
    """Casefold `name` and keep only its letters and digits, for matching."""
    return re.sub(r"[\W_]", "", name.casefold())


def _convert_codes_to_labels(stored: Scan, table: LabelTable, is_prediction: bool) -> np.ndarray:
    """Return the labels of a mask that has no segments. A code that `table` does not declare is kept."""
    codes = decode_codes(stored, table.label_by_code)
    is_binary = not stored.header.placed and max(table.values or table.by_name.values() or [1]) == 1
    if (shown_codes := read_palette_codes(stored)) is not None:
        declared_codes = table.user_codes.union(WHITE_VALUES if is_binary else ())
        if table.has_colors or table.is_interpolated or declared_codes.issuperset(list_codes(shown_codes)):
            codes = shown_codes
    if stored.header.placed and not table.label_by_code:
        return codes

    present_codes = list_codes(codes)
    if table.values is None and not table.label_by_code and max(present_codes, default=0) >= COLOR_FLAG:
        problem = "has colours, and no label table gives their classes"
        raise DataError(ValidationIssue(stored.path, problem, "pass its dataset's dataset.json with --dataset-json"))
    if _has_nnunet_labels(stored.path, present_codes, table, is_prediction):
        return codes
    if table.is_interpolated:
        codes = snap_to_codes(codes, table.user_codes)
        present_codes = list_codes(codes)

    label_by_code = dict(table.label_by_code)
    if is_binary and len(present_codes) == 1 and present_codes[0] in WHITE_VALUES:
        label_by_code.setdefault(present_codes[0], 1)
    elif table.label_by_code and table.restores_codes:
        _check_user_codes(stored.path, present_codes, table)
    if 0 in label_by_code:  # a black class on a white background
        present_codes = [0, *present_codes]
    new_labels = [label_by_code.get(code, code) for code in present_codes]
    if new_labels == present_codes and codes.dtype.kind == "u":
        return codes
    labels = np.zeros(codes.shape, np.min_scalar_type(max(new_labels, default=0)))
    for code, label in zip(present_codes, new_labels, strict=True):
        labels[codes == code] = label
    return labels


def _check_user_codes(path: Path, present_codes: Collection[int], table: LabelTable) -> None:
    """Raise if a mask has a code that is not the user's. It could equal the label of another class."""
    if undeclared := sorted(set(present_codes) - table.user_codes):
        expected, actual = (_format_codes(codes) for codes in (table.user_codes, undeclared))
        fix = f"relabel those voxels as one of {expected}, or declare them in dataset.json"
        raise DataError(ValidationIssue(path, f"contains the undeclared label(s) {actual}", fix))


def _format_codes(codes: Collection[int]) -> str:
    return f"[{format_name_list([str(format_code(code)) for code in sorted(codes)], 10)}]"


def _has_nnunet_labels(path: Path, present_codes: Collection[int], table: LabelTable, is_prediction: bool) -> bool:
    """Return whether the mask at `path`, whose values are `present_codes`, has labels and not the user's codes."""
    if table.values is None or not set(present_codes) <= set(table.values):
        return False
    converted = {table.label_by_code.get(code, code) for code in present_codes}
    is_identity = all(table.label_by_code.get(code, code) == code for code in present_codes)
    if is_identity or not table.user_codes.issuperset(present_codes):
        return True
    # Both readings are valid: the ignore value is a class's label, or the ignore label is a class's value.
    ignore_label = table.by_name.get("ignore")
    if path.parent.name in _DATASET_MASK_DIRECTORIES and (json_path := path.parent.parent / "dataset.json").is_file():
        return not {LABEL_TABLE_KEY, RENUMBERED_KEY}.isdisjoint(read_json(json_path))
    return is_prediction and ignore_label in converted and ignore_label not in present_codes


def _merge_segments(
    path: Path, layers: np.ndarray, segments: list[SlicerSegment], labels: LabelTable | None
) -> np.ndarray:
    """Merge (layers, z, y, x) into one label map. A nested segment, such as a tumor, overwrites the enclosing one."""
    voxel_counts = {
        segment: np.count_nonzero(layers[segment.layer] == segment.value)
        for segment in segments
        if segment.layer < len(layers)
    }
    if sum(voxel_counts.values()) != np.count_nonzero(layers):
        problem = "has voxels that belong to none of its segments"
        raise DataError(ValidationIssue(path, problem, "save it again from Slicer"))
    nonempty = [segment for segment, count in voxel_counts.items() if count]
    largest_first = sorted(nonempty, key=lambda segment: -voxel_counts[segment])
    label_values = _match_segments_to_labels(path, largest_first, labels)
    label_map = np.zeros(layers.shape[1:], np.uint8 if max(label_values, default=0) < 256 else np.uint16)
    for segment, label_value in zip(largest_first, label_values, strict=True):
        region = layers[segment.layer] == segment.value
        overwritten = label_map[region]
        if len(np.unique(np.where(overwritten == label_value, 0, overwritten))) > 1:
            problem = f"has the segment '{segment.name}' partly overlapping another, so those voxels have two labels"
            fix = "subtract one from the other with Slicer's logical operators"
            raise DataError(ValidationIssue(path, problem, fix))
        label_map[region] = label_value
    return label_map[None]


def _match_segments_to_labels(path: Path, segments: list[SlicerSegment], labels: LabelTable | None) -> list[int]:
    """Return the label value of each segment."""
    if not labels:
        return [segment.value for segment in segments]
    value_by_name = {normalize_label_name(name): value for name, value in labels.by_name.items()}
    unknown_names = [segment.name for segment in segments if normalize_label_name(segment.name) not in value_by_name]
    if not unknown_names:
        return [value_by_name[normalize_label_name(segment.name)] for segment in segments]
    if len(segments) == 1 and set(value_by_name.values()) - {0} == {1}:
        return [1]
    if all(_has_default_name(segment) for segment in segments):
        return [labels.label_by_code.get(segment.value, segment.value) for segment in segments]
    problem = f"has the segment(s) {', '.join(map(repr, unknown_names))}, which match no label name"
    fix = f"Slicer numbers segments anew in each file, so rename or delete them; the labels are {list(labels.by_name)}"
    raise DataError(ValidationIssue(path, problem, fix))


def _has_default_name(segment: SlicerSegment) -> bool:
    """Return whether Slicer named the segment after its value, as it does when it opens a label map."""
    return segment.layer == 0 and segment.name in (f"Segment_{segment.value}", f"Label_{segment.value}")
