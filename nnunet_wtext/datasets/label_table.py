"""Build the label table of a dataset, query it, and match the classes of two datasets or models."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from nnunet_wtext.datasets.dataset_json import (
    LABEL_KEYS,
    DatasetJson,
    get_declared_labels,
    get_foreground_classes,
    has_regions,
)
from nnunet_wtext.errors import WtextError
from nnunet_wtext.io.label_table import LABEL_TABLE_KEY
from nnunet_wtext.io.mask_codes import format_code, parse_code
from nnunet_wtext.io.masks import normalize_label_name, read_mask, supports_colors
from nnunet_wtext.io.write import write_scan
from nnunet_wtext.utils import files

LABELS_SIDECAR = ".labels.json"
"""In a directory of predictions: the `LABEL_KEYS` of the model's dataset.json."""
_GENERATED_NAME_PATTERN = r"foreground|label_\w+"


def parse_ignore_value(ignore_value: int | str | None) -> int | None:
    """Return the code of `ignore_value`, a non-zero integer or a colour such as "#ffffff"."""
    if ignore_value is None:
        return None
    with suppress(ValueError):
        if code := parse_code(ignore_value):
            return code
    raise WtextError(
        f"--ignore-value must be an integer or a colour such as '#ffffff', not {ignore_value!r}. "
        "It cannot be 0, which is the background."
    )


def build_label_entries(
    name_by_code: Mapping[int, str],
    ignore_code: int | None = None,
    background_code: int = 0,
    palette_indices: Mapping[int, int] | None = None,
) -> DatasetJson:
    """Return the "labels" entry of dataset.json and, if a code differs from its label, the label table.

    nnU-Net requires the labels 1 to N for N classes, and N + 1 for the ignore label. A code from 1 to N keeps its
    value, and the others fill the gaps. With `palette_indices`, the index of each code counts as its value.
    """
    if ignore_code is not None and ignore_code in name_by_code:
        raise WtextError(f"--ignore-value {ignore_code} is the value of the class '{name_by_code[ignore_code]}'.")
    class_labels = range(1, len(name_by_code) + 1)
    code_by_value = {palette_indices[code] if palette_indices else code: code for code in name_by_code}
    unused_labels = (label for label in class_labels if label not in code_by_value)
    label_by_code = {
        code: value if value in class_labels else next(unused_labels) for value, code in sorted(code_by_value.items())
    }
    labels = {name_by_code[code]: label for code, label in label_by_code.items()}
    labels = {"background": 0} | dict(sorted(labels.items(), key=lambda item: item[1]))
    label_by_code[background_code] = 0
    if ignore_code is not None:
        labels["ignore"] = label_by_code[ignore_code] = len(labels)
    table = {str(format_code(code)): label for code, label in label_by_code.items() if code != label}
    return {"labels": labels, LABEL_TABLE_KEY: table} if table else {"labels": labels}


def select_label_entries(dataset_json: DatasetJson) -> DatasetJson:
    """Return the entries of `dataset_json` that say what the values of a mask mean."""
    return {key: dataset_json[key] for key in LABEL_KEYS if key in dataset_json}


def write_labels_sidecar(directory: Path, dataset_json: DatasetJson) -> None:
    """Record the labels of the masks in `directory`, for `evaluate` and `compare`."""
    files.write_json(directory / LABELS_SIDECAR, select_label_entries(dataset_json))


def get_user_labels(dataset_json: DatasetJson) -> DatasetJson:
    """Return the "labels" of `dataset_json` with the user's values, or colours as "#rrggbb"."""
    table = get_declared_labels(dataset_json)
    return {
        name: [*map(table.get_user_value, value)] if isinstance(value, list) else table.get_user_value(int(value))
        for name, value in dataset_json["labels"].items()
    }


def get_class_names(dataset_json: DatasetJson) -> dict[int | str, str]:
    """Return the name of each class or region, by its entry in the `label` column of `evaluate`.

    nnU-Net's labels are keys too, since results that were stored without a label table have those.
    """
    classes = get_foreground_classes(dataset_json)
    if has_regions(dataset_json):
        return {name: name for name in classes}
    table = get_declared_labels(dataset_json)
    return {key: name for name, (label,) in classes.items() for key in (label, table.get_user_value(label))}


def match_labels_by_name(source: DatasetJson, target: DatasetJson) -> dict[int, int] | None:
    """Return the label in `target` of each label of `source`, or None if their classes have different names."""
    source_labels, target_labels = (
        {normalize_label_name(name): label for name, label in get_declared_labels(dataset_json).by_name.items()}
        for dataset_json in (source, target)
    )
    if source_labels.keys() - {"ignore"} != target_labels.keys() - {"ignore"}:
        return None
    return {label: target_labels.get(name, 0) for name, label in source_labels.items()}


def match_model_labels(model_json: DatasetJson, dataset_json: DatasetJson) -> dict[int, int]:
    """Return the dataset's label for each label of a model. Raises `WtextError` if their classes differ.

    Classes are matched by name. If import generated the names of either side, they are matched by the user's values.
    """
    if matches := match_labels_by_name(model_json, dataset_json):
        return matches
    model_labels, dataset_labels = map(_get_class_labels_by_value, (model_json, dataset_json))
    model_names, dataset_names = (list(get_foreground_classes(content)) for content in (model_json, dataset_json))
    if any(
        all(re.fullmatch(_GENERATED_NAME_PATTERN, name) for name in names) for names in (model_names, dataset_names)
    ):
        if len(model_labels) == len(dataset_labels) == 1:
            return {0: 0, 1: 1}
        if model_labels.keys() == dataset_labels.keys():
            return {0: 0} | {label: dataset_labels[value] for value, label in model_labels.items()}
    raise WtextError(
        f"The model's classes {model_names} are not the dataset's {dataset_names}. "
        "If they are the same structures, give them the model's names in the dataset's dataset.json."
    )


def map_labels(mask: np.ndarray, new_labels: dict[int, int]) -> np.ndarray:
    """Return `mask` with each label replaced by its entry in `new_labels`, or by 0 if it has none."""
    lookup = np.array([new_labels.get(label, 0) for label in range(int(mask.max()) + 1)])
    return lookup.astype(np.min_scalar_type(lookup.max()))[mask]


def translate_prediction(path: Path, model_json: DatasetJson, dataset_json: DatasetJson) -> None:
    """Rewrite the mask that a model predicted to `path` with the values that the dataset's user has for its classes."""
    mask = read_mask(path, labels=get_declared_labels(model_json), is_prediction=True)
    labels = map_labels(mask.voxels[0], match_model_labels(model_json, dataset_json))
    table = get_declared_labels(dataset_json)._replace(restores_codes=True)
    write_scan(path, table.encode_mask(labels, supports_colors=supports_colors(path)), mask.affine, mask.header)


def _get_class_labels_by_value(dataset_json: DatasetJson) -> dict[int, int]:
    table = get_declared_labels(dataset_json)._replace(restores_codes=True)
    labels = {label for labels in get_foreground_classes(dataset_json).values() for label in labels}
    return {table.get_code(label): label for label in labels}
