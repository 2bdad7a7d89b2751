"""Read, validate and query nnU-Net's dataset.json."""

import unicodedata
from pathlib import Path
from typing import Any

from nnunet_wtext.errors import DataError, ValidationIssue, raise_if_fatal
from nnunet_wtext.io.label_table import INTERPOLATED_KEY, LABEL_TABLE_KEY, RENUMBERED_KEY, LabelTable
from nnunet_wtext.io.mask_codes import parse_code
from nnunet_wtext.io.masks import normalize_label_name
from nnunet_wtext.utils.files import Json, read_json

DATASET_JSON = "dataset.json"
DatasetJson = Json
LABEL_KEYS = ("labels", "regions_class_order", LABEL_TABLE_KEY, RENUMBERED_KEY, INTERPOLATED_KEY)
"""The keys of dataset.json that say what the values of a mask mean."""
_REQUIRED_TYPES = {"channel_names": dict, "labels": dict, "numTraining": int, "file_ending": str}
_EXAMPLE_VALUES = {
    "channel_names": '{"0": "CT"}',
    "labels": '{"background": 0, "liver": 1}',
    "numTraining": "the number of labelled cases",
    "file_ending": '".nii.gz"',
}


def get_num_channels(dataset_json: DatasetJson) -> int:
    """Return the number of input channels. nnU-Net v1 listed them under "modality"."""
    return len(dataset_json.get("channel_names") or dataset_json["modality"])


def is_ct(channel_name: str) -> bool:
    """Return whether `channel_name` is any spelling of "CT"."""
    return normalize_label_name(unicodedata.normalize("NFKC", channel_name)) == "ct"


def has_regions(dataset_json: DatasetJson) -> bool:
    """Return whether a class of `dataset_json` is a region, which is a union of several label values."""
    return any(len(_to_label_values(value)) > 1 for value in dataset_json["labels"].values())


def get_foreground_classes(dataset_json: DatasetJson) -> dict[str, list[int]]:
    """Return the label values of each class or region, in the order of the network's foreground outputs."""
    classes = {
        name: _to_label_values(value)
        for name, value in dataset_json["labels"].items()
        if name not in ("background", "ignore")
    }
    if _contains_region(classes):
        return classes
    return dict(sorted(classes.items(), key=lambda item: item[1]))


def get_declared_labels(dataset_json: DatasetJson) -> LabelTable:
    """Return the label table of a dataset or a model."""
    labels = {name: _to_label_values(value) for name, value in dataset_json["labels"].items()}
    classes = get_foreground_classes(dataset_json)
    value_by_name = {name: values[0] for name, values in labels.items()}
    if _contains_region(classes):
        value_by_name |= dict(zip(classes, dataset_json.get("regions_class_order", ()), strict=False))
    all_values = {value for values in labels.values() for value in values}
    entries = dataset_json.get(RENUMBERED_KEY, {}) | dataset_json.get(LABEL_TABLE_KEY, {})
    return LabelTable(
        value_by_name,
        all_values,
        label_by_code={parse_code(code): label for code, label in entries.items()},
        is_interpolated=dataset_json.get(INTERPOLATED_KEY, False),
        restores_codes=LABEL_TABLE_KEY in dataset_json,
    )


def _to_label_values(entry: Any) -> list[int]:
    if isinstance(entry, list | tuple):
        return [int(value) for value in entry]
    return [int(entry)]


def _contains_region(foreground_classes: dict[str, list[int]]) -> bool:
    return any(len(values) > 1 for values in foreground_classes.values())


def read_dataset_json(path: Path) -> DatasetJson:
    """Read a dataset.json, and raise a `DataError` if nnU-Net could not plan or train from it."""
    dataset_json = read_json(path)
    if not isinstance(dataset_json, dict):
        fix = f"give it the keys {', '.join(_REQUIRED_TYPES)}"
        raise DataError(ValidationIssue(path, "is not a JSON object", fix))
    issues = _check_required_keys(path, dataset_json)
    if isinstance(dataset_json.get("labels"), dict):
        issues += _check_labels(path, dataset_json)
    if isinstance(dataset_json.get("channel_names"), dict):
        issues += _check_channel_names(path, dataset_json["channel_names"])
    file_ending = dataset_json.get("file_ending")
    if isinstance(file_ending, str) and not file_ending.startswith("."):
        issues.append(ValidationIssue(path, f"has the file_ending '{file_ending}'", "start it with a dot"))
    raise_if_fatal(issues)
    return dataset_json


