"""A run's life cycle: nnU-Net's hooks around the run and each epoch, and the final validation."""

import contextlib
import math
import time
from typing import Any

import numpy as np
import torch

from nnunet_wtext.checkpoints.model_directory import load_saved_plans, write_model_metadata
from nnunet_wtext.checkpoints.names import FINAL, LATEST
from nnunet_wtext.checkpoints.paths import find_checkpoint, list_checkpoints
from nnunet_wtext.checkpoints.saving import copy_latest_to_best, lock_output_directory
from nnunet_wtext.errors import WtextError
from nnunet_wtext.plans.resolution import check_plans_unchanged
from nnunet_wtext.trainers.checkpointing import CheckpointingTrainer
from nnunet_wtext.training.optimizers import PolyLRScheduler
from nnunet_wtext.training.run.history import MetricAccumulator, format_epoch_summary, reduce_metrics, write_progress
from nnunet_wtext.training.run.loop import run_epochs
from nnunet_wtext.training.run.signals import GRACEFUL_STOP_SIGNALS, STOP_SIGNALS
from nnunet_wtext.training.run.training_statistics import save_training_statistics
from nnunet_wtext.training.run.validation import validate_fold
from nnunet_wtext.training.student import has_variable_input_size
from nnunet_wtext.utils.logs import redirect_logs


