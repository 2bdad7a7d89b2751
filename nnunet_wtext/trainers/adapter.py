"""The training step, and the hooks that a method overrides."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from nnunet_wtext.architectures.interface import NetworkOutputs, as_segmentation_network, to_logits_list
from nnunet_wtext.losses.segmentation import make_zero_loss
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.trainers.lifecycle import LifecycleTrainer
from nnunet_wtext.training.batches.augmentation import augment_batch
from nnunet_wtext.training.batches.batch import Batch, build_labeled_batch, random_flip_batch, subsample_batch
from nnunet_wtext.training.batches.data_loader import BatchGenerator, PrefetchingDataLoader, RawBatch, get_num_workers
from nnunet_wtext.training.batches.sampling import MIN_FOREGROUND_PATCH_FRACTION
from nnunet_wtext.training.batches.strong_view import apply_strong_augmentation
from nnunet_wtext.training.nnunet_loss import compute_nnunet_loss
from nnunet_wtext.training.optimizers import PolyLRScheduler, run_optimizer_step
from nnunet_wtext.training.run.validation import compute_validation_outputs
from nnunet_wtext.utils.files import Json
from nnunet_wtext.utils.logs import redirect_logs

Terms = dict[str, tuple[float, Tensor]]
"""The (weight, value) of each loss term, by name."""

STRONG_VIEW_CASE_COUNT = 10
"""Under `strong_view=auto`, a labeled batch is strongly augmented with probability this / number of training cases.

