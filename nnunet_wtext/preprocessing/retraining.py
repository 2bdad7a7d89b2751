"""Build the commands that train on a dataset after labels were added."""

import os
import shlex
from pathlib import Path

from nnunet_wtext.checkpoints.loading import load_checkpoint
from nnunet_wtext.checkpoints.model_directory import resolve_provenance
from nnunet_wtext.checkpoints.names import FINAL
from nnunet_wtext.checkpoints.paths import find_checkpoint
from nnunet_wtext.checkpoints.schema import get_training_state
from nnunet_wtext.datasets.case_index import CaseIndex, resolve_folds
from nnunet_wtext.datasets.dataset_json import DATASET_JSON
from nnunet_wtext.datasets.layout import Dataset, get_nnunet_root
from nnunet_wtext.datasets.leakage import find_leaked_cases, list_split_directories
from nnunet_wtext.datasets.provenance import list_held_out_cases
from nnunet_wtext.utils.files import read_json


def get_retraining_commands(dataset: Dataset) -> list[str]:
    """Return the shell commands that fine-tune each fold of the newest model of `dataset`, or that train a first one.

    Semi-supervised models take precedence. The model's configuration is copied under a new name, since its folds
    cannot change. A fold whose earlier model has seen its validation patients starts from no weights.
    """
    dataset_id = str(dataset.number)
    checkpoints = _find_final_checkpoints(dataset)
    if not checkpoints:
        commands = []
        is_planned = os.environ.get("nnUNet_preprocessed") and any(dataset.preprocessed.glob("*Plans*.json"))
        if not is_planned:
            commands.append(f"nnUNetv2_plan_and_preprocess -d {dataset_id}")
        commands.append(f"nnUNetv2_train {dataset_id} 3d_fullres 0 -tr nnUNetTrainerWTBCP")
        return commands

    newest_by_model = {path.parents[1]: path for path in sorted(checkpoints, key=os.path.getmtime)}
    newest_checkpoint = max(
        newest_by_model.values(), key=lambda path: (_is_semi_supervised(path), path.stat().st_mtime)
    )
    model_directory = newest_checkpoint.parents[1]
    trainer_name, plans_name, old_configuration = model_directory.name.split("__", 2)
    new_configuration = _find_unused_configuration_name(dataset, plans_name)
    plans_arguments = [] if plans_name == "nnUNetPlans" else ["-p", plans_name]
    commands = [
        shlex.join(["wtext", "configure", dataset_id, new_configuration, "--from", old_configuration, *plans_arguments])
    ]
    case_index = CaseIndex.from_dataset(dataset, read_json(dataset.preprocessed / DATASET_JSON))
    labeled_names = [case.name for case in dataset.list_labeled_cases()]
    folds, _ = resolve_folds(list_split_directories(dataset), labeled_names, case_index.patients)
    held_out_cases = {str(index): list_held_out_cases(fold) for index, fold in enumerate(folds)}
    for path in sorted(path for path in checkpoints if path.parents[1] == model_directory):
        fold = path.parent.name.removeprefix("fold_")
        command = ["nnUNetv2_train", dataset_id, new_configuration, fold, "-tr", trainer_name, *plans_arguments]
        debug_path = path.with_name("debug.json")
        if debug_path.is_file() and read_json(debug_path).get("device") == "cpu":
            command += ["-device", "cpu"]
        runs = resolve_provenance(load_checkpoint(path), path)
        if not find_leaked_cases(runs, held_out_cases.get(fold, []), case_index):
            command += ["-pretrained_weights", str(path)]
        commands.append(shlex.join(command))
    return commands


def _is_semi_supervised(checkpoint_path: Path) -> bool:
    return "phase" in get_training_state(load_checkpoint(checkpoint_path))


def _find_final_checkpoints(dataset: Dataset) -> list[Path]:
    if not os.environ.get("nnUNet_results"):
        return []
    results_directory = get_nnunet_root("nnUNet_results") / dataset.name
    paths = [find_checkpoint(directory / FINAL) for directory in results_directory.glob("*__*__*/fold_*")]
    return [path for path in paths if path]


def _find_unused_configuration_name(dataset: Dataset, plans_name: str) -> str:
    """Return the first of round2, round3, ... that is not in the plans."""
    configurations = read_json(dataset.get_plans_file(plans_name))["configurations"]
    round_number = 2
    while f"round{round_number}" in configurations:
        round_number += 1
    return f"round{round_number}"
