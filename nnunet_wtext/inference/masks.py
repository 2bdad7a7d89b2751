"""Convert logits to a mask on the grid of the original scan, within a memory budget, and write it."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnunet_wtext.datasets.dataset_json import get_declared_labels
from nnunet_wtext.inference.postprocessing import keep_largest_component
from nnunet_wtext.integration import compat
from nnunet_wtext.io.label_table import LabelTable
from nnunet_wtext.io.masks import supports_colors
from nnunet_wtext.io.reader_geometry import GEOMETRY_KEY, ReaderGeometry, write_mask
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.preprocessing.resampling import (
    MAX_SLAB_BYTES,
    get_anisotropic_axis,
    resample_and_argmax,
    resample_in_slabs,
)
from nnunet_wtext.utils import files

WRITTEN_BY_MARKER = {"written_by": "nnunet_wtext"}
"""Added to the sidecar files of masks, so that a later run can identify them."""


class MaskWriter:
    """Reverts resampling, cropping and transposition as nnU-Net's export does, one slab at a time.

    Args:
        plan: The plan that the scans were preprocessed with.
        max_slab_bytes: The bound on the working memory of resampling.
        postprocessing: For each step, the labels of whose union only the largest component is kept.
        keep_labels: Write nnU-Net's labels, and not the user's values or colours.
    """

    def __init__(
        self,
        plan: Plan,
        max_slab_bytes: int = MAX_SLAB_BYTES,
        postprocessing: Sequence[Sequence[int]] = (),
        *,
        keep_labels: bool = False,
    ) -> None:
        self.plan = plan
        self.label_manager = plan.labels
        self.max_slab_bytes = max_slab_bytes
        self.postprocessing = postprocessing
        self.label_table = LabelTable({}, None) if keep_labels else get_declared_labels(plan.description)

    @cached_property
    def reader(self) -> Any:
        """The nnU-Net image reader and writer that the plans name."""
        return self.plan.plans_manager.image_reader_writer_class()

    @torch.inference_mode()
    def convert_logits_to_mask(
        self, logits: Tensor, properties: dict[str, Any], probabilities: bool = False
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the (z, y, x) mask and, with `probabilities`, the (classes, z, y, x) probability maps.

        `logits` is on the network's grid, and `properties` is nnU-Net's record of the scan's preprocessing.
        """
        label_manager = self.label_manager
        cropped_shape = properties["shape_after_cropping_and_before_resampling"]
        full_shape = properties["shape_before_cropping"]
        crop = tuple(slice(*bounds) for bounds in properties["bbox_used_for_cropping"])
        scan_spacing, network_spacing = self.plan.get_resampling_spacings(properties["spacing"])
        if not self.plan.resamples_linearly:
            resample = self.plan.configuration_manager.resampling_fn_probabilities
            logits = torch.as_tensor(resample(logits.cpu(), cropped_shape, network_spacing, scan_spacing))

        mask = np.zeros(full_shape, dtype=np.uint8 if max(label_manager.all_labels) < 255 else np.uint16)
        probability_maps = None
        if probabilities:
            probability_maps = np.zeros((len(logits), *full_shape), dtype=np.float32)
            if not label_manager.has_regions:
                probability_maps[0] = 1  # voxels outside the crop are background

        anisotropic_axis = get_anisotropic_axis(network_spacing, scan_spacing)
        if logits.is_cpu and not probabilities and not label_manager.has_regions:
            resample_and_argmax(logits, cropped_shape, anisotropic_axis, mask[crop])
        else:
            for rows, slab in resample_in_slabs(logits, cropped_shape, anisotropic_axis, self.max_slab_bytes):
                if label_manager.has_regions:
                    slab_labels = label_manager.convert_logits_to_segmentation(slab)
                else:
                    slab_labels = slab.max(0).indices
                mask[crop][rows] = slab_labels.cpu().numpy()
                if probability_maps is not None:
                    probability_maps[:, *crop][:, rows] = label_manager.apply_inference_nonlin(slab).cpu().numpy()
        for label_values in self.postprocessing:
            keep_largest_component(mask, label_values)

        axes = self.plan.transpose_backward
        if probability_maps is not None:
            probability_maps = probability_maps.transpose(0, *[axis + 1 for axis in axes])
        return mask.transpose(axes), probability_maps

    def write_logits(
        self, logits: Tensor, properties: dict[str, Any], stem: Path, file_ending: str, probabilities: bool = False
    ) -> Path:
        """Convert `logits` to a mask, write it with `save_mask`, and return its path."""
        mask, probability_maps = self.convert_logits_to_mask(logits, properties, probabilities)
        return self.save_mask(mask, probability_maps, properties, stem, file_ending)

    def save_mask(
        self,
        mask: np.ndarray,
        probability_maps: np.ndarray | None,
        properties: dict[str, Any],
        stem: Path,
        file_ending: str,
    ) -> Path:
        """Write any `probability_maps`, then `mask` to `stem` + `file_ending`, and return the mask's path."""
        if probability_maps is not None:
            self._save_probabilities(probability_maps, properties, stem)
        path = Path(f"{stem}{file_ending}")
        with files.write_atomically(path) as temporary_path:
            if GEOMETRY_KEY in properties:
                encode = partial(self.label_table.encode_mask, supports_colors=supports_colors(path))
                write_mask(temporary_path, mask, properties, encode)
            else:
                encoded = self.label_table.encode_mask(mask, supports_colors=False)
                self.reader.write_seg(encoded, str(temporary_path), properties)
        return path

    def _save_probabilities(self, probability_maps: np.ndarray, properties: dict[str, Any], stem: Path) -> None:
        """Write the .npz and properties files that `nnUNetv2_ensemble` reads."""
        if GEOMETRY_KEY in properties and self.plan.reader != self.plan.nnunet_reader:
            geometry = ReaderGeometry(self.plan.nnunet_reader)
            probability_maps, properties = geometry.reorient_probabilities(probability_maps, properties)
        with files.write_atomically(Path(f"{stem}.npz")) as temporary_path:
            np.savez_compressed(temporary_path, probabilities=probability_maps)
        with files.write_atomically(Path(f"{stem}{compat.PROPERTIES_SUFFIXES[0]}")) as temporary_path:
            compat.save_properties(properties | WRITTEN_BY_MARKER, temporary_path)
