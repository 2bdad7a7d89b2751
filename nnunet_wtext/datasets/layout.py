"""The directories and files of an nnU-Net dataset."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from nnunet_wtext.datasets import transaction
from nnunet_wtext.datasets.cases import Case
from nnunet_wtext.datasets.dataset_json import DATASET_JSON, DatasetJson
from nnunet_wtext.datasets.groups import GROUPS_FILE
from nnunet_wtext.errors import WtextError
from nnunet_wtext.utils.files import read_json

IMAGES_TR = "imagesTr"
IMAGES_UNLABELED = "imagesUnlabeled"
IMAGES_TS = "imagesTs"
REFERENCE_DIRECTORY = "gt_segmentations"
"""nnU-Net's copy of the masks, in a preprocessed dataset."""
FINGERPRINT_FILE = "dataset_fingerprint.json"
_ROOT_VARIABLES = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")


def get_nnunet_root(variable: str) -> Path:
    """Return the directory in one of nnU-Net's environment variables, such as "nnUNet_raw"."""
    if not os.environ.get(variable):
        raise WtextError(f"{variable} is not set. nnU-Net needs it: export {variable}=/some/directory")
    return Path(os.environ[variable])


def get_root_variables(directory: Path) -> dict[str, str]:
    """Return values for nnU-Net's three environment variables that keep all data under `directory`."""
    return {variable: str(directory.resolve() / variable) for variable in _ROOT_VARIABLES}


def find_dataset_directories(dataset_id: int) -> list[Path]:
    """Return the raw, preprocessed and results directories that exist for `dataset_id`."""
    roots = [get_nnunet_root(variable) for variable in _ROOT_VARIABLES if os.environ.get(variable)]
    return [directory for root in roots for directory in sorted(root.glob(f"Dataset{dataset_id:03d}_*"))]


@dataclass(frozen=True)
class Dataset:
    """The paths of the nnU-Net dataset with a name such as "Dataset004_Hippocampus"."""

    name: str

    @classmethod
    def find(cls, id_or_name: int | str) -> "Dataset":
        """Find an existing dataset by its ID, and complete any interrupted change to it."""
        match = re.fullmatch(r"(?:Dataset)?(\d+)(_.*)?", str(id_or_name))
        directories = find_dataset_directories(int(match[1])) if match else []
        names = sorted({directory.name for directory in directories})
        if len(names) > 1:
            raise WtextError(f"{' and '.join(names)} share an ID. Give one of them another number.")
        if not names:
            raise WtextError(
                f"There is no dataset {id_or_name} under nnUNet_raw or nnUNet_preprocessed. "
                "Check those variables, or make it with `wtext import`."
            )
        dataset = cls(names[0])
        dataset.recover_transaction()
        return dataset

    def recover_transaction(self) -> None:
        """Complete the changes of a `wtext add` that was killed."""
        if self.has_raw:
            transaction.recover_transaction(self.raw)

    @property
    def number(self) -> int:
        """nnU-Net's dataset ID."""
        return int(self.name.removeprefix("Dataset").partition("_")[0])

    @property
    def raw(self) -> Path:
        """The dataset's directory under nnUNet_raw."""
        return get_nnunet_root("nnUNet_raw") / self.name

    @property
    def has_raw(self) -> bool:
        """Whether the raw directory exists on this machine."""
        return bool(os.environ.get("nnUNet_raw")) and self.raw.is_dir()

    @property
    def preprocessed(self) -> Path:
        """The dataset's directory under nnUNet_preprocessed."""
        return get_nnunet_root("nnUNet_preprocessed") / self.name

    def get_plans_file(self, plans_name: str) -> Path:
        """Return the path of a plans file, which must exist."""
        path = self.preprocessed / f"{plans_name}.json"
        if not path.is_file():
            raise WtextError(f"{path} does not exist. Run: nnUNetv2_plan_and_preprocess -d {self.number}")
        return path

    def find_groups_tables(self) -> list[Path]:
        """Return a list of the raw groups table, or an empty list if there is none."""
        path = self.raw / GROUPS_FILE
        return [path] if path.is_file() else []

    def list_labeled_cases(self, dataset_json: DatasetJson | None = None) -> list[Case]:
        """Return the raw labeled cases. `dataset_json` defaults to the one in the raw directory."""
        return find_labeled_cases(self.raw, dataset_json or read_json(self.raw / DATASET_JSON))


def find_labeled_cases(raw_directory: Path, dataset_json: DatasetJson) -> list[Case]:
    """Find the labeled cases as nnU-Net does: under the key "dataset" of `dataset_json`, or else in imagesTr."""
    if dataset_json.get("dataset"):
        cases = []
        for name, entry in dataset_json["dataset"].items():
            images = tuple(raw_directory / os.path.expandvars(image) for image in entry["images"])
            cases.append(Case(name, images, mask=raw_directory / os.path.expandvars(entry["label"])))
        return cases
    file_ending = dataset_json["file_ending"]
    images_by_name: dict[str, list[Path]] = {}
    for path in sorted((raw_directory / IMAGES_TR).glob("[!.]*")):
        match = re.fullmatch(rf"(.+)_\d{{4}}{re.escape(file_ending)}", path.name)
        if match:
            images_by_name.setdefault(match[1], []).append(path)
    return [
        Case(name, tuple(paths), mask=raw_directory / "labelsTr" / f"{name}{file_ending}")
        for name, paths in images_by_name.items()
    ]


def make_new_dataset(dataset_id: int, name: str) -> Dataset:
    """Return the `Dataset` for a valid and unused `dataset_id`. No directory is created."""
    if not 0 < dataset_id < 1000:
        raise WtextError(f"--id {dataset_id} is out of range. nnU-Net takes 1 to 999.")
    existing = find_dataset_directories(dataset_id)
    if existing:
        raise WtextError(f"ID {dataset_id} is taken by {existing[0]}. Choose another --id, or remove that directory.")
    return Dataset(f"Dataset{dataset_id:03d}_{name}")
