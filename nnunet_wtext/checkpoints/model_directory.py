"""The files beside a model's fold directories, which all its folds share."""

from pathlib import Path

from nnunet_wtext.checkpoints.paths import list_checkpoints
from nnunet_wtext.checkpoints.schema import Checkpoint, get_provenance
from nnunet_wtext.datasets.dataset_json import DATASET_JSON
from nnunet_wtext.datasets.layout import FINGERPRINT_FILE, Dataset
from nnunet_wtext.datasets.leakage import infer_runs
from nnunet_wtext.datasets.provenance import TrainingProvenance
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.utils import files
from nnunet_wtext.utils.files import Json

PLANS_FILE = "plans.json"


def write_model_metadata(model_directory: Path, plan: Plan) -> None:
    """Write the plans and dataset.json, from which nnU-Net's predictor builds the network, and the fingerprint."""
    files.write_json(model_directory / PLANS_FILE, plan.to_json())
    files.write_json(model_directory / DATASET_JSON, plan.description)
    files.copy_file(Dataset(plan.dataset_name).preprocessed / FINGERPRINT_FILE, model_directory / FINGERPRINT_FILE)


def load_saved_plans(model_directory: Path) -> Json | None:
    """Return the model's plans, or None until one of its folds has a checkpoint."""
    plans_path = model_directory / PLANS_FILE
    if plans_path.is_file() and any(map(list_checkpoints, model_directory.glob("fold_*"))):
        return files.read_json(plans_path)
    return None


def resolve_provenance(checkpoint: Checkpoint, path: Path) -> list[TrainingProvenance]:
    """Return the recorded runs behind the `checkpoint` at `path`, else infer them from its fold and its dataset."""
    if runs := get_provenance(checkpoint):
        return runs
    fold_directory = path.resolve().parent
    arguments = checkpoint.get("init_args", {})
    plans = arguments.get("plans")
    if not plans and (fold_directory.parent / PLANS_FILE).is_file():  # an export's checkpoint has no plans
        plans = files.read_json(fold_directory.parent / PLANS_FILE)
    if not plans:
        return []
    return infer_runs(plans["dataset_name"], str(arguments.get("fold", fold_directory.name.removeprefix("fold_"))))
