"""The base class of semi-supervised methods: unlabeled scans, the leakage guard, the warm-up and the teacher."""

import math
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from torch import Tensor

from nnunet_wtext.architectures.interface import NetworkOutputs
from nnunet_wtext.checkpoints.schema import TrainingState
from nnunet_wtext.datasets.dataset_json import get_foreground_classes
from nnunet_wtext.datasets.preprocessed import PreprocessedCase
from nnunet_wtext.errors import WtextError
from nnunet_wtext.preprocessing.pool import prepare_unlabeled_cases
from nnunet_wtext.trainers.adapter import Terms, WtextTrainer
from nnunet_wtext.training.batches.augmentation import PADDING_LABEL, augment_batch
from nnunet_wtext.training.batches.batch import Batch, Unlabelled, enforce_region_hierarchy, sample_flip_axes
from nnunet_wtext.training.batches.data_loader import BatchGenerator, RawBatch
from nnunet_wtext.training.run.history import PSEUDO_LABEL_FRACTION_PREFIX, TEACHER_DICE_KEY, TRAINING_DICE_PREFIX
from nnunet_wtext.training.semi.components import ComponentFilter
from nnunet_wtext.training.semi.cutmix import apply_cutmix
from nnunet_wtext.training.semi.feature_dropout import FeatureDropout
from nnunet_wtext.training.semi.teacher import Labeler, Teacher, compute_confidence, compute_pseudo_labels
from nnunet_wtext.training.semi.visualization import save_pseudo_label_montage
from nnunet_wtext.training.semi.warmup import compute_class_dice, is_warmup_complete
from nnunet_wtext.utils.dice import compute_dice
from nnunet_wtext.utils.files import Json

MAX_MONTAGES_PER_RUN = 8


