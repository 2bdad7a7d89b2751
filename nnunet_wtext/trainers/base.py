"""A trainer's set-up: its plan, network, optimizer, split and patch samplers."""

import contextlib
import math
import secrets
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import nn

from nnunet_wtext.architectures.cpu_kernels import optimize_for_cpu
from nnunet_wtext.architectures.interface import as_segmentation_network
from nnunet_wtext.checkpoints.model_directory import load_saved_plans
from nnunet_wtext.checkpoints.paths import list_checkpoints
from nnunet_wtext.datasets.layout import Dataset
from nnunet_wtext.datasets.provenance import TrainingProvenance
from nnunet_wtext.integration import compat, trainer_overrides
from nnunet_wtext.integration.pretrained_argument import get_pretrained_weights_path
from nnunet_wtext.losses.segmentation import SegmentationLoss
from nnunet_wtext.plans.options import Options
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.plans.resolution import get_model_directory, resolve_plan
from nnunet_wtext.plans.topology import build_network
from nnunet_wtext.plans.trainer_network import build_trainer_network
from nnunet_wtext.preprocessing.refresh import refresh_labeled_cases
from nnunet_wtext.training.batches.augmentation_pipeline import AugmentationPipeline
from nnunet_wtext.training.batches.data_loader import PrefetchingDataLoader
from nnunet_wtext.training.batches.sampling import PatchSampler
from nnunet_wtext.training.optimizers import PolyLRScheduler, build_optimizer
from nnunet_wtext.training.run import pretrained
from nnunet_wtext.training.run.cases import FoldSplit, LabeledCases, get_held_out_cases
from nnunet_wtext.training.run.distributed import DistributedContext
from nnunet_wtext.training.run.history import MetricAccumulator
from nnunet_wtext.training.run.signals import StopSignals
from nnunet_wtext.training.run.timer import TrainingTimer
from nnunet_wtext.training.student import init_background_bias, wrap_network
from nnunet_wtext.utils.files import Json
from nnunet_wtext.utils.logs import redirect_logs
from nnunet_wtext.utils.runtime import has_half_precision


