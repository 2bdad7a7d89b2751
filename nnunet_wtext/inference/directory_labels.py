"""Keep the masks of models with different classes in separate directories, since one record names their classes."""

from collections.abc import Collection
from pathlib import Path

from nnunet_wtext.datasets.dataset_json import DatasetJson
from nnunet_wtext.datasets.label_table import LABELS_SIDECAR, get_user_labels
from nnunet_wtext.errors import DataError, ValidationIssue, format_name_list
from nnunet_wtext.io.read import read_mask_source
from nnunet_wtext.utils.files import read_json


def check_directory_labels(directory: Path, dataset_json: DatasetJson, replaced_paths: Collection[Path]) -> None:
    """Raise if `directory` has masks with other classes than `dataset_json`, apart from `replaced_paths`."""
    if not (directory / LABELS_SIDECAR).is_file():
        return
    old_labels, new_labels = (
        {name: value for name, value in get_user_labels(content).items() if name != "ignore"}
        for content in (read_json(directory / LABELS_SIDECAR), dataset_json)
    )
    if old_labels == new_labels:
        return
    names = []
    for parent, directory_names, file_names in directory.walk():
        # A subdirectory with its own record is another output directory.
        directory_names[:] = [
            name for name in directory_names if name[0] != "." and not (parent / name / LABELS_SIDECAR).exists()
        ]
        paths = {parent / name for name in file_names}.difference(replaced_paths)
        names += [path.relative_to(directory).as_posix() for path in paths if read_mask_source(path) is not None]
    if names:
        problem = f"holds masks with the classes {old_labels}, and this model has {new_labels}"
        problem += f": {format_name_list(sorted(names), 5)}"
        fix = "choose another output directory, or predict all of those scans again with --overwrite"
        raise DataError(ValidationIssue(directory, problem, fix))
