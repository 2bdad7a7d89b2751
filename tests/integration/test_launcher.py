"""A scheduler's signals, sent to the launcher of a distributed training."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from nnunet_wtext.checkpoints.loading import load_checkpoint
from nnunet_wtext.checkpoints.schema import get_training_state
from nnunet_wtext.preprocessing.configure import configure
from tests.helpers import FINAL_FILE, LATEST_FILE, TINY_OPTIONS, get_executable, run_trainer


@pytest.mark.parametrize("launcher", [pytest.param("-num_gpus", marks=pytest.mark.end_to_end), "torchrun"])
def test_signal_to_launcher_stops_ranks_that_start_from_pretrained_weights(dataset, tmp_path, roots, launcher):
    weights_path = run_trainer("Supervised", name="first").folder / FINAL_FILE
    configure(1, "t", TINY_OPTIONS | {"steps_per_epoch": 10**6})
    command = [Path(__file__).parents[1] / "cpu_ranks.py", "1", "t", "0", "-tr", "nnUNetTrainerSupervised"]
    if launcher == "-num_gpus":
        command = [sys.executable, *command, "-num_gpus", "2"]
    else:
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = [get_executable("torchrun"), "--nnodes=1", "--nproc-per-node=2", *rendezvous, *command]
    latest_path = weights_path.parents[2] / "nnUNetTrainerSupervised__nnUNetPlans__t" / "fold_0" / LATEST_FILE

    def run_and_signal(signal_number, *flags):
        """Signal the launcher after the first step, and return its exit code and the saved step."""
        marker = tmp_path / signal_number.name
        deadline = time.monotonic() + 300
        process = subprocess.Popen([*command, *flags], env=os.environ | {"STEP_MARKER": str(marker)})
        try:
            while not marker.exists():
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.1)
            process.send_signal(signal_number)
            exit_code = process.wait(60)
            return exit_code, get_training_state(load_checkpoint(latest_path))["step"]
        finally:
            process.kill()

    exit_code, first_step = run_and_signal(signal.SIGUSR1, "-pretrained_weights", weights_path)
    assert exit_code == 0
    assert first_step > 0
    exit_code, second_step = run_and_signal(signal.SIGTERM, "--c")
    assert exit_code == (143 if launcher == "-num_gpus" else 1)
    assert second_step > first_step
