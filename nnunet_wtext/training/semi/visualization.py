"""A montage of the teacher's predictions on unlabeled scans."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from nnunet_wtext.architectures.interface import as_segmentation_network
from nnunet_wtext.training.batches.sampling import PatchSampler
from nnunet_wtext.utils import files
from nnunet_wtext.utils.slice_overlay import extract_slice_overlay
from nnunet_wtext.utils.visualization import plot_montage, render_png

MAX_MONTAGE_SCANS = 12
MAX_MONTAGE_COLUMNS = 4


@torch.no_grad()
def save_pseudo_label_montage(
    path: Path, teacher: nn.Module, unlabeled_sampler: PatchSampler, device: torch.device
) -> None:
    """Write a PNG with one overlaid slice per scan. Every call uses the same patches, without augmentation."""
    plan = unlabeled_sampler.plan
    sampler = PatchSampler(
        unlabeled_sampler.cases,
        plan,
        padding_spec=unlabeled_sampler.padding_spec,
        foreground_prior=unlabeled_sampler.foreground_prior,
    )
    network = as_segmentation_network(teacher)
    num_scans = min(MAX_MONTAGE_SCANS, len(sampler.cases))
    spacing = np.array([1, *plan.spacing][-3:])  # a 2D patch is one slice
    overlays = []
    for spec in sampler.sample_patches([0], num_scans, range(num_scans), oversample_fraction=1):
        crops = sampler.crop_patches([spec._replace(allow_out_of_bounds=False)], spec.size)
        image = crops.untransformed.image
        logits = network.compute_logits(image.to(device))[0].float()
        labels = plan.labels.convert_logits_to_segmentation(logits)
        image_array = image[0, 0].cpu().numpy().reshape(spec.size)
        label_array = labels.cpu().numpy().reshape(spec.size)
        overlays.append(extract_slice_overlay(spec.volume.case.name, image_array, label_array, spacing))
    figure = plot_montage(overlays, min(MAX_MONTAGE_COLUMNS, num_scans))
    files.write_bytes(path, render_png(figure))
