"""`nnUNetv2_train` on several CPU processes, through nnU-Net's own launcher, which requires CUDA and NCCL.

Run this file in place of that command, with `-num_gpus` or under torchrun. Importing it applies the patches.
"""

import os
from pathlib import Path

import torch
from nnunetv2.run import load_pretrained_weights, run_training
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import distributed

from nnunet_wtext.integration import compat

init_process_group = distributed.init_process_group
get_trainer_from_args = run_training.get_trainer_from_args
init_trainer = nnUNetTrainer.__init__


def get_cpu_trainer(*arguments, device=None):
    """Return the trainer. It touches the file STEP_MARKER after each step, if that variable is set."""
    trainer = get_trainer_from_args(*arguments, device=torch.device("cpu"))
    train_step = trainer.train_step

    def train_and_mark_step(batch):
        train_step(batch)
        Path(os.environ["STEP_MARKER"]).touch()

    if "STEP_MARKER" in os.environ:
        trainer.train_step = train_and_mark_step
    return trainer


def init_as_cuda_trainer(self, plans, configuration, fold, dataset_json, device):
    """Initialize nnU-Net's trainer with the CUDA device that it requires under DDP."""
    init_trainer(self, plans, configuration, fold, dataset_json, torch.device("cuda"))


os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
distributed.init_process_group = lambda backend, device_id=None, **options: init_process_group("gloo", **options)
torch.cuda.set_device = lambda device: None
run_training.get_trainer_from_args = get_cpu_trainer
nnUNetTrainer.__init__ = init_as_cuda_trainer
if compat.IS_NNUNET_2_9:
    load_weights = load_pretrained_weights.load_network_weights
    load_pretrained_weights.load_network_weights = lambda path, map_location: load_weights(path)

if __name__ == "__main__":
    run_training.run_training_entry()
