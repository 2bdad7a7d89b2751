"""Read a task from a Decathlon directory, a raw nnU-Net dataset, or a directory with images/ and masks/."""

from collections.abc import Sequence
from pathlib import Path

from nnunet_wtext.datasets.cases import find_cases
from nnunet_wtext.datasets.dataset_json import DATASET_JSON, get_num_channels, read_dataset_json
from nnunet_wtext.datasets.decathlon import Task, get_task_name, read_decathlon
from nnunet_wtext.datasets.layout import IMAGES_UNLABELED, find_labeled_cases
from nnunet_wtext.errors import WtextError
from nnunet_wtext.preprocessing.directory_importer import read_task_from_directories
from nnunet_wtext.preprocessing.published_layouts import check_spacing_is_unset, read_published_task
from nnunet_wtext.utils.files import read_json


def is_nnunet_dataset(directory: Path) -> bool:
    """Return whether `directory` has a dataset.json in nnU-Net v2's format."""
    path = directory / DATASET_JSON
    if not path.is_file():
        return False
    content = read_json(path)
    return isinstance(content, dict) and "channel_names" in content


def read_task(
    directory: Path,
    *,
    split: Path | None = None,
    spacing: Sequence[float] = (),
    ignore_value: int | str | None = None,
) -> Task:
    """Detect the layout of `directory` and read it as a task. See `import_task` for the other parameters."""
    entries = {path.name.lower(): path for path in directory.glob("*")}
    image_directory = entries.get("images")
    mask_directory = entries.get("masks") or entries.get("labels")
    if DATASET_JSON not in entries:
        if image_directory and mask_directory:
            return read_directories(image_directory, mask_directory, spacing=spacing, ignore_value=ignore_value)
        if task := read_published_task(directory, split=split, spacing=spacing):
            _check_ignore_value_is_unset(directory, ignore_value)
            return task
    check_spacing_is_unset(directory, spacing)
    if is_nnunet_dataset(directory):
        _check_ignore_value_is_unset(directory, ignore_value)
        return _read_nnunet_dataset(directory)
    return read_decathlon(directory, ignore_value)


def read_directories(
    image_directory: Path,
    mask_directory: Path,
    *,
    split: Path | None = None,
    spacing: Sequence[float] = (),
    modality: Sequence[str] = (),
    labels: Sequence[str] = (),
    ignore_value: int | str | None = None,
) -> Task:
    """Read directories of scans and masks, or one with a published layout. See `import_folders` for the parameters."""
    if image_directory.resolve() == mask_directory.resolve():
        task = read_published_task(image_directory, split=split, spacing=spacing, modality=modality, labels=labels)
        if task:
            _check_ignore_value_is_unset(image_directory, ignore_value)
            return task
    check_spacing_is_unset(image_directory, spacing)
    return read_task_from_directories(
        image_directory, mask_directory, modality=modality, labels=labels, ignore_value=ignore_value
    )


def _check_ignore_value_is_unset(directory: Path, ignore_value: int | str | None) -> None:
    if ignore_value is not None:
        raise WtextError(
            f"--ignore-value {ignore_value} does not apply to {directory}, whose layout gives its labels. "
            f'Omit it, and declare "ignore" under "labels" in the dataset\'s {DATASET_JSON}.'
        )


def _read_nnunet_dataset(directory: Path) -> Task:
    dataset_json = read_dataset_json(directory / DATASET_JSON)
    unlabeled_cases, warnings = find_cases(
        directory / IMAGES_UNLABELED, get_num_channels(dataset_json), dataset_json["file_ending"]
    )
    return Task(
        name=get_task_name(directory),
        dataset_json={key: value for key, value in dataset_json.items() if key not in ("dataset", "numTraining")},
        training=find_labeled_cases(directory, dataset_json),
        test=[],
        unlabeled=unlabeled_cases,
        warnings=warnings,
    )
