"""Load the file of `-pretrained_weights`, and check that it was not trained on the fold's validation patients."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from nnunet_wtext.checkpoints.loading import load_checkpoint
from nnunet_wtext.checkpoints.model_directory import resolve_provenance
from nnunet_wtext.datasets.case_index import CaseIndex
from nnunet_wtext.datasets.leakage import find_leaked_cases
from nnunet_wtext.datasets.provenance import TRAINING_ONLY_KEY, TrainingProvenance
from nnunet_wtext.errors import DataError, ValidationIssue, format_name_list
from nnunet_wtext.utils.files import Json

OPTIONAL_MODULES = ("sides",)
"""The children of a network that the file may lack."""


def infer_network_options(path: Path, num_input_channels: int) -> Json:
    """Return the options `stem` and `branches` that match the network in the checkpoint at `path`."""
    weights = load_checkpoint(path)["network_weights"]
    first_kernel = next((tensor for tensor in weights.values() if tensor.ndim > 3), None)
    has_haar_stem = first_kernel is not None and first_kernel.shape[1] > num_input_channels
    branches = []
    for branch in ("lf", "hf"):
        if any(key.startswith(f"sides.{branch}.") for key in weights):
            branches.append(branch)
    return {"stem": "haar" if has_haar_stem else "plain", "branches": branches}


def load_pretrained_weights(path: Path, network: nn.Module) -> tuple[nn.Module, list[TrainingProvenance]]:
    """Load all weights but the output layers into `network`, as nnU-Net does.

    Returns:
        The children of `network` that the checkpoint holds, and the runs that led to its weights.
    """
    checkpoint = load_checkpoint(path)
    weights = checkpoint["network_weights"]
    matching_weights = {}
    missing_keys = []
    for key, tensor in network.state_dict().items():
        if ".seg_layers." in key:
            continue
        if key in weights and weights[key].shape == tensor.shape:
            matching_weights[key] = weights[key]
        else:
            missing_keys.append(key)

    required_keys = [key for key in missing_keys if _get_child_name(key) not in OPTIONAL_MODULES]
    if required_keys:
        problem = f"is of another network: missing keys or mismatched shapes: {format_name_list(required_keys, 2)}"
        raise DataError(ValidationIssue(path, problem, "train with the plans, configuration and options that made it"))
    network.load_state_dict(matching_weights, strict=False)

    missing_children = {_get_child_name(key) for key in missing_keys}
    loaded_children = {name: child for name, child in network.named_children() if name not in missing_children}
    return nn.ModuleDict(loaded_children), resolve_provenance(checkpoint, path)


def check_validation_leakage(
    path: Path, provenance: Sequence[TrainingProvenance], held_out_names: Sequence[str], case_index: CaseIndex
) -> None:
    """Raise if a run in the `provenance` of the checkpoint at `path` has seen the patient of a held-out case."""
    if leaked_names := find_leaked_cases(provenance, held_out_names, case_index):
        names = format_name_list(leaked_names, 5)
        problem = f"was trained on the patients of {names}, labelled or not, on which this fold validates"
        fix = (
            "start from the earlier model of this same fold, or from no weights; train the fold `all`; or, if they "
            f'were labelled since, list them under "{TRAINING_ONLY_KEY}" in dataset.json, as `wtext add` does'
        )
        raise DataError(ValidationIssue(path, problem, fix))


def _get_child_name(state_dict_key: str) -> str:
    return state_dict_key.partition(".")[0]
