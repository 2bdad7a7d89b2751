"""A stop signal saves a checkpoint after the current step, and then ends the run."""

import os
import signal
import subprocess
import sys

import pytest

from nnunet_wtext.checkpoints.loading import load_checkpoint
from nnunet_wtext.checkpoints.schema import get_training_state
from nnunet_wtext.preprocessing.configure import configure
from tests.helpers import LATEST_FILE, TINY_OPTIONS, call_after_step, make_trainer, run_trainer, train_until_step

SCRIPT_WITHOUT_MAIN_GUARD = """
import os, signal, torch
from nnunetv2.run.run_training import get_trainer_from_args
from nnunet_wtext.training.batches.data_loader import BatchRequest

print("script started", flush=True)
trainer = get_trainer_from_args("1", "t", 0, "nnUNetTrainerBCP", device=torch.device("cpu"))

def train_and_signal(batch, original_train_step=trainer.train_step):
    original_train_step(batch)
    assert trainer.data_loader.workers
    if trainer.step == 2:
        os.killpg(0, signal.SIGUSR1)
        os.killpg(0, signal.SIGTERM)
        for index in range(2):  # the workers must survive both signals
            trainer.data_loader.get_batch(BatchRequest(step=100 * index, with_unlabeled=False))

trainer.train_step = train_and_signal
trainer.run_training()
"""


def load_saved_step(path):
    return get_training_state(load_checkpoint(path))["step"]


@pytest.mark.end_to_end
@pytest.mark.parametrize("step", [1, 4, 5])
def test_sigusr1_saves_after_the_step_and_exits_with_0(dataset, step):
    trainer = make_trainer("BCP", steps_per_epoch=4)
    call_after_step(trainer, step, lambda: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(SystemExit, match="0"):
        trainer.run_training()
    assert load_saved_step(trainer.folder / LATEST_FILE) == step
    assert run_trainer("BCP", resume=True).step == 8


def test_handler_is_reinstalled_after_a_compiler_replaces_it(dataset):
    trainer = make_trainer("Supervised")
    call_after_step(trainer, 1, lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN))
    assert train_until_step(trainer, 3).step == 3


def test_workers_survive_signals_to_the_process_group_and_need_no_main_guard(dataset, tmp_path, roots):
    configure(1, "t", TINY_OPTIONS | {"steps_per_epoch": 20})
    script_path = tmp_path / "job.py"
    script_path.write_text(SCRIPT_WITHOUT_MAIN_GUARD)
    env = os.environ | {"nnUNet_n_proc_DA": "2"}
    job = subprocess.run(
        [sys.executable, script_path], env=env, start_new_session=True, capture_output=True, timeout=200
    )
    assert job.returncode == 128 + signal.SIGTERM, job.stderr.decode()
    assert job.stdout.count(b"script started") == 1
    assert load_saved_step(next(roots.rglob(LATEST_FILE))) == 2