def _format_example(key: str) -> str:
    return f'write "{key}": {_EXAMPLE_VALUES[key]}'


def _check_required_keys(path: Path, dataset_json: DatasetJson) -> list[ValidationIssue]:
    issues = []
    for key, expected_type in _REQUIRED_TYPES.items():
        value = dataset_json.get(key)
        if isinstance(value, expected_type) and value:
            continue
        problem = f"has no valid '{key}'"
        if key == "channel_names" and "modality" in dataset_json:
            problem += " (`modality` was its name in nnU-Net v1)"
        issues.append(ValidationIssue(path, problem, _format_example(key)))
    return issues


def _check_channel_names(path: Path, channel_names: Json) -> list[ValidationIssue]:
    expected_keys = [str(index) for index in range(len(channel_names))]
    if list(channel_names) != expected_keys or not all(isinstance(name, str) for name in channel_names.values()):
        problem = "does not name its channels 0, 1, 2, ... in that order"
        return [ValidationIssue(path, problem, _format_example("channel_names"))]
    for name in channel_names.values():
        if is_ct(name) and name.casefold() != "ct":
            return [ValidationIssue(path, f"names a channel {name!r}, which nnU-Net normalises as MRI", 'write "CT"')]
    return []


def _check_labels(path: Path, dataset_json: DatasetJson) -> list[ValidationIssue]:
    labels = dataset_json["labels"]
    try:
        values = sorted({value for name in labels if name != "ignore" for value in _to_label_values(labels[name])})
    except (TypeError, ValueError, OverflowError):
        problem = "does not give each label's name a whole number; nnU-Net v1 had it the other way round"
        return [ValidationIssue(path, problem, _format_example("labels"))]
    if labels.get("background") not in (0, "0"):
        return [ValidationIssue(path, 'has no label "background" with the value 0', _format_example("labels"))]

    issues = []
    if values != list(range(len(values))) or len(values) < 2:
        fix = "number them 0, 1, 2, ... here and in the masks"
        issues.append(ValidationIssue(path, f"has the label values {values}", fix))
    expected_ignore_label = values[-1] + 1
    if labels.get("ignore", expected_ignore_label) != expected_ignore_label:
        fix = f"give it the value {expected_ignore_label}"
        issues.append(ValidationIssue(path, "has an ignore label that is not the highest", fix))
    classes = get_foreground_classes(dataset_json)
    if _contains_region(classes):
        order = dataset_json.get("regions_class_order")
        if not isinstance(order, list) or len(order) != len(classes) or not all(value in values for value in order):
            problem = "has regions but no valid 'regions_class_order'"
            issues.append(ValidationIssue(path, problem, "list one label value per region"))
    elif len(classes) != len(values) - 1:
        issues.append(ValidationIssue(path, "gives two labels the same value", "keep one of them"))
    return issues or _check_label_table(path, dataset_json)


def _check_label_table(path: Path, dataset_json: DatasetJson) -> list[ValidationIssue]:
    fix = f'write "{LABEL_TABLE_KEY}": {{"500": 1, "#ff0000": 2}}, from the values or colours of the masks to labels'
    try:
        table = get_declared_labels(dataset_json)
    except (TypeError, ValueError):
        return [ValidationIssue(path, f"has no valid '{LABEL_TABLE_KEY}'", fix)]
    labels = list(table.values or ())
    ignore_label = table.by_name.get("ignore")
    issues = []
    for code, label in table.label_by_code.items():
        if label not in labels:
            issues.append(ValidationIssue(path, f"maps a value to {label!r}, which is not in 'labels'", fix))
        elif code in labels and code != label and (code == 0 or ignore_label not in (code, label)):
            problem = f"maps the value {code} to the label {label}, so nnU-Net's own masks would be misread"
            issues.append(ValidationIssue(path, problem, f"give that class the label {code}"))
    return issues
