"""nnU-Net's training loop, changed to handle signals between two steps and to resume within an epoch."""

import signal
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch

from nnunet_wtext.plans.options import Options
from nnunet_wtext.training.run.distributed import DistributedContext
from nnunet_wtext.training.run.signals import StopSignals
from nnunet_wtext.training.run.timer import StepTimeEstimator, TrainingTimer
from nnunet_wtext.utils.runtime import format_duration

# A request is one of these two or the number of a stop signal. The ranks take the maximum, so a stop prevails.
_NO_REQUEST = 0
_SAVE_REQUEST = 1


class TrainerProtocol(Protocol):
    """What the loop needs of a trainer: nnU-Net's hooks and counters, and a few of the plugin's."""

    step: int
    current_epoch: int
    num_epochs: int
    num_iterations_per_epoch: int
    num_val_iterations_per_epoch: int
    dataloader_train: Iterator[Any]
    dataloader_val: Iterator[Any]
    distributed_context: DistributedContext
    timer: TrainingTimer
    options: Options

    def on_epoch_start(self) -> None: ...
    def on_train_epoch_start(self) -> None: ...
    def train_step(self, batch: Any) -> object: ...
    def on_train_epoch_end(self, train_outputs: list[Any]) -> None: ...
    def on_validation_epoch_start(self) -> None: ...
    def validation_step(self, batch: Any) -> object: ...
    def on_validation_epoch_end(self, val_outputs: list[Any]) -> None: ...
    def on_epoch_end(self) -> None: ...
    def get_step_time_factor(self) -> float: ...
    def save_latest_checkpoint(self) -> None: ...
    def print_to_log_file(self, *parts: object) -> None: ...


def run_epochs(trainer: TrainerProtocol, stop_signals: StopSignals) -> None:
    """Run the remaining epochs. After a stop signal, save a checkpoint and raise `SystemExit`."""
    step_time_estimator = StepTimeEstimator()
    while trainer.current_epoch < trainer.num_epochs:
        trainer.on_epoch_start()
        _run_training_steps(trainer, stop_signals, step_time_estimator)
        _run_validation_steps(trainer)
        trainer.on_epoch_end()
        _exit_on_signal(trainer, trainer.distributed_context.all_reduce_max(stop_signals.received))


def _run_training_steps(
    trainer: TrainerProtocol, stop_signals: StopSignals, step_time_estimator: StepTimeEstimator
) -> None:
    trainer.on_train_epoch_start()
    epoch_end_step = (trainer.current_epoch + 1) * trainer.num_iterations_per_epoch
    while trainer.step < epoch_end_step:
        trainer.train_step(next(trainer.dataloader_train))
        step_seconds = step_time_estimator.record_step()
        if step_seconds and not trainer.options.minutes:
            _log_remaining_time(trainer, step_seconds)
        stop_signals.reinstall_handlers()
        if trainer.step < epoch_end_step:  # after the last step, `on_epoch_end` saves
            _save_or_exit_on_request(trainer, stop_signals)
    trainer.on_train_epoch_end([])


def _run_validation_steps(trainer: TrainerProtocol) -> None:
    trainer.on_validation_epoch_start()
    with torch.no_grad():
        num_batches = trainer.num_val_iterations_per_epoch
        outputs = [trainer.validation_step(next(trainer.dataloader_val)) for _ in range(num_batches)]
    with np.errstate(invalid="ignore"):  # a class that is in no validation patch has no Dice
        trainer.on_validation_epoch_end(outputs)


def _log_remaining_time(trainer: TrainerProtocol, step_seconds: float) -> None:
    remaining_steps = trainer.num_epochs * trainer.num_iterations_per_epoch - trainer.step
    duration = format_duration(remaining_steps * step_seconds * trainer.get_step_time_factor())
    trainer.print_to_log_file(
        f"A step takes {step_seconds:.2g} s, so the {remaining_steps:,} that are left take about {duration}."
    )


def _save_or_exit_on_request(trainer: TrainerProtocol, stop_signals: StopSignals) -> None:
    """Save if any rank has received a stop signal or is due to save. Exit in the first case."""
    if stop_signals.received:
        local_request = stop_signals.received
    elif trainer.timer.is_save_due():
        local_request = _SAVE_REQUEST
    else:
        local_request = _NO_REQUEST
    request = trainer.distributed_context.all_reduce_max(local_request)
    if request != _NO_REQUEST:
        trainer.save_latest_checkpoint()
        _exit_on_signal(trainer, request)


def _exit_on_signal(trainer: TrainerProtocol, request: int) -> None:
    if request in (_NO_REQUEST, _SAVE_REQUEST):
        return
    signal_name = signal.Signals(request).name
    trainer.print_to_log_file(f"Stopped by {signal_name} after step {trainer.step}. Resume with --c.")
    trainer.distributed_context.barrier()  # a launcher kills the writing rank once any rank has exited
    raise SystemExit(128 + request if request == signal.SIGTERM else 0)