class LifecycleTrainer(CheckpointingTrainer):
    """Implements nnU-Net's run and epoch hooks. They appear in the order in which a run calls them."""

    def run_training(self) -> None:
        """Train to the last epoch, or to a stop signal, while holding the lock of the fold's directory."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.stop_signals.catch(GRACEFUL_STOP_SIGNALS))
            if self.distributed_context.rank == 0:
                stack.enter_context(lock_output_directory(self.folder))
            self.on_train_start()
            if self.data_loader:
                stack.callback(self.data_loader.close)
            stack.enter_context(self.stop_signals.catch(STOP_SIGNALS))
            run_epochs(self, self.stop_signals)
            self.on_train_end()

    def on_train_start(self) -> None:
        """Initialize or resume the run, create the data loaders, and write the model's metadata."""
        self._pretrained_loader_stack.close()
        model_directory = self.folder.parent
        if list_checkpoints(self.folder) and not (self.is_resuming or self._has_loaded_checkpoint):
            raise WtextError(f"{self.folder} already holds a run. Add --c to continue it, or delete it to start over.")
        if saved_plans := load_saved_plans(model_directory):
            check_plans_unchanged(saved_plans, self.plan, model_directory)
        if not self.was_initialized:
            self.initialize()
        if self.is_resuming and not self._has_loaded_checkpoint:  # nnU-Net does not look for checkpoint_previous
            self.load_checkpoint(str(self.folder / LATEST))
        if has_variable_input_size(self.model):
            torch.backends.cudnn.benchmark = False  # it would tune again for each of dozens of sizes
        self.dataloader_train, self.dataloader_val = self.get_dataloaders()
        self.print_plans()
        self._log_seed_and_augmentation()
        if self.distributed_context.rank == 0:
            write_model_metadata(model_directory, self.plan)
            if self.data_loader:
                save_training_statistics(model_directory, self.data_loader.batch_generator)
            self._save_debug_information()
        self.timer.start()

    def on_train_epoch_start(self) -> None:
        """Switch the network to training mode, and update and log the learning rate."""
        self.network.train()
        if isinstance(self.lr_scheduler, PolyLRScheduler):
            self.lr_scheduler.set_progress(self.progress())
        elif self.lr_scheduler:
            self.lr_scheduler.step(self.current_epoch)
        learning_rate = self.optimizer.param_groups[0]["lr"]
        self.print_to_log_file("")
        self.print_to_log_file(f"Epoch {self.current_epoch}")
        self.print_to_log_file(f"Current learning rate: {np.round(learning_rate, decimals=5)}")
        self.logger.log("lrs", learning_rate, self.current_epoch)

    def on_train_epoch_end(self, train_outputs: list[Any]) -> None:
        """Append the epoch's mean metrics to `history`, and log them. `train_outputs` is unused."""
        metrics = reduce_metrics(self.distributed_context.all_gather(self.metric_accumulator.state_dict()))
        self._check_divergence(is_epoch_loss_nan=math.isnan(metrics["loss"]))
        self.metric_accumulator = MetricAccumulator()
        self.history = [*self.history, metrics]
        self.logger.log("train_losses", metrics["loss"], self.current_epoch)
        for external_logger in self.logger.loggers:  # Weights & Biases, if it is enabled
            for name, value in metrics.items():
                external_logger.log(f"wtext/{name}", value, self.current_epoch)

    def on_epoch_end(self) -> None:
        """Log the epoch, fit `num_epochs` to the time budget, and save the checkpoints and the progress files."""
        self.logger.log("epoch_end_timestamps", time.time(), self.current_epoch)
        log = self.logger.get_checkpoint()
        ema_dice = log["ema_fg_dice"][-1]
        is_best = self._best_ema is None or ema_dice > self._best_ema
        if is_best:
            self._best_ema = ema_dice
        for line in format_epoch_summary(log, self.history[-1], is_best=is_best):
            self.print_to_log_file(line)
        self.current_epoch += 1
        if self.options.minutes:
            epoch_seconds = log["epoch_end_timestamps"][-1] - log["epoch_start_timestamps"][-1]
            remaining_epochs = self.timer.estimate_remaining_epochs(self.options.minutes, epoch_seconds)
            self.num_epochs = self.current_epoch + self.distributed_context.all_gather(remaining_epochs)[0]
        self.save_latest_checkpoint()
        if is_best and self.distributed_context.rank == 0 and not self.disable_checkpointing:
            copy_latest_to_best(self.folder)
        if self.timer.poll_plot_interval() and self.distributed_context.rank == 0:
            self.save_progress()

    def on_train_end(self) -> None:
        """Write the progress files, and checkpoint_final unless it exists."""
        if self.distributed_context.rank == 0:
            self.save_progress()
        if not find_checkpoint(self.folder / FINAL):
            self.save_checkpoint(str(self.folder / FINAL))
        self.distributed_context.barrier()  # under --val_best, every rank reads what rank 0 wrote
        self.print_to_log_file("Training done.")

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        """Predict and score the whole validation cases, in the fold's `validation` directory."""
        self.set_deep_supervision_enabled(False)
        with self.stop_signals.catch(GRACEFUL_STOP_SIGNALS), redirect_logs(self.print_to_log_file):
            _, validation_names = self.do_split()
            dice = validate_fold(
                self.plan,
                self.model,
                self.labeled_cases.get_preprocessed_cases(validation_names),
                self.folder / "validation",
                distributed_context=self.distributed_context,
                mirror_axes=self.inference_allowed_mirroring_axes,
                save_probabilities=save_probabilities,
            )
        self.set_deep_supervision_enabled(True)
        self.logger.log_summary("final_val/foreground_dice", dice)
        self.print_to_log_file("Validation complete")
        self.print_to_log_file("Mean Validation Dice: ", dice)

    # Called by the hooks above, by the training loop, or on a signal

    def exit_training(self, number: int, frame: object = None) -> None:
        """Record SIGUSR1. nnU-Net 2.9 installs this handler in `__init__` and at the start of each epoch."""
        self.stop_signals.record(number)

    def get_step_time_factor(self) -> float:
        """Return the expected time of a later step, with its share of validation, relative to the current step."""
        return 1.05

    def save_progress(self) -> None:
        """Write progress.csv and progress.png."""
        write_progress(self.folder, self.history, self.logger.get_checkpoint())

    def _log_seed_and_augmentation(self) -> None:
        message = f"Seed: {self.seed}. Mirrored axes: {list(self.mirror_axes) if self.mirror_axes else 'none'}"
        if self.plan.sided_labels:
            message += f", since the labels {self.plan.sided_labels} differ only in laterality"
        if self.options.max_rotation is not None:
            message += f". Rotation limit: {self.options.max_rotation:g} degrees"
        self.print_to_log_file(message)
