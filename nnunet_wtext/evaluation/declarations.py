"""Decide what the values of reference masks and predicted masks mean: one label table for all their directories."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from nnunet_wtext.datasets.dataset_json import DATASET_JSON, DatasetJson, get_declared_labels
from nnunet_wtext.datasets.label_table import (
    LABELS_SIDECAR,
    build_label_entries,
    map_labels,
    match_labels_by_name,
    match_model_labels,
)
from nnunet_wtext.errors import DataError, ValidationIssue, WtextError
from nnunet_wtext.io.label_table import LabelTable
from nnunet_wtext.io.mask_codes import COLOR_FLAG
from nnunet_wtext.io.masks import normalize_label_name, parse_slicer_segments, read_mask
from nnunet_wtext.io.read import read_nrrd_metadata
from nnunet_wtext.io.scan import Scan
from nnunet_wtext.preprocessing.mask_conventions import infer_classes
from nnunet_wtext.preprocessing.mask_survey import find_classes, is_binary, survey_masks
from nnunet_wtext.utils.files import read_json

MaskReader = Callable[[Path], Scan]
_IS_PARTIAL_KEY = "is_partial"
"""Marks the labels that `wtext predict` recorded. The references may have classes that the model lacks."""


def find_dataset_json(references: Path, predictions: Path | Sequence[Path], explicit_path: Path | None) -> DatasetJson:
    """Return the one declaration of labels for `references` and the directories `predictions`.

    That is `explicit_path`, else a dataset.json in `predictions`, else the one beside `references`, else the record
    that `wtext predict` left. If there is none, the result has empty "labels".
    """
    if explicit_path:
        path = Path(explicit_path)
        dataset_json = _read_label_metadata(path)
        if dataset_json is None:
            raise DataError(ValidationIssue(path, "declares no labels", "pass the dataset.json under nnUNet_raw"))
        return dataset_json
    directories = [predictions] if isinstance(predictions, Path) else predictions
    declarations = {directory: found for directory in directories if (found := _find_model_declaration(directory))}
    for directory, declaration in declarations.items():
        first_directory, first_declaration = next(iter(declarations.items()))
        try:
            match_model_labels(declaration, first_declaration)
        except WtextError:
            problem = f"has the labels {declaration['labels']}, and {first_directory} has {first_declaration['labels']}"
            raise DataError(ValidationIssue(directory, problem, "choose the labels with --dataset-json")) from None
    copied_json = _read_first_declaration([directory / DATASET_JSON for directory in directories])
    if dataset_json := copied_json or _find_reference_declaration(references):
        return dataset_json
    return next(iter(declarations.values())) | {_IS_PARTIAL_KEY: True} if declarations else {"labels": {}}


def _find_reference_declaration(references: Path) -> DatasetJson | None:
    """Return the dataset.json beside the directory `references`, if there is one that declares labels."""
    return _read_first_declaration([references.parent / DATASET_JSON, references.resolve().parent / DATASET_JSON])


def _find_model_declaration(predictions: Path) -> DatasetJson | None:
    """Return the labels of the model that wrote the directory `predictions`, if it recorded them there."""
    return _read_first_declaration([predictions / LABELS_SIDECAR, predictions / DATASET_JSON])


def build_mask_reader(
    directory: Path, dataset_json: DatasetJson, table: LabelTable | None, *, is_prediction: bool
) -> MaskReader:
    """Return the function that reads a mask in `directory` as labels of `dataset_json`, whose table is `table`.

    If the directory has its own declaration of the same classes with other values, they are matched by name.
    """
    own_json = _find_model_declaration(directory) if is_prediction else _find_reference_declaration(directory)
    new_labels = None
    if own_json and (matches := match_labels_by_name(own_json, dataset_json)):
        own_table = get_declared_labels(own_json)
        is_reordered = any(new_label not in (0, label) for label, new_label in matches.items())
        if is_reordered or (own_table.label_by_code and table and own_table.label_by_code != table.label_by_code):
            table = own_table
            new_labels = matches

    def read_labels(path: Path) -> Scan:
        mask = read_mask(path, labels=table, is_prediction=is_prediction)
        return replace(mask, voxels=map_labels(mask.voxels, new_labels)) if new_labels else mask

    return read_labels


def find_label_table(
    dataset_json: DatasetJson, reference_paths: Sequence[Path], prediction_paths: Sequence[Path]
) -> LabelTable | None:
    """Return the table of `dataset_json` or, if it has no labels, of the masks. None means that values are labels."""
    if dataset_json["labels"]:
        table = get_declared_labels(dataset_json)
        return table._replace(values=None) if _IS_PARTIAL_KEY in dataset_json and not table.label_by_code else table
    if segment_table := _number_segments_by_name([*reference_paths, *prediction_paths]):
        return segment_table
    first_surveys = survey_masks(reference_paths[:1])
    if not (first_surveys[0].is_picture or find_classes(first_surveys).is_interpolated):
        return None
    references = infer_classes(survey_masks(reference_paths))
    predictions = infer_classes(survey_masks(prediction_paths))
    has_colors = max(references.codes, default=0) >= COLOR_FLAG
    if has_colors and 0 < max(predictions.codes, default=0) <= len(references.codes):
        return None  # the predictions are indices into the references' palette
    codes = {*references.codes, *predictions.codes}
    if len(references.codes) == len(predictions.codes) == 1 and is_binary(codes):
        codes = {max(codes)}
    entries = build_label_entries({code: str(code) for code in codes}, background_code=references.background_code)
    is_interpolated = references.is_interpolated or predictions.is_interpolated
    return get_declared_labels(entries)._replace(by_name={}, is_interpolated=is_interpolated)


def _read_first_declaration(paths: Sequence[Path]) -> DatasetJson | None:
    declarations = (_read_label_metadata(path) for path in paths if path.is_file())
    return next(filter(None, declarations), None)


def _read_label_metadata(path: Path) -> DatasetJson | None:
    """Return the dataset.json at `path` in nnU-Net's format, or None if it declares no labels."""
    content = read_json(path)
    if not isinstance(content, dict):
        return None
    content = {key.lower(): value for key, value in content.items()}
    labels = content.get("labels")
    if not labels or not isinstance(labels, dict):
        return None
    if "background" in labels:
        return content
    is_decathlon_format = all(value.isdigit() and isinstance(name, str) for value, name in labels.items())
    if is_decathlon_format:
        ignore_code = next((int(value) for value, name in labels.items() if name == "ignore" and int(value)), None)
        classes = {int(value): name for value, name in labels.items() if int(value) not in (0, ignore_code)}
        return build_label_entries(classes, ignore_code)
    return None


def _number_segments_by_name(mask_paths: Sequence[Path]) -> LabelTable | None:
    """Give each Slicer segment name one label value, for lack of a dataset.json. Return None if the files agree."""
    segments_per_file = [parse_slicer_segments(read_nrrd_metadata(path)) for path in mask_paths]
    name_value_pairs = set()
    for segments in segments_per_file:
        name_value_pairs |= {(normalize_label_name(segment.name), segment.value) for segment in segments}
    names = sorted({name for name, _ in name_value_pairs})
    values = {value for _, value in name_value_pairs}
    if len(name_value_pairs) == len(names) == len(values):
        return None
    if all(segments_per_file):
        return LabelTable({name: value for value, name in enumerate(names, start=1)}, None)
    first_path = next(path for path, segments in zip(mask_paths, segments_per_file, strict=True) if segments)
    problem = "numbers its segments differently from the other Slicer files"
    raise DataError(ValidationIssue(first_path, problem, "pass --dataset-json, so that they are matched by name"))