class BaseTrainer(nnUNetTrainer, ABC):
    """Replaces nnU-Net's set-up. A method subclasses `WtextTrainer`, not this class."""

    model: nn.Module
    """The student, without wrappers."""
    network: nn.Module
    """`model`, wrapped by `torch.compile` and DDP where they are in use."""
    trained_models: list[nn.Module]
    """The networks that `optimizer` updates."""
    was_initialized: bool
    current_epoch: int
    _best_ema: float | None

    # nnU-Net looks up each parameter of this signature in the locals of its own `__init__`, so the names must match.
    def __init__(
        self,
        plans: Json,
        configuration: str,
        fold: int | str,
        dataset_json: Json,
        device: torch.device = torch.device("cuda"),  # noqa: B008 (nnU-Net requires this signature)
    ) -> None:
        self.distributed_context = DistributedContext(device)
        self.is_resuming = plans.get("continue_training", False)
        self.stop_signals = StopSignals()
        self.plan = self._resolve_plan(Plan.from_plans(plans, configuration, dataset_json))
        resolved_plans = self.plan.to_json() | {"continue_training": self.is_resuming}
        super().__init__(resolved_plans, configuration, fold, self.plan.description, device)

        options = self.plan.options
        self.options = options
        self.device = self.distributed_context.device
        self.folder = Path(self.output_folder)
        # With a time budget, `on_epoch_end` replaces this value after the first epoch.
        self.num_epochs = Options().epochs if options.minutes else options.epochs
        self.num_iterations_per_epoch = options.steps_per_epoch
        self.num_val_iterations_per_epoch = max(1, options.steps_per_epoch // 10)
        self.initial_lr = options.effective_learning_rate
        self.weight_decay = options.effective_weight_decay
        self.inference_allowed_mirroring_axes = self._get_inference_mirror_axes()
        self.mirror_axes = options.mirror_axes
        self.use_half_precision = options.mixed_precision and has_half_precision(self.device)
        self.grad_scaler = torch.amp.GradScaler(self.device.type, enabled=self.device.type == "cuda")

        local_seed = secrets.randbits(32) if options.seed is None else options.seed
        self.seed = self.distributed_context.all_gather(local_seed)[0]
        self.rng = np.random.default_rng(self.seed)
        self.step = 0
        self.timer = TrainingTimer()
        self.metric_accumulator = MetricAccumulator()
        self.history: list[dict[str, float]] = []
        self.data_loader: PrefetchingDataLoader | None = None
        self._pretraining_provenance: list[TrainingProvenance] = []
        self._has_loaded_checkpoint = False
        self._pretrained_loader_stack = contextlib.ExitStack()

    @abstractmethod
    def adapt(self, plan: Plan) -> Plan:
        """Return `plan` with the method's network and patch size."""

    @abstractmethod
    def prepare_labeled_cases(self) -> None:
        """Run the method's own preprocessing of the labeled cases."""

    def progress(self) -> float:
        """Return the completed fraction of the run, from 0 to 1."""
        return self.step / (self.num_epochs * self.num_iterations_per_epoch)

    def _resolve_plan(self, plan: Plan) -> Plan:
        """Refresh stale labeled cases, fill in the unset options of `plan`, and adapt it to the method."""
        Dataset(plan.dataset_name).recover_transaction()
        plan = refresh_labeled_cases(plan)
        defaults: Json = {}
        for trainer_class in reversed(type(self).__mro__):
            defaults |= vars(trainer_class).get("defaults", {})
        if pretrained_path := get_pretrained_weights_path():
            defaults |= pretrained.infer_network_options(pretrained_path, plan.num_channels)
        trainer_name = type(self).__name__
        saved_plans = load_saved_plans(get_model_directory(plan, trainer_name))
        return resolve_plan(plan, trainer_name, defaults, self.adapt, saved_plans)

    def _get_inference_mirror_axes(self) -> tuple[int, ...] | None:
        if self.options.test_mirroring and self.options.mirror_axes:
            return self.options.mirror_axes
        return None

    # Network and optimizer

    def initialize(self) -> None:
        """Build the network, optimizer and loss, and load the file of `-pretrained_weights`."""
        trainer_overrides.check_unsupported_overrides(self, BaseTrainer)
        with redirect_logs(self.print_to_log_file):
            self.distributed_context.configure_cpu_threads()
            self.prepare_labeled_cases()
            self.batch_indices = self.distributed_context.get_local_batch_indices(self.plan.batch_size)
            self.batch_size = len(self.batch_indices)
            self.num_input_channels = self.plan.num_channels
            torch.manual_seed(self.seed)
            self.model = self._build_model()
            self.network = self._wrap_model(self.model)
            self.trained_models = [self.model]
            self.optimizer, self.lr_scheduler = self.configure_optimizers()
            self.criterion = SegmentationLoss(
                self.plan.labels.has_regions, self.configuration_manager.batch_dice, self.is_ddp
            )
            self.loss = self._build_loss() if trainer_overrides.is_loss_overridden(self) else None
            self.generator = torch.Generator(self.device)
            self.non_finite_step_count = torch.zeros((), device=self.device)
            self.was_initialized = True
            if pretrained_path := get_pretrained_weights_path():
                self._load_pretrained_weights(pretrained_path)

    def _build_model(self) -> nn.Module:
        model = build_trainer_network(
            self, self.plans_manager, self.configuration_manager, self.plan, deep_supervision=True
        )
        if self.options.background_logit:
            init_background_bias(model, self.plan.labels, self.options.background_logit)
        if self.is_ddp and self.device.type == "cuda":
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        return model.to(self.device)

    def _wrap_model(self, model: nn.Module) -> nn.Module:
        return wrap_network(model, self.device, compile=self._do_i_compile(), distributed=self.is_ddp)

    def _load_pretrained_weights(self, path: Path) -> None:
        loaded_modules, self._pretraining_provenance = pretrained.load_pretrained_weights(path, self.model)
        held_out_names = get_held_out_cases(self.do_split())
        pretrained.check_validation_leakage(
            path, self._pretraining_provenance, held_out_names, self.labeled_cases.case_index
        )
        # nnU-Net's loader runs next, and requires the file to hold every key of `network`.
        # `on_train_start` closes the stack, which restores the full network.
        self._pretrained_loader_stack.enter_context(compat.support_pretrained_loader(path))
        self._pretrained_loader_stack.callback(setattr, self, "network", self.network)
        self.network = loaded_modules

    @staticmethod
    def build_network_architecture(
        plans_manager: Any,
        configuration_manager: Any,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        """Build the network that the plans describe."""
        architecture = configuration_manager.configuration["architecture"]
        network = build_network(architecture, num_input_channels, num_output_channels, enable_deep_supervision)
        return optimize_for_cpu(network)

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, Any]:
        """Return the optimizer that the options name, and a scheduler that is updated at every step."""
        optimizer = build_optimizer(
            self.options.optimizer,
            self.model,
            learning_rate=self.initial_lr,
            weight_decay=self.weight_decay,
            num_input_channels=self.plan.num_channels,
            use_half_precision=self.use_half_precision,
        )
        return optimizer, PolyLRScheduler(optimizer, self.initial_lr)

    def _get_deep_supervision_scales(self) -> list[Any] | None:
        """Return placeholders: `_build_loss` uses only their number. It gives the last no weight, so 2 is the least."""
        num_scales = len(self.model.get_submodule("decoder.seg_layers"))  # type: ignore[arg-type]
        return [None] * max(2, num_scales) if self.enable_deep_supervision else None

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        """Make the decoder return the logits of every scale, or of the finest only."""
        self.model.get_submodule("decoder").deep_supervision = enabled  # type: ignore[assignment]

    # Split and samplers

    @cached_property
    def labeled_cases(self) -> LabeledCases:
        """The preprocessed labeled cases of all folds."""
        with redirect_logs(self.print_to_log_file):
            return LabeledCases.from_plan(self.plan)

    @cached_property
    def _fold_split(self) -> FoldSplit:
        has_started = bool(list_checkpoints(self.folder))
        with redirect_logs(self.print_to_log_file):
            return self.labeled_cases.resolve_split(self.fold, has_started=has_started)

    def do_split(self) -> FoldSplit:
        """Return the names of this fold's training and validation cases."""
        return self._fold_split

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple[Any, bool, Any, Any]:
        """Return nnU-Net's augmentation settings, with the rotation limit and the mirror axes of the options."""
        rotation, use_dummy_2d, initial_patch_size, _ = (
            super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        )
        self.inference_allowed_mirroring_axes = self._get_inference_mirror_axes()  # nnU-Net has just overwritten it
        if self.options.max_rotation is not None:
            max_angle = math.radians(self.options.max_rotation)
            rotation = (max(rotation[0], -max_angle), min(rotation[1], max_angle))
        return rotation, use_dummy_2d, initial_patch_size, self.options.mirror_axes

    def build_samplers(self) -> tuple[PatchSampler, PatchSampler]:
        """Return the samplers of the training and the validation cases, and set `mirror_axes`."""
        plan = self.plan
        padding_spec = as_segmentation_network(self.model).padding_spec
        rotation, use_dummy_2d, initial_patch_size, self.mirror_axes = (
            self.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        )
        transforms = self.get_training_transforms(
            plan.patch_size,
            rotation,
            None,  # deep_supervision_scales
            None,  # mirror_axes: `losses` mirrors, after any mixing
            use_dummy_2d,
            use_mask_for_norm=self.configuration_manager.use_mask_for_norm,
            foreground_labels=plan.labels.foreground_labels,
            ignore_label=plan.labels.ignore_label,
        )
        train_names, validation_names = self.do_split()
        pipeline = AugmentationPipeline(transforms, initial_patch_size)
        train_cases = self.labeled_cases.get_preprocessed_cases(train_names)
        validation_cases = self.labeled_cases.get_preprocessed_cases(validation_names)
        train_sampler = PatchSampler(train_cases, plan, pipeline, padding_spec=padding_spec)
        validation_sampler = PatchSampler(validation_cases, plan, pipeline=None, padding_spec=padding_spec)
        return train_sampler, validation_sampler
