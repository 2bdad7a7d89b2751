"""Training on two torchrun nodes, which are two CPU processes on this machine."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nnunet_wtext.integration import compat
from nnunet_wtext.preprocessing.configure import configure
from nnunet_wtext.utils import files
from tests.helpers import TINY_OPTIONS, get_executable, have_equal_weights, read_voxels, run_command

TESTS_DIRECTORY = Path(__file__).parents[1]
NODE_SCRIPT = """
import sys, signal, torch
from nnunetv2.run.run_training import maybe_load_checkpoint

output_directory, tests_directory = sys.argv[1:]
sys.path.append(tests_directory)
from cpu_ranks import get_cpu_trainer

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
for kind in ("WTBCP", "PatchFree"):
    for resume in (False, True):
        trainer = get_cpu_trainer("1", "t", 0, "nnUNetTrainer" + kind, "nnUNetPlans", resume)
        maybe_load_checkpoint(trainer, resume, validation_only=False)
        assert trainer.step == (3 if resume else 0)
        assert trainer.distributed_context.world_size == 2
        assert trainer.distributed_context.rank == rank

        def train_and_signal(batch, original_train_step=trainer.train_step):
            original_train_step(batch)
            if trainer.step == 3 and rank == 1:
                signal.raise_signal(signal.SIGTERM)

        trainer.train_step = train_and_signal
        try:
            trainer.run_training()
        except SystemExit:
            assert not resume
    trainer.perform_actual_validation()
    network = trainer.teacher.network if kind == "WTBCP" else trainer.model
    torch.save(network.state_dict(), f"{output_directory}/{kind}{rank}.pt")
torch.distributed.destroy_process_group()
"""
BASELINE_SCRIPT = """
import sys, torch

output_directory, tests_directory = sys.argv[1:]
sys.path.append(tests_directory)
from cpu_ranks import get_cpu_trainer

torch.distributed.init_process_group("gloo")
results = {}
for kind in ("MeanTeacher", "CPS", "UniMatch"):
    trainer = get_cpu_trainer("1", "t", 0, "nnUNetTrainer" + kind)
    trainer.save_progress = lambda: None
    trainer.run_training()
    assert trainer.distributed_context.world_size == 2
    assert trainer.batch_size == 1
    results[kind] = [model.state_dict() for model in (*trainer.trained_models, trainer.teacher.network)]
torch.save(results, f"{output_directory}/rank{torch.distributed.get_rank()}.pt")
torch.distributed.destroy_process_group()
"""


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_on_two_nodes(*arguments):
    launcher = [
        get_executable("torchrun"),
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_port()}",
    ]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    nodes = [subprocess.Popen([*launcher, f"--node-rank={rank}", *map(str, arguments)], env=env) for rank in (0, 1)]
    try:
        assert [node.wait(timeout=400) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()


def enable_batch_dice(dataset):
    plans_path = dataset.get_plans_file("nnUNetPlans")
    plans = files.read_json(plans_path)
    plans["configurations"]["3d_fullres"]["batch_dice"] = True
    files.write_json(plans_path, plans)


def test_baselines_end_with_equal_weights_on_two_ranks(dataset, tmp_path):
    enable_batch_dice(dataset)
    configure(1, "t", TINY_OPTIONS | {"batch_size": 2, "epochs": 1, "steps_per_epoch": 6})
    script_path = tmp_path / "node.py"
    script_path.write_text(BASELINE_SCRIPT)

    run_on_two_nodes(script_path, tmp_path, TESTS_DIRECTORY)

    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert {kind: len(networks) for kind, networks in first.items()} == {"MeanTeacher": 2, "CPS": 3, "UniMatch": 2}
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_two_nodes_stop_resume_and_end_with_equal_weights(dataset, tmp_path, roots):
    enable_batch_dice(dataset)
    configure(1, "t", TINY_OPTIONS | {"test_mirroring": False})
    script_path = tmp_path / "node.py"
    script_path.write_text(NODE_SCRIPT)

    run_on_two_nodes(script_path, tmp_path, TESTS_DIRECTORY)

    for kind in ("WTBCP", "PatchFree"):
        assert have_equal_weights(torch.load(tmp_path / f"{kind}0.pt"), torch.load(tmp_path / f"{kind}1.pt"))
        flags = f"-d 1 -c t -f 0 -tr nnUNetTrainer{kind} -device cpu -npp 0 -nps 0".split()
        run_command("nnUNetv2_predict", "-i", dataset.raw / "imagesTs", "-o", tmp_path / kind, *flags)
        assert read_voxels(tmp_path / kind / "phantom_007.nii.gz").ndim == 3


@pytest.mark.end_to_end
def test_nnunet_command_trains_on_two_nodes_and_writes_one_log(dataset, roots):
    configure(1, "t", TINY_OPTIONS | {"test_mirroring": False})
    arguments = [1, "t", 1, "-tr", "nnUNetTrainerWTBCP"]
    if compat.IS_NNUNET_2_9:
        run_on_two_nodes(TESTS_DIRECTORY / "cpu_ranks.py", *arguments)
    else:
        run_on_two_nodes("--no-python", get_executable("nnUNetv2_train"), *arguments, "-device", "cpu")
    (log_path,) = roots.rglob("training_log*")
    assert log_path.read_text().count("Mean Validation Dice") == 1
