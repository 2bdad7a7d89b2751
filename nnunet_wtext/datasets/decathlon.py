"""Read a task in the format of the Medical Segmentation Decathlon."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from nnunet_wtext.datasets.cases import Case, list_scans, report_skipped_files
from nnunet_wtext.datasets.dataset_json import DATASET_JSON, DatasetJson, is_ct
from nnunet_wtext.datasets.groups import GROUPS_FILE
from nnunet_wtext.datasets.label_table import build_label_entries, parse_ignore_value
from nnunet_wtext.datasets.split_file import normalize_keys
from nnunet_wtext.errors import DataError, ValidationIssue, find_duplicates, raise_if_fatal
from nnunet_wtext.io.formats import PICTURE_ENDINGS, TIFF_ENDINGS, split_file_ending
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.utils.files import read_json


@dataclass(frozen=True)
class Task:
    """The cases and metadata of a source dataset, before it is imported."""

    name: str
    dataset_json: DatasetJson
    """nnU-Net's dataset.json, without the number of cases and the reader."""
    training: list[Case]
    test: list[Case]
    unlabeled: list[Case] = field(default_factory=list)
    warnings: list[ValidationIssue] = field(default_factory=list)
    inferred_notes: list[str] = field(default_factory=list)
    """What was inferred from the files, for the user to check."""
    split: Path | None = None
    """The split that came with the data, such as a directory with train.list. It applies unless another is given."""

    def report_unlisted_scans(self, used_paths: Collection[Path] = ()) -> list[ValidationIssue]:
        """Return warnings for the scans in the task's image directories that are in no case and not in `used_paths`."""
        cases = self.training + self.test + self.unlabeled
        listed_paths = set(used_paths) | {path.resolve() for case in cases for path in case.files}
        fix = "list them in dataset.json, or give them as --unlabeled, if they are to be used"
        issues = []
        for directory in dict.fromkeys(case.images[0].parent for case in cases):
            unlisted = [path for path in list_scans(directory).scans if path.resolve() not in listed_paths]
            issues += report_skipped_files(directory, unlisted, fix)
        return issues


def find_groups_tables(task_directory: Path, table_path: Path | None = None) -> list[Path]:
    """Return a list of at most one groups table: `table_path` if it is given, else the one in `task_directory`."""
    if table_path:
        return [Path(table_path)]
    tables = [path for path in sorted(task_directory.glob("*")) if path.name.lower() == GROUPS_FILE]
    return tables[:1]


def read_decathlon(directory: Path, ignore_value: int | str | None = None) -> Task:
    """Read and validate the Decathlon dataset.json in `directory`, and convert it to nnU-Net v2's format.

    `ignore_value` is the value of the voxels that are not annotated. It defaults to that of a label named "ignore".
    """
    path = directory / DATASET_JSON
    content = read_json(path)
    try:
        content = normalize_keys(content)
        channels = _parse_name_table(content["modality"])
        labels = _parse_name_table(content["labels"])
        training = [_parse_case(directory, entry) for entry in content["training"]]
        test = [_parse_case(directory, entry) for entry in content.get("test") or []]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        fix = 'it needs "modality" and "labels" as {"0": "name", ...}, and "training" as [{"image": ..., "label": ...}]'
        raise DataError(ValidationIssue(path, f"is not a Decathlon dataset.json ({error!r})", fix)) from error
    ignore_code = parse_ignore_value(ignore_value)
    if ignore_code is None:
        ignore_code = next((value for value, name in labels.items() if value and name == "ignore"), None)
    labels = {value: name for value, name in labels.items() if value not in (0, ignore_code)}
    training = [case for case in training if not case.name.startswith(".")]
    test = [case for case in test if not case.name.startswith(".")]
    raise_if_fatal(_check_name_tables(path, channels, labels) + _check_cases(path, training, test))

    channel_names = ["CT" if is_ct(name) else name for _, name in sorted(channels.items())]
    if len(channel_names) == 1 and training and is_color_image(training[0].images[0]):
        channel_names = ["red", "green", "blue"]
    are_pictures = training and all(split_file_ending(case.images[0])[1] in PICTURE_ENDINGS for case in training)
    dataset_json: DatasetJson = {
        "channel_names": {str(index): name for index, name in enumerate(channel_names)},
        **build_label_entries(labels, ignore_code),
        "file_ending": ".png" if are_pictures else ".nii.gz",
        **{key: content[key] for key in ("name", "description", "reference", "licence") if key in content},
    }
    return Task(name=get_task_name(directory), dataset_json=dataset_json, training=training, test=test)


def _parse_name_table(table: dict[str, str]) -> dict[int, str]:
    return {int(number): " ".join(name.split()) for number, name in table.items()}


def _parse_case(directory: Path, entry: str | dict[str, str]) -> Case:
    entry = normalize_keys(entry) if isinstance(entry, dict) else {"image": entry}
    paths = {key: directory / entry[key].strip().replace("\\", "/") for key in ("image", "label") if key in entry}
    return Case(name=split_file_ending(paths["image"])[0], images=(paths["image"],), mask=paths.get("label"))


def _check_name_tables(path: Path, channels: dict[int, str], labels: dict[int, str]) -> list[ValidationIssue]:
    issues = []
    if not channels or sorted(channels) != list(range(len(channels))):
        fix = "number them 0, 1, 2, ... as nnU-Net requires"
        issues.append(ValidationIssue(path, f"numbers its modalities {sorted(channels)}", fix))
    if not 0 < len(labels) <= 255:
        issues.append(ValidationIssue(path, f"has {len(labels)} foreground labels", "declare 1 to 255"))
    elif min(labels) < 0 or max(labels) >= 2**16:
        issues.append(ValidationIssue(path, f"numbers its labels {sorted(labels)}", "use values from 0 to 65535"))
    for name in find_duplicates(["background", "ignore", *labels.values()]):
        issues.append(ValidationIssue(path, f"lists the label '{name}' twice", "keep one"))
    return issues


def _check_cases(path: Path, training: list[Case], test: list[Case]) -> list[ValidationIssue]:
    issues = []
    for name in find_duplicates(case.name for case in training + test):
        issues.append(ValidationIssue(path, f"lists the case '{name}' twice", "keep one"))
    for case in training:
        if not case.mask:
            issues.append(ValidationIssue(path, f"gives '{case.name}' no label", "list it under --unlabeled"))
    return issues


def get_task_name(directory: Path) -> str:
    """Return the letters and digits of the name of `directory`, without a prefix such as "Task04_"."""
    name = re.sub(r"^(Task|Dataset)\d+_", "", directory.resolve().name)
    return re.sub(r"[^A-Za-z0-9]", "", name) or "Task"


def is_color_image(path: Path) -> bool:
    """Return whether `path` is an RGB or RGBA picture or TIFF whose color channels differ."""
    with suppress(DataError):  # the import reports an unreadable file
        if split_file_ending(path)[1] in PICTURE_ENDINGS + TIFF_ENDINGS:
            voxels = read_scan(path).voxels
            return len(voxels) in (3, 4) and bool((voxels[1:3] != voxels[0]).any())
    return False
