"""Patch-free training combined with bidirectional copy-paste."""

from nnunet_wtext.trainers.bcp import nnUNetTrainerBCP
from nnunet_wtext.trainers.patch_free import nnUNetTrainerPatchFree


class nnUNetTrainerPatchFreeBCP(nnUNetTrainerBCP, nnUNetTrainerPatchFree):
    """Trains on the batches of BCP, with the plan, network and losses of patch-free training."""
