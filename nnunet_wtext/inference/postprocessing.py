"""The post-processing that `nnUNetv2_find_best_configuration` chose, read from its JSON and never from its pickle."""

from collections.abc import Sequence
from pathlib import Path

import cc3d
import numpy as np

from nnunet_wtext.errors import DataError, ValidationIssue
from nnunet_wtext.io.scan import compute_bounding_box
from nnunet_wtext.utils import files
from nnunet_wtext.utils.files import Json

POSTPROCESSING_FILE = "postprocessing.json"
_LARGEST_COMPONENT_FUNCTION = "remove_all_but_largest_component_from_segmentation"
PostprocessingSteps = list[list[int]]
"""For each step, the labels of whose union only the largest connected component is kept."""


def read_postprocessing_steps(model_directory: Path, folds: Sequence[str]) -> PostprocessingSteps:
    """Read the steps of an export, else those chosen on `folds`, else those chosen on the most folds."""
    crossval_paths = model_directory.glob(f"crossval_results_folds_*/{POSTPROCESSING_FILE}")
    candidates = [
        model_directory / POSTPROCESSING_FILE,
        model_directory / f"crossval_results_folds_{'_'.join(folds)}" / POSTPROCESSING_FILE,
        *sorted(crossval_paths, key=lambda path: -len(path.parent.name)),
    ]
    path = next(filter(Path.is_file, candidates), None)
    if path is None:
        return []
    content = files.read_json(path)
    try:
        if set(content["postprocessing_fns"]) - {_LARGEST_COMPONENT_FUNCTION}:
            raise ValueError(content["postprocessing_fns"])
        return [_flatten_labels(kwargs["labels_or_regions"]) for kwargs in content["postprocessing_kwargs"]]
    except (KeyError, TypeError, ValueError) as error:
        problem = f"names an unsupported post-processing ({error}), expected {_LARGEST_COMPONENT_FUNCTION}"
        fix = "move the file, and apply that post-processing to the masks afterwards"
        raise DataError(ValidationIssue(path, problem, fix)) from error


def _flatten_labels(labels: int | list) -> list[int]:
    if not isinstance(labels, list):
        return [int(labels)]
    return [value for item in labels for value in _flatten_labels(item)]


def serialize_postprocessing_steps(steps: PostprocessingSteps) -> Json:
    """Return `steps` in the format of nnU-Net's postprocessing.json."""
    return {
        "postprocessing_fns": [_LARGEST_COMPONENT_FUNCTION] * len(steps),
        "postprocessing_kwargs": [{"labels_or_regions": labels} for labels in steps],
    }


def select_labels(mask: np.ndarray, label_values: Sequence[int]) -> np.ndarray:
    """Return a boolean array that is true where the uint8 or uint16 `mask` has one of `label_values`."""
    if len(label_values) == 1:
        return mask == label_values[0]
    lookup_table = np.isin(np.arange(2**16), label_values)
    return lookup_table[mask]


def keep_largest_component(mask: np.ndarray, label_values: Sequence[int]) -> None:
    """Zero all but the largest connected component of the union of `label_values`, in place.

    As in nnU-Net, the connectivity is 26, and components that tie for the largest size are all kept.
    """
    foreground = select_labels(mask, label_values)
    bbox = compute_bounding_box(foreground)
    component_ids = cc3d.connected_components(np.ascontiguousarray(foreground[bbox]), connectivity=26)
    sizes = cc3d.statistics(component_ids)["voxel_counts"]
    sizes[0] = 0  # the background
    is_removed = (sizes < sizes.max()) & (sizes > 0)
    mask[bbox][is_removed[component_ids]] = 0