class SemiSupervisedTrainer(WtextTrainer):
    """Calls `supervised_step` during the warm-up, and after it `semi_supervised_step`, which a method implements."""

    defaults: ClassVar[Json] = {"strong_view": "unlabeled"}
    teacher: Labeler | None = None
    """The result of `build_teacher`, from the first step that labels an unlabeled batch."""
    self_training_time_factor = 1.25
    """The mean time of the run's later steps, with validation, over that of a warm-up step. It is only logged."""

    def initialize(self) -> None:
        """Build the network, optimizer and loss, and register the hook of `drop_features`."""
        super().initialize()
        self._feature_dropout = FeatureDropout(self.model.get_submodule("decoder"))

    def build_teacher(self) -> Labeler:
        """Return the default source of pseudo-labels: a moving average of the student."""
        return Teacher(self.model, self.options.ema_decay, self._do_i_compile())

    # The training step

    def semi_supervised_step(self, labelled: Batch, pool: Unlabelled) -> Terms:
        """Return the loss terms of one step. Both batches have the same size, and have had nnU-Net's augmentation."""
        raise NotImplementedError

    def pseudo_labelled(self, pool: Unlabelled, labeler: Labeler | None = None) -> Batch:
        """Return `pool` with hard targets from `labeler`, by default the teacher.

        The weights follow the options `pseudo_weight` and `confidence`.
        """
        logits = self._predict_pool_logits(pool, labeler)
        target, loss_mask = compute_pseudo_labels(
            self.criterion, logits, pool.valid_mask, self.component_filter, self.options.confidence
        )
        if self.plan.labels.has_regions:
            target = enforce_region_hierarchy(target, self.plan.labels)
        return self._build_pseudo_labeled_batch(pool, target, loss_mask)

    def predict_soft_labels(self, pool: Unlabelled, labeler: Labeler | None = None) -> Batch:
        """Return what `pseudo_labelled` does, but with probabilities as targets, and a weight of 0 in the padding."""
        probabilities = self.criterion.to_probabilities(self._predict_pool_logits(pool, labeler))
        is_confident = compute_confidence(self.criterion, probabilities) >= self.options.confidence
        return self._build_pseudo_labeled_batch(pool, probabilities, is_confident & pool.valid_mask)

    def augment_unlabeled_batch(self, batch: Batch) -> Batch:
        """Return the `strong_view` of `batch`, unless the option `strong_view` is "none"."""
        return batch if self.options.strong_view == "none" else self.strong_view(batch)

    def apply_cutmix(self, batch: Batch, volume_range: tuple[float, float], probability: float = 1.0) -> Batch:
        """Give each patch, with `probability`, a box of another patch. `volume_range` bounds the box's fraction."""
        return apply_cutmix(batch, volume_range, probability, self.rng)

    def drop_features(self, batch: Batch, probability: float) -> AbstractContextManager[None]:
        """Return a context in which the student's pass on `batch` drops each encoder channel with `probability`."""
        return self._feature_dropout.activate(batch.image, probability, self.generator)

    def is_self_training(self) -> bool:
        """Return whether the warm-up is over."""
        return self.teacher is not None or is_warmup_complete(self.options, self.progress(), self.history)

    def train_step(self, batch: RawBatch) -> dict[str, Tensor]:
        """Take one optimizer step, then update the teacher."""
        outputs = super().train_step(batch)
        if isinstance(self.teacher, Teacher):
            self.teacher.update()
        return outputs

    def compute_step_terms(self, raw_batch: RawBatch) -> Terms:
        """Return the terms of `semi_supervised_step`, or of `supervised_step` if there is no unlabeled batch."""
        if raw_batch.unlabeled is None:
            return super().compute_step_terms(raw_batch)
        labeled = self.prepare_labeled_batch(raw_batch)
        augmented = augment_batch(raw_batch.unlabeled, self.device, self.generator)
        unlabeled = Unlabelled(augmented.image, augmented.clean, valid_mask=augmented.labels != PADDING_LABEL)
        return self.semi_supervised_step(labeled, unlabeled)

    def loss_terms(self, outputs: NetworkOutputs, batch: Batch) -> Terms:
        """Return the inherited terms. During the warm-up, record the per-class Dice that decides when it ends."""
        if not self.is_self_training():
            class_dice = compute_class_dice(self.criterion, outputs.main[0], batch)
            self._accumulate_class_metrics(TRAINING_DICE_PREFIX, class_dice)
        return super().loss_terms(outputs, batch)

    def get_step_time_factor(self) -> float:
        """Return the time of a later step, with validation, over that of this one. The teacher slows later steps."""
        return 1.08 if self.teacher else self.self_training_time_factor

    def _predict_pool_logits(self, pool: Unlabelled, labeler: Labeler | None) -> Tensor:
        teacher = self.teacher or self._create_teacher()
        with self.autocast():
            return (labeler or teacher).predict_logits(pool.clean, sample_flip_axes(self.mirror_axes, self.rng))

    def _build_pseudo_labeled_batch(self, pool: Unlabelled, target: Tensor, loss_mask: Tensor) -> Batch:
        """Return the batch, and record the fraction of its voxels that each class has."""
        batch_and_spatial_axes = (0, *range(2, target.ndim))
        class_fractions = self.criterion.select_foreground(target).sum(batch_and_spatial_axes) / loss_mask.numel()
        self._accumulate_class_metrics(PSEUDO_LABEL_FRACTION_PREFIX, class_fractions)
        return Batch(image=pool.image, clean=pool.clean, target=target, weight=self.options.pseudo_weight * loss_mask)

    def _create_teacher(self) -> Labeler:
        self.print_to_log_file(f"Self-training from step {self.step}.")
        self.teacher = self.build_teacher()
        return self.teacher

    def _accumulate_class_metrics(self, prefix: str, values: Tensor) -> None:
        names = [prefix + class_name for class_name in get_foreground_classes(self.plan.description)]
        self.metric_accumulator.update(dict(zip(names, values, strict=True)))

    # Validation

    def validation_step(self, batch: RawBatch) -> dict[str, np.ndarray]:
        """Return the student's outputs, and under "teacher" the teacher's tp, fp and fn, of shape (3, classes)."""
        outputs = super().validation_step(batch)
        if self.teacher:
            teacher_outputs = self.evaluate_batch(self.teacher.network, batch)
            outputs["teacher"] = np.stack([teacher_outputs[key] for key in ("tp_hard", "fp_hard", "fn_hard")])
        return outputs

    def on_validation_epoch_end(self, val_outputs: list[Any]) -> None:
        """Add the teacher's Dice to `history`, and periodically save a montage of its pseudo-labels."""
        super().on_validation_epoch_end(val_outputs)
        if not self.teacher:
            return
        local_counts = sum(outputs["teacher"] for outputs in val_outputs)
        tp, fp, fn = np.sum(self.distributed_context.all_gather(local_counts), axis=0)
        class_dice = pd.Series(compute_dice(tp, fp, fn))  # its mean skips the NaN of an absent class
        self.history[-1][TEACHER_DICE_KEY] = float(class_dice.mean())

        remaining_epochs = self.num_epochs - (self.current_epoch + 1)
        montage_interval = math.ceil(self.num_epochs / MAX_MONTAGES_PER_RUN)
        if self.distributed_context.rank == 0 and remaining_epochs % montage_interval == 0:
            path = self.folder / "pseudo_labels" / f"epoch_{self.current_epoch:04d}.png"
            with self.autocast():
                save_pseudo_label_montage(path, self.teacher.network, self.unlabeled_sampler, self.device)

    # Data

    def prepare_unlabeled_cases(self) -> dict[PreprocessedCase, str]:
        """Preprocess the unlabeled scans that are not cached yet, and return all of them."""
        return prepare_unlabeled_cases(self.plan)

    def build_batch_generator(self) -> BatchGenerator:
        """Return the inherited generator, with a sampler of the unlabeled scans of all but the validation patients."""
        options = self.options
        if self.loss is not None and (options.pseudo_weight != 1 or options.confidence):
            raise WtextError(
                "A loss from `_build_loss` takes no voxel weights, so it requires pseudo_weight=1 and confidence=0, "
                f"got pseudo_weight={options.pseudo_weight} and confidence={options.confidence}. "
                "Override `segmentation_loss` instead."
            )
        batch_generator = super().build_batch_generator()
        usable_cases = self.select_unlabeled_cases(self.prepare_unlabeled_cases())
        self.unlabeled_sampler = batch_generator.labeled_sampler.create_unlabeled_sampler(usable_cases)
        batch_generator.unlabeled_sampler = self.unlabeled_sampler
        self.component_filter = ComponentFilter.from_plan(self.plan, batch_generator.labeled_sampler)
        return batch_generator

    # Checkpoints

    def state(self) -> TrainingState:
        """Return the inherited state, with the phase and the teacher's weights."""
        if self.teacher:
            return {**super().state(), "phase": "self-training", "teacher_weights": self.teacher.network.state_dict()}
        return {**super().state(), "phase": "warm-up", "teacher_weights": None}

    def restore(self, state: TrainingState) -> None:
        """Load the inherited state, and the teacher if self-training had started."""
        super().restore(state)
        self.teacher = None
        if state["phase"] == "self-training":
            teacher_weights = state["teacher_weights"]
            assert teacher_weights is not None
            self._create_teacher().network.load_state_dict(teacher_weights)
