"""A typed interface to the parts of nnU-Net's label manager that the plugin uses."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

Region = int | tuple[int, ...]


class LabelManager(Protocol):
    """See `nnunetv2.utilities.label_handling.label_handling.LabelManager`."""

    has_regions: bool
    all_labels: list[int]
    """Without the ignore label."""
    foreground_labels: list[int]
    foreground_regions: list[Region]
    regions_class_order: Sequence[int]
    ignore_label: int | None
    num_segmentation_heads: int

    def apply_inference_nonlin(self, logits: Tensor) -> Tensor:
        """Convert (heads, *spatial) logits to probabilities: sigmoid for regions, otherwise softmax."""

    def convert_logits_to_segmentation(self, logits: Tensor) -> Tensor:
        """Convert (heads, *spatial) logits to a mask of label values."""
