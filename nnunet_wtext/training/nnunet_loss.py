"""Call a loss that is written for nnU-Net on the plugin's batches."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nnunet_wtext.losses.segmentation import downsample_target
from nnunet_wtext.plans.labels import LabelManager
from nnunet_wtext.training.batches.batch import Batch


def compute_nnunet_loss(
    loss: Callable[..., Tensor], scales: Sequence[Tensor], batch: Batch, labels: LabelManager, deep_supervision: bool
) -> Tensor:
    """Call an nnU-Net `loss` on `scales`, the logits from the highest resolution to the lowest."""
    target = _to_nnunet_target(batch, labels)
    if not deep_supervision:
        return loss(scales[0].float(), target)
    return loss([logits.float() for logits in scales], [downsample_target(target, logits) for logits in scales])


def _to_nnunet_target(batch: Batch, labels: LabelManager) -> Tensor:
    """Return a label map or, with regions, one channel per region and a last one for any ignore label."""
    if labels.has_regions:
        if labels.ignore_label is None:
            return batch.target
        return torch.cat((batch.target, batch.weight == 0), 1)
    label_map = batch.target.max(1, keepdim=True).indices.short()
    if labels.ignore_label is None:
        return label_map
    return label_map.masked_fill(batch.weight == 0, labels.ignore_label)
