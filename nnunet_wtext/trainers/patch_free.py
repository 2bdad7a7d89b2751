"""Patch-free training (Wang et al., MICCAI 2021): the whole volume in one forward pass."""

import os
from typing import ClassVar

from nnunet_wtext.architectures.interface import NetworkOutputs
from nnunet_wtext.architectures.patch_free import PatchFreeNet
from nnunet_wtext.checkpoints.paths import list_checkpoints
from nnunet_wtext.datasets.layout import FINGERPRINT_FILE, Dataset
from nnunet_wtext.losses.task_fusion import (
    compute_spatial_similarity_loss,
    compute_target_enhanced_loss,
    fuse_foreground,
)
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.plans.whole_volume import describe_whole_volume, plan_whole_volume
from nnunet_wtext.preprocessing.coarse_grid import check_dice_upper_bounds, preprocess_on_coarse_grid
from nnunet_wtext.trainers.adapter import Terms, WtextTrainer
from nnunet_wtext.training.batches.batch import Batch
from nnunet_wtext.utils.files import Json, read_json


class nnUNetTrainerPatchFree(WtextTrainer):
    """Trains on whole volumes, with optional super-resolution and task fusion losses."""

    defaults: ClassVar[Json] = {"test_mirroring": False, "stem": "haar"}
    model: PatchFreeNet

    def adapt(self, plan: Plan) -> Plan:
        """Return a plan whose patch covers a whole volume."""
        fingerprint = read_json(Dataset(plan.dataset_name).preprocessed / FINGERPRINT_FILE)
        return plan_whole_volume(plan, fingerprint, self.distributed_context.world_size)

    def prepare_labeled_cases(self) -> None:
        """Check that the plan's grid preserves every class, and preprocess the cases if it is coarser than planned."""
        self.print_to_log_file(describe_whole_volume(self.plan))
        if not list_checkpoints(self.folder):
            check_dice_upper_bounds(self.plan)
        if self.plan.planned_spacing:
            preprocess_on_coarse_grid(self.plan)

    def loss_terms(self, outputs: NetworkOutputs, batch: Batch) -> Terms:
        """Add the super-resolution, guidance and task fusion terms, if the network restores the image."""
        terms = super().loss_terms(outputs, batch)
        if outputs.super_resolution is None:
            return terms
        options = self.options
        squared_error = (outputs.super_resolution - batch.clean).square()
        terms["super-resolution"] = (options.sr_weight, squared_error.mean())
        if self.model.guidance is not None:
            guidance_loss = self.model.guidance.crop_center(squared_error).sum() / squared_error.numel()
            terms["guidance"] = (options.guidance_weight, guidance_loss)
        if options.target_weight or options.similarity_weight:
            has_regions = self.criterion.regions
            probabilities = self.criterion.to_probabilities(outputs.main[0])
            prediction = fuse_foreground(probabilities, outputs.super_resolution, batch.weight, regions=has_regions)
            reference = fuse_foreground(batch.target, batch.clean, batch.weight, regions=has_regions)
            terms["target-enhanced"] = (options.target_weight, compute_target_enhanced_loss(prediction, reference))
            terms["similarity"] = (options.similarity_weight, compute_spatial_similarity_loss(prediction, reference))
        return terms

    def _do_i_compile(self) -> bool:
        """Compile in 3D only if nnUNet_compile asks: the input size varies, and dynamic shapes compile slowly."""
        if self.plan.num_dimensions != 2 and "nnUNet_compile" not in os.environ:
            return False
        return super()._do_i_compile()
