"""A resumed run repeats an uninterrupted one, and never overwrites or changes another run."""

import os
import random
import signal
import subprocess
import time

import pytest
import torch
from filelock import FileLock

from nnunet_wtext.checkpoints import saving
from nnunet_wtext.checkpoints.loading import load_checkpoint
from nnunet_wtext.checkpoints.names import PREVIOUS
from nnunet_wtext.checkpoints.paths import list_checkpoints
from nnunet_wtext.checkpoints.schema import get_training_state
from nnunet_wtext.errors import WtextError
from nnunet_wtext.preprocessing.configure import configure
from nnunet_wtext.utils import files
from tests.helpers import (
    FINAL_FILE,
    LATEST_FILE,
    TINY_OPTIONS,
    TRAINER_KINDS,
    call_after_step,
    get_executable,
    make_trainer,
    rewrite_nifti,
    run_trainer,
    train_until_step,
    truncate_file,
)


def load_training_result(fold_directory):
    checkpoint = load_checkpoint(fold_directory / FINAL_FILE)
    state = get_training_state(checkpoint)
    return {
        "student": checkpoint["network_weights"],
        "teacher": state.get("teacher_weights") or {},
        "optimizer": load_checkpoint(fold_directory / PREVIOUS)["optimizer_state"]["state"],
        "history": state["history"],
    }


def assert_equal_training_results(actual_directory, expected_directory):
    actual = load_training_result(actual_directory)
    expected = load_training_result(expected_directory)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def overwrite_bytes(path):
    content = bytearray(path.read_bytes())
    middle = len(content) // 2
    content[middle : middle + 300] = bytes([7] * 300)
    path.write_bytes(content)


@pytest.mark.parametrize("kind", TRAINER_KINDS)
def test_run_is_bit_identical_across_resumes_and_worker_counts(dataset, kind, monkeypatch):
    uninterrupted = run_trainer(kind, name="uninterrupted", epochs=4)
    train_until_step(make_trainer(kind, epochs=4), 1)
    train_until_step(make_trainer(kind, resume=True), 4)
    monkeypatch.setenv("nnUNet_n_proc_DA", "2")
    train_until_step(make_trainer(kind, resume=True), 5)
    resumed = run_trainer(kind, resume=True)
    assert_equal_training_results(resumed.folder, uninterrupted.folder)


def test_checkpoint_is_saved_within_a_long_epoch(dataset, monkeypatch):
    monkeypatch.setattr("nnunet_wtext.training.run.timer.SAVE_INTERVAL_SECONDS", 0)
    trainer = make_trainer("Supervised", steps_per_epoch=9)
    call_after_step(trainer, 3, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.run_training()
    assert make_trainer("Supervised", resume=True).step == 2


@pytest.mark.end_to_end
@pytest.mark.parametrize("damage_file", [truncate_file, overwrite_bytes, os.remove])
def test_damaged_checkpoint_falls_back_to_the_previous_one(dataset, damage_file):
    fold_directory = train_until_step(make_trainer("WTBCP", epochs=4), 6).folder
    damage_file(fold_directory / LATEST_FILE)
    resumed = make_trainer("WTBCP", resume=True)
    assert resumed.current_epoch == 2
    resumed.run_training()
    assert resumed.step == 8


def test_run_is_never_overwritten_or_resumed_with_other_settings(dataset):
    fold_directory = run_trainer("BCP").folder
    protected_paths = [fold_directory / FINAL_FILE, fold_directory.parent / "plans.json"]
    expected_hashes = [files.compute_sha256(path) for path in protected_paths]

    with pytest.raises(WtextError, match="Add --c"):
        run_trainer("BCP")
    for arguments in ({"resume": True}, {"fold": 1}):
        with pytest.raises(WtextError, match=r"ema_decay \(was 0.99, is 0.5\)"):
            run_trainer("BCP", ema_decay=0.5, **arguments)
    configure(1, "t", TINY_OPTIONS)
    assert run_trainer("BCP", resume=True).step == 4

    splits_path = dataset.preprocessed / "splits_final.json"
    files.write_json(splits_path, files.read_json(splits_path)[::-1])
    with pytest.raises(WtextError, match="cases of fold 0 have changed"):
        run_trainer("BCP", resume=True)
    assert [files.compute_sha256(path) for path in protected_paths] == expected_hashes


def test_two_runs_cannot_share_a_fold(dataset, monkeypatch):
    monkeypatch.setattr(saving, "LOCK_TIMEOUT_SECONDS", 0)
    trainer = make_trainer("Supervised")
    with FileLock(trainer.folder / ".lock"), pytest.raises(WtextError, match="Another run"):
        trainer.run_training()


def run_and_kill(command, delay_seconds):
    """Kill `command` `delay_seconds` after it starts to preprocess or to train. Return its output from then on."""
    env = os.environ | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env) as process:
        first_line = next(line for line in process.stdout if " scans into " in line or ": Epoch " in line)
        time.sleep(delay_seconds)
        process.kill()
        output = first_line + process.stdout.read()
    assert process.returncode == -signal.SIGKILL, output
    return output


@pytest.mark.slow
def test_run_is_bit_identical_after_twenty_kills_at_random_times(dataset, roots):
    unlabeled_directory = dataset.raw / "imagesUnlabeled"
    for index in range(150):
        rewrite_nifti(
            unlabeled_directory / "phantom_003_0000.nii.gz",
            lambda voxels, index=index: voxels + index * (voxels > 150),
            output_path=unlabeled_directory / f"s{index}_0000.nii.gz",
        )
    options = {"epochs": 60, "steps_per_epoch": 3, "warmup": 0.3}
    configure(1, "t", TINY_OPTIONS | options)
    fold_directory = roots / "nnUNet_results" / dataset.name / "nnUNetTrainerWTBCP__nnUNetPlans__t" / "fold_0"
    command = [get_executable("nnUNetv2_train"), "1", "t", "0", "-tr", "nnUNetTrainerWTBCP", "-device", "cpu", "--c"]

    rng = random.Random(0)
    interrupted_phases = []
    for _ in range(20):
        output = run_and_kill(command, delay_seconds=rng.uniform(0, 1.5))
        epoch_lines = [line for line in output.splitlines() if ": Epoch " in line and "time" not in line]
        started_epochs = [int(line.split()[-1]) for line in epoch_lines]
        checkpoints = [load_checkpoint(path) for path in list_checkpoints(fold_directory)]
        saved_epoch = checkpoints[0]["current_epoch"] if checkpoints else 0
        assert saved_epoch >= max(started_epochs, default=0)
        if not started_epochs:
            interrupted_phases.append("preprocessing")
        elif checkpoints:
            interrupted_phases.append(get_training_state(checkpoints[0])["phase"])
        else:
            interrupted_phases.append("warm-up")
    assert set(interrupted_phases) == {"preprocessing", "warm-up", "self-training"}, interrupted_phases

    subprocess.run(command, check=True, capture_output=True)
    assert_equal_training_results(fold_directory, run_trainer("WTBCP", name="uninterrupted", **options).folder)
