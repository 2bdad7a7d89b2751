"""Run a trainer's first-use preprocessing ahead of training."""

import tempfile
from pathlib import Path

import torch

from nnunet_wtext.datasets.dataset_json import DATASET_JSON
from nnunet_wtext.datasets.layout import Dataset
from nnunet_wtext.integration import registry
from nnunet_wtext.trainers.adapter import WtextTrainer
from nnunet_wtext.trainers.semi_supervised import SemiSupervisedTrainer
from nnunet_wtext.trainers.supervised import nnUNetTrainerSupervised
from nnunet_wtext.utils.files import read_json
from nnunet_wtext.utils.logs import redirect_logs
from nnunet_wtext.utils.runtime import override_environment


def prepare(
    id_or_name: int | str, configuration: str, trainer: str = "nnUNetTrainerWTBCP", *, plans_name: str = "nnUNetPlans"
) -> Path:
    """Write the split and the preprocessed cases that `trainer` would write on first use.

    `trainer` names any trainer class that nnU-Net can find.

    Returns:
        The dataset's preprocessed directory. Training then needs no other directory.
    """
    trainer_class = registry.find_trainer_class(trainer)
    if not issubclass(trainer_class, WtextTrainer):
        trainer_class = nnUNetTrainerSupervised  # it needs the same files, and splits by patient
    dataset = Dataset.find(id_or_name)
    plans = read_json(dataset.get_plans_file(plans_name))
    dataset_json = read_json(dataset.preprocessed / DATASET_JSON)
    with tempfile.TemporaryDirectory() as results_directory, override_environment(nnUNet_results=results_directory):
        instance = trainer_class(plans, configuration, fold=0, dataset_json=dataset_json, device=torch.device("cpu"))
        with redirect_logs(instance.print_to_log_file):
            instance.prepare_labeled_cases()
            instance.do_split()
            if isinstance(instance, SemiSupervisedTrainer):
                instance.prepare_unlabeled_cases()
    return dataset.preprocessed
