"""What a trainer saves in a checkpoint, and how it resumes from one."""

from collections.abc import Sequence
from pathlib import Path

from nnunet_wtext.checkpoints import loading, saving
from nnunet_wtext.checkpoints.names import LATEST
from nnunet_wtext.checkpoints.schema import CHECKPOINT_FORMAT, Checkpoint, TrainingState
from nnunet_wtext.datasets.leakage import merge_runs, record_run
from nnunet_wtext.datasets.preprocessed import PreprocessedCase, list_case_names
from nnunet_wtext.datasets.provenance import TrainingProvenance
from nnunet_wtext.errors import WtextError
from nnunet_wtext.plans.resolution import check_plans_unchanged
from nnunet_wtext.preprocessing.pool import exclude_held_out_patients
from nnunet_wtext.trainers.base import BaseTrainer
from nnunet_wtext.training.run.cases import get_held_out_cases
from nnunet_wtext.training.run.history import MetricAccumulator
from nnunet_wtext.training.run.timer import TrainingTimer
from nnunet_wtext.utils.logs import redirect_logs

MAX_NON_FINITE_STEPS = 25
"""Training has diverged after this many consecutive steps with a non-finite loss or gradient."""


class CheckpointingTrainer(BaseTrainer):
    """Saves checkpoints at any step, and resumes from them bit for bit."""

    _pool: Sequence[PreprocessedCase] = ()
    """The unlabeled scans that the run samples from."""
    _resumed_run: TrainingProvenance | None = None
    """What the run had seen before it was resumed."""

    def select_unlabeled_cases(self, available: dict[PreprocessedCase, str]) -> list[PreprocessedCase]:
        """Return the unlabeled scans to sample from, and record them for the checkpoints.

        A resumed run keeps its earlier scans, also those that have been labeled since. No validation patient's scan is
        returned. `available` is the result of `prepare_unlabeled_cases`.
        """
        labeled_names = set(self.labeled_cases.names)
        directories = {case.directory for case in self._pool}
        cached = {PreprocessedCase(directory, name) for directory in directories for name in list_case_names(directory)}
        earlier_cases = {
            case: available.get(case, "")
            for case in self._pool
            if case in available or (case.name in labeled_names and case in cached)
        }
        candidates = earlier_cases or available
        held_out_cases = self.labeled_cases.get_preprocessed_cases(get_held_out_cases(self.do_split()))
        self._pool = exclude_held_out_patients(candidates, held_out_cases, self.labeled_cases.case_index)
        self.print_to_log_file(
            f"The pool has {len(self._pool)} unlabeled scans; "
            f"{len(candidates) - len(self._pool)} of validation patients are excluded."
        )
        return list(self._pool)

    def state(self) -> TrainingState:
        """Return what a checkpoint holds under "wtext". To store more, extend this method and `restore`."""
        return {
            "format": CHECKPOINT_FORMAT,
            "step": self.step,
            "epochs": self.num_epochs,
            "seconds": self.timer.elapsed_seconds,
            "seed": self.seed,
            "split": self.do_split(),
            "pool": [(case.directory.name, case.name) for case in self._pool],
            "seen": self._build_provenance(),
            "described_by_plans": type(self).build_network_architecture is BaseTrainer.build_network_architecture,
            "history": self.history,
            "tally": self.metric_accumulator.state_dict(),
        }

    def restore(self, state: TrainingState) -> None:
        """Load the result of `state`. The run keeps its split if cases were added, and raises on any other change."""
        train_names, validation_names = state["split"]
        saved_split = (list(train_names), list(validation_names))
        if not self.labeled_cases.can_resume_split(saved_split, self.do_split()):
            raise WtextError(
                f"The cases of fold {self.fold} have changed since {self.folder} was trained. "
                "Restore splits_final.json and the labeled cases, or delete that directory to start over."
            )
        if saved_split != self.do_split():
            self.print_to_log_file("Cases were added to this fold after the run started. It continues without them.")
        self._fold_split = saved_split
        preprocessed_directory = self.labeled_cases.case_index.dataset.preprocessed
        self._pool = [
            PreprocessedCase(preprocessed_directory / directory, name) for directory, name in state.get("pool", ())
        ]
        *self._pretraining_provenance, self._resumed_run = state["seen"]
        self.step = state["step"]
        self.num_epochs = state["epochs"]
        self.timer = TrainingTimer(state["seconds"])
        self.seed = state["seed"]
        self.history = list(state["history"])
        self.metric_accumulator = MetricAccumulator(state["tally"], self.device)

    def save_latest_checkpoint(self) -> None:
        """Write checkpoint_latest. Raise instead if training has diverged."""
        self._check_divergence()
        self.timer.update_elapsed()
        self.save_checkpoint(str(self.folder / LATEST))

    def save_checkpoint(self, filename: str) -> None:
        """Write a checkpoint on rank 0, unless checkpointing is disabled."""
        if self.distributed_context.rank != 0 or self.disable_checkpointing:
            return
        finished_epochs_log = {
            name: values[: self.current_epoch] for name, values in self.logger.get_checkpoint().items()
        }
        checkpoint: Checkpoint = {
            "network_weights": self.model.state_dict(),
            "optimizer_state": self.optimizer.state_dict(),
            "grad_scaler_state": self.grad_scaler.state_dict() or None,
            "logging": finished_epochs_log,
            "_best_ema": self._best_ema,
            "current_epoch": self.current_epoch,
            "init_args": self.my_init_kwargs,
            "trainer_name": type(self).__name__,
            "inference_allowed_mirroring_axes": self.inference_allowed_mirroring_axes,
            "wtext": self.state(),
        }
        saving.save_checkpoint(Path(filename), checkpoint)

    def load_checkpoint(self, filename: str) -> None:
        """Restore the run from `filename`. Under --c, the first call loads the newest intact checkpoint instead."""
        should_load_newest = self.is_resuming and not self._has_loaded_checkpoint
        self._has_loaded_checkpoint = True
        with redirect_logs(self.print_to_log_file):
            if should_load_newest:
                checkpoint = loading.load_newest_checkpoint(self.folder)
            else:
                checkpoint = loading.load_checkpoint(Path(filename))
        if checkpoint is None:
            return
        check_plans_unchanged(checkpoint["init_args"]["plans"], self.plan, self.folder.parent)
        if not self.was_initialized:
            self.initialize()
        self.model.load_state_dict(checkpoint["network_weights"])
        self.restore(checkpoint["wtext"])
        if "optimizer_state" in checkpoint:  # a final checkpoint has none
            self.optimizer.load_state_dict(checkpoint["optimizer_state"])
        if grad_scaler_state := checkpoint.get("grad_scaler_state"):
            self.grad_scaler.load_state_dict(grad_scaler_state)
        self.logger.load_checkpoint(checkpoint["logging"])
        self.current_epoch = checkpoint["current_epoch"]
        self._best_ema = checkpoint["_best_ema"]
        self.inference_allowed_mirroring_axes = checkpoint["inference_allowed_mirroring_axes"]

    def _build_provenance(self) -> list[TrainingProvenance]:
        """Return the runs behind the pretrained weights and behind the model-made labels, then this run."""
        train_names, _ = self.do_split()
        run = record_run(self.labeled_cases.case_index, train_names, [case.name for case in self._pool])
        if self._resumed_run:
            run = merge_runs(self._resumed_run, run)
        teacher_runs = self.labeled_cases.label_provenance.get_teacher_runs(train_names)
        new_runs = [teacher_run for teacher_run in teacher_runs if teacher_run not in self._pretraining_provenance]
        return [*self._pretraining_provenance, *new_runs, run]

    def _check_divergence(self, *, is_epoch_loss_nan: bool = False) -> None:
        """Raise if no loss of the epoch was finite, or after `MAX_NON_FINITE_STEPS` non-finite steps."""
        if is_epoch_loss_nan or self.non_finite_step_count >= MAX_NON_FINITE_STEPS:
            raise WtextError(
                f"Training diverged: non-finite loss or gradient in {int(self.non_finite_step_count)} consecutive "
                f"steps (step={self.step}, optimizer={type(self.optimizer).__name__}, "
                f"learning_rate={self.initial_lr:g}). No checkpoint was overwritten. "
                f"Run `wtext check {self.plan.dataset_name}` or lower learning_rate."
            )