Supervised training on few cases then has that augmentation too, so that no method wins by augmentation alone.
"""

# The last element of the seed of each random number generator that a step creates.
_STEP_STREAM = 1
_SUBSAMPLING_STREAM = 2


def _sum_terms(terms: Terms) -> Tensor:
    return torch.stack([weight * value for weight, value in terms.values()]).sum()


class WtextTrainer(LifecycleTrainer):
    """Trains on the labeled cases. Every method subclasses it.

    A step calls `train_step`, `compute_step_terms`, `supervised_step`, `losses`, `run_network`, `loss_terms`
    and `segmentation_loss`, in that order. To store more in a checkpoint, extend `state` and `restore` of
    `CheckpointingTrainer`.
    """

    defaults: ClassVar[Json] = {"test_mirroring": True, "strong_view": "auto"}
    """Option defaults that differ from those of `Options`. They are merged with those of the base classes."""

    # Plan and data

    def adapt(self, plan: Plan) -> Plan:
        """Return `plan` with this method's network and patch size. It is called before nnU-Net's `__init__`."""
        return plan

    def prepare_labeled_cases(self) -> None:
        """Preprocess the labeled cases, if this method cannot use nnU-Net's preprocessed copy."""

    def is_self_training(self) -> bool:
        """Return whether the current step needs an unlabeled batch."""
        return False

    def build_batch_generator(self) -> BatchGenerator:
        """Return the generator of training and validation batches, and set `is_foreground_rare`."""
        train_sampler, validation_sampler = self.build_samplers()
        self.is_foreground_rare = (
            self.options.seek_rare_foreground
            and train_sampler.estimate_foreground_fraction() < MIN_FOREGROUND_PATCH_FRACTION
        )
        return BatchGenerator(
            seed=self.seed,
            batch_size=self.plan.batch_size,
            batch_indices=self.batch_indices,
            oversample_fraction=self.oversample_foreground_percent,
            is_foreground_rare=self.is_foreground_rare,
            labeled_sampler=train_sampler,
            validation_sampler=validation_sampler,
        )

    def get_dataloaders(self) -> tuple[Iterator[RawBatch], Iterator[RawBatch]]:
        """Create `data_loader`, and return its infinite iterators of training and validation batches."""
        with redirect_logs(self.print_to_log_file):
            batch_generator = self.build_batch_generator()
        self.data_loader = PrefetchingDataLoader(
            batch_generator,
            steps_per_epoch=self.num_iterations_per_epoch,
            num_validation_batches=self.num_val_iterations_per_epoch,
            num_workers=get_num_workers(self.device, self.distributed_context.cores_per_rank),
            pin_memory=self.device.type == "cuda",
        )
        return self.data_loader.create_iterators(lambda: (self.step, self.is_self_training()))

    # The training step, in call order

    def train_step(self, batch: RawBatch) -> dict[str, Tensor]:
        """Take one optimizer step. It never synchronizes with the device, so the loss is returned as a tensor."""
        self.rng = self._create_rng(_STEP_STREAM)
        self.generator.manual_seed(int(self.rng.integers(2**32)))
        if isinstance(self.lr_scheduler, PolyLRScheduler):
            self.lr_scheduler.set_progress(self.progress())

        terms = self.compute_step_terms(batch)
        loss = _sum_terms(terms)
        if loss.requires_grad:  # false if the method has passed every term to `backpropagate`
            self.grad_scaler.scale(loss).backward()
        is_finite = run_optimizer_step(self.trained_models, self.optimizer, self.grad_scaler)

        # A finite step resets the count. An `if` would synchronize with the device.
        self.non_finite_step_count = (self.non_finite_step_count + 1) * ~is_finite
        term_values = {name: value for name, (_, value) in terms.items()}
        self.metric_accumulator.update({"loss": loss, **term_values})
        self.step += 1
        return {"loss": loss.detach()}

    def compute_step_terms(self, raw_batch: RawBatch) -> Terms:
        """Augment `raw_batch` on the device, and return the loss terms of the method's step."""
        return self.supervised_step(self.prepare_labeled_batch(raw_batch))

    def supervised_step(self, labelled: Batch) -> Terms:
        """Return the loss terms of a step that has only a labeled batch."""
        return self.losses(labelled)

    def losses(self, batch: Batch, network: nn.Module | None = None) -> Terms:
        """Return the `loss_terms` of one pass of `network`, by default the student, on `batch`."""
        return self.loss_terms(*self.run_network(batch, network))

    def run_network(self, batch: Batch, network: nn.Module | None = None) -> tuple[NetworkOutputs, Batch]:
        """Mirror `batch` at random, and run `network`, by default the student, on it.

        Returns:
            The outputs, and the mirrored batch on the grid of `outputs.main[0]`.
        """
        if network is None:
            network = self.network
        batch = random_flip_batch(batch, self.mirror_axes, self.rng)
        with self.autocast():
            outputs = network(batch.image)
        if not isinstance(outputs, NetworkOutputs):
            outputs = NetworkOutputs(to_logits_list(outputs))
        if factors := as_segmentation_network(self.model).downsampling:
            # Compute the loss on one voxel of each coarse cell, at the same random offset in all cells.
            offset = self._create_rng(_SUBSAMPLING_STREAM).integers(factors).tolist()
            outputs = outputs.sample_at_offset(offset, factors)
            batch = subsample_batch(batch, offset, factors)
        return outputs, batch

    def loss_terms(self, outputs: NetworkOutputs, batch: Batch) -> Terms:
        """Return the loss terms of the student's `outputs` for `batch`."""
        return {"segmentation": (1.0, self.segmentation_loss(outputs.main, batch))}

    def segmentation_loss(self, logits: list[Tensor], batch: Batch) -> Tensor:
        """Return the loss of the main output. `logits` has a tensor per deep supervision scale, finest first."""
        deep_supervision = self.enable_deep_supervision
        if self.loss is None and deep_supervision:
            return self.criterion.compute_deep_supervision_loss(logits, batch.target, batch.weight)
        zero_loss = make_zero_loss(logits)
        if self.loss is None:
            return zero_loss + self.criterion(logits[0], batch.target, batch.weight)
        return zero_loss + compute_nnunet_loss(self.loss, logits, batch, self.plan.labels, deep_supervision)

    # Building blocks of a step

    def backpropagate(self, terms: Terms, weight: float = 1.0, prefix: str = "") -> Terms:
        """Add the gradient of `weight` times `terms` now, which frees the activations of their forward pass.

        Call it before the next forward pass of the same network, as DDP requires.

        Returns:
            The weighted terms without their graph, and with `prefix` before each name, for the step to return.
        """
        terms = {prefix + name: (weight * term_weight, value) for name, (term_weight, value) in terms.items()}
        self.grad_scaler.scale(_sum_terms(terms)).backward()
        return {name: (term_weight, value.detach()) for name, (term_weight, value) in terms.items()}

    def prepare_labeled_batch(self, raw_batch: RawBatch) -> Batch:
        """Return the labeled part of `raw_batch`, augmented on the device as the option `strong_view` asks."""
        batch = self._augment_labeled_crops(raw_batch)
        if self.options.strong_view == "all":
            return self.strong_view(batch)
        if self.options.strong_view == "auto":
            train_names, _ = self.do_split()
            if self.rng.uniform() < STRONG_VIEW_CASE_COUNT / len(train_names):
                return self.strong_view(batch)
        return batch

    def strong_view(self, batch: Batch) -> Batch:
        """Return `batch` with strong intensity augmentation and a smooth deformation."""
        return apply_strong_augmentation(batch, self.options.warp, self.generator)

    def autocast(self) -> torch.autocast:
        """Return the mixed-precision context for a forward pass."""
        return torch.autocast(self.device.type, enabled=self.use_half_precision)

    def _augment_labeled_crops(self, raw_batch: RawBatch) -> Batch:
        augmented = augment_batch(raw_batch.labeled, self.device, self.generator)
        return build_labeled_batch(augmented, self.plan.labels)

    def _create_rng(self, stream: int) -> np.random.Generator:
        """Return a generator that depends only on the seed, step, rank and `stream`, so a resumed run repeats it."""
        return np.random.default_rng((self.seed, self.step, self.distributed_context.rank, stream))

    # The validation step

    def validation_step(self, batch: RawBatch) -> dict[str, np.ndarray]:
        """Return the student's loss and per-class tp, fp and fn on `batch`."""
        return self.evaluate_batch(self.model, batch)

    def evaluate_batch(self, network: nn.Module, raw_batch: RawBatch) -> dict[str, np.ndarray]:
        """Return the loss and per-class tp, fp and fn of `network`, under nnU-Net's keys."""
        batch = self._augment_labeled_crops(raw_batch)
        with self.autocast():
            logits = as_segmentation_network(network).compute_logits(batch.image)
        return compute_validation_outputs(self.criterion, logits, batch)
