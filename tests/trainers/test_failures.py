"""A run that fails names the cause, and leaves its checkpoints intact."""

import errno
import os
import threading

import pytest
import torch

from nnunet_wtext.checkpoints.loading import load_checkpoint
from nnunet_wtext.checkpoints.schema import get_training_state
from nnunet_wtext.errors import WtextError
from nnunet_wtext.integration import compat
from tests.helpers import (
    FINAL_FILE,
    LATEST_FILE,
    call_after_step,
    have_equal_weights,
    make_trainer,
    run_trainer,
    truncate_file,
)


@pytest.mark.parametrize("use_grad_scaler", [False, True])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_persistent_nan_ends_the_run_and_changes_no_weights(dataset, use_grad_scaler, optimizer):
    def compute_nan_terms(outputs, batch):
        return {"nan": (torch.nan, outputs.main[0].mean())}

    trainer = make_trainer("WTBCP", epochs=4, warmup=0, optimizer=optimizer)
    trainer.grad_scaler = torch.amp.GradScaler("cpu", enabled=use_grad_scaler)
    call_after_step(trainer, 2, lambda: setattr(trainer, "loss_terms", compute_nan_terms))
    with pytest.raises(WtextError, match=r"diverged: .* in 2 consecutive steps \(step=4, "):
        trainer.run_training()
    checkpoint = load_checkpoint(trainer.folder / LATEST_FILE)
    assert get_training_state(checkpoint)["step"] == 2
    assert have_equal_weights(checkpoint["network_weights"], trainer.model.state_dict())
    assert all(parameter.isfinite().all() for parameter in trainer.teacher.network.parameters())


def test_full_disk_is_reported_and_keeps_the_last_checkpoint(dataset, monkeypatch):
    def raise_disk_full(file_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    trainer = make_trainer("Supervised")
    call_after_step(trainer, 3, lambda: monkeypatch.setattr(os, "fsync", raise_disk_full))
    with pytest.raises(WtextError, match="No space left"):
        trainer.run_training()
    assert load_checkpoint(trainer.folder / LATEST_FILE)["current_epoch"] == 1
    assert not list(trainer.folder.glob(".draft*"))


@pytest.mark.parametrize("num_workers", ["0", "1"])
@pytest.mark.parametrize("suffix", [".b2nd", "_seg.b2nd", compat.PROPERTIES_SUFFIXES[0]])
def test_truncated_preprocessed_file_is_reported_by_case_name(dataset, monkeypatch, num_workers, suffix):
    monkeypatch.setenv("nnUNet_n_proc_DA", num_workers)
    truncate_file(dataset.preprocessed / "nnUNetPlans_3d_fullres" / f"phantom_001{suffix}")
    with pytest.raises(WtextError, match=r"(?s)case 'phantom_001' is damaged.*fix: "):
        run_trainer("Supervised")


@pytest.mark.parametrize("delay_seconds", [0, 0.002, 0.01, 0.05])
def test_dead_worker_is_reported_and_all_workers_are_stopped(dataset, monkeypatch, delay_seconds):
    monkeypatch.setenv("nnUNet_n_proc_DA", "2")
    trainer = make_trainer("Supervised", steps_per_epoch=500)
    processes = []

    def kill_first_worker():
        processes.extend(worker.process for worker in trainer.data_loader.workers)
        threading.Timer(delay_seconds, processes[0].kill).start()

    call_after_step(trainer, 1, kill_first_worker)
    with pytest.raises(WtextError, match="worker died"):
        trainer.run_training()
    assert not any(process.is_alive() for process in processes)


def test_run_finishes_if_a_worker_dies_after_the_last_epoch(dataset, monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    trainer = make_trainer("Supervised")
    original_on_train_end = trainer.on_train_end

    def kill_worker_and_finish():
        trainer.data_loader.workers[0].process.kill()
        original_on_train_end()

    trainer.on_train_end = kill_worker_and_finish
    trainer.run_training()
    assert (trainer.folder / FINAL_FILE).is_file()
