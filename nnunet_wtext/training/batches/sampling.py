"""Sample and crop patches as nnU-Net does, but reproducibly: a patch depends only on its seed."""

import random
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader

from nnunet_wtext.architectures.padding import PaddingSpec
from nnunet_wtext.datasets.preprocessed import PreprocessedCase, report_damaged_case
from nnunet_wtext.integration import compat
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.training.batches.augmentation import Crops, SubBatch
from nnunet_wtext.training.batches.augmentation_pipeline import AugmentationPipeline
from nnunet_wtext.training.batches.boxes import Box, compute_source_box, to_affine_grid_matrix
from nnunet_wtext.training.batches.store import Volume, VolumeStore

CropFractions = Sequence[float]
"""Per axis, the fraction of a scan that a whole-volume patch must contain."""
FULL_SCAN_FRACTIONS = (1, 1, 1)
CROP_FRACTION = 0.55
"""The fraction that remains of a cropped axis. The option `cut_share` is the probability of cropping it."""
MIN_FOREGROUND_PATCH_FRACTION = 0.6
"""Foreground is rare if a smaller fraction of random labeled patches contains any."""
Allocator = Callable[[list[int], torch.dtype], torch.Tensor]


def allocate_tensor(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """Allocate an uninitialized tensor in this process's memory. This is the default `Allocator`."""
    return torch.empty(shape, dtype=dtype)


class PatchSpec(NamedTuple):
    """A patch to crop. `seed` determines its position and its augmentation."""

    volume: Volume
    seed: int
    force_foreground: bool
    size: np.ndarray
    """The minimum (z, y, x) size of the patch."""
    allow_out_of_bounds: bool = True
    """Whether it may extend past the scan, as nnU-Net's patches do when centered on foreground near a border."""


class _SingleLocation(NamedTuple):
    """Implements nnU-Net's store of foreground locations for an unlabeled case, with one voxel."""

    voxel: np.ndarray

    def eligible_classes(self, identifier: str) -> list[int]:
        return [1]

    def all_locations(self, identifier: str, class_key: int) -> np.ndarray:
        return self.voxel[None]

    def sample(self, identifier: str, class_key: int) -> np.ndarray:
        return self.voxel


def _sample_voxels(voxels: np.ndarray, count: int) -> np.ndarray:
    """Return `count` of the (N, 3) `voxels`, evenly spread, since nnU-Net's store sorts them."""
    return voxels[np.arange(count) * len(voxels) // count]


class PatchSampler:
    """Samples patches from preprocessed cases. Sizes always have three axes: a 2D patch is one slice.

    Args:
        pipeline: The augmentation, or None for none.
        padding_spec: If given, a patch is a whole scan or a fraction of it, padded for the network and no larger
            than the plan's patch size.
        foreground_prior: For unlabeled cases, which have no foreground to oversample: (N, 3) foreground points of
            the labeled cases, as fractions of the volume's shape.
    """

    def __init__(
        self,
        cases: Sequence[PreprocessedCase],
        plan: Plan,
        pipeline: AugmentationPipeline | None = None,
        *,
        padding_spec: PaddingSpec | None = None,
        foreground_prior: np.ndarray | None = None,
    ) -> None:
        self.cases = list(cases)
        self.plan = plan
        self.pipeline = pipeline
        self.padding_spec = padding_spec
        self.foreground_prior = foreground_prior
        initial_size = pipeline.initial_size if pipeline and not padding_spec else plan.patch_size
        dataset_stub = SimpleNamespace(identifiers=[case.name for case in cases])
        self.bbox_sampler = nnUNetDataLoader(
            dataset_stub,
            batch_size=1,
            patch_size=initial_size,
            final_patch_size=plan.patch_size,
            label_manager=plan.labels,
        )
        if foreground_prior is not None:
            self.bbox_sampler.has_ignore = False
        self.size = np.array(self.bbox_sampler.final_patch_size)
        self.initial_size = np.array(self.bbox_sampler.patch_size)
        self.store = VolumeStore()
        self.locations = compat.open_foreground_locations(cases[0].directory)

    @property
    def samples_whole_volumes(self) -> bool:
        """Whether each patch is a 3D scan, so that its size depends on the case."""
        return self.padding_spec is not None and self.plan.num_dimensions == 3

    def create_unlabeled_sampler(
        self, scans: Sequence[PreprocessedCase], max_cases: int = 50, points_per_class: int = 200
    ) -> "PatchSampler":
        """Create a sampler of unlabeled `scans`, with a foreground prior from up to `max_cases` of `self.cases`."""
        points = [np.empty((0, 3))]
        for case in self.cases[:max_cases]:
            shape = self.store[case].shape
            with report_damaged_case(*case):
                for class_key in self.locations.eligible_classes(case.name):
                    if class_key != self.bbox_sampler.annotated_classes_key:
                        voxels = self.locations.all_locations(case.name, class_key)
                        points.append((_sample_voxels(voxels, points_per_class) + 0.5) / shape)
        return PatchSampler(
            scans, self.plan, self.pipeline, padding_spec=self.padding_spec, foreground_prior=np.concatenate(points)
        )

    def estimate_foreground_fraction(self, num_patches: int = 48) -> float:
        """Return the fraction of `num_patches` randomly placed, unaugmented patches that contain foreground."""
        if self.samples_whole_volumes:
            return 1.0
        sampler = PatchSampler(self.cases, self.plan, padding_spec=self.padding_spec)
        sampler.store = self.store
        foreground_labels = self.plan.labels.foreground_labels
        has_foreground = []
        for spec in sampler.sample_patches([0], num_patches, range(num_patches), oversample_fraction=0):
            labels = sampler.crop_patches([spec], spec.size).untransformed.labels
            has_foreground.append(np.isin(labels, foreground_labels).any())
        return float(np.mean(has_foreground))

    def sample_patches(
        self,
        seed: Sequence[int],
        batch_size: int,
        batch_indices: range,
        oversample_fraction: float,
        crop_fractions: CropFractions = FULL_SCAN_FRACTIONS,
    ) -> list[PatchSpec]:
        """Sample a batch, and return its patches at `batch_indices`. Cases repeat only if there are too few.

        The last `oversample_fraction` of the batch is centered on foreground.
        """
        rng = np.random.default_rng(seed)
        distinct_indices = rng.choice(len(self.cases), min(batch_size, len(self.cases)), replace=False)
        case_indices = np.resize(distinct_indices, batch_size)
        patch_seeds = rng.integers(2**32, size=batch_size)
        first_foreground_index = round(batch_size * (1 - oversample_fraction))
        specs = []
        for index in batch_indices:
            volume = self.store[self.cases[case_indices[index]]]
            size = self.size
            if self.padding_spec and self.samples_whole_volumes:
                cropped_shape = (volume.shape * crop_fractions).astype(int).tolist()
                size = np.minimum(size, self.padding_spec.compute_padded_shape(cropped_shape))
            force_foreground = index >= first_foreground_index
            specs.append(PatchSpec(volume, int(patch_seeds[index]), force_foreground, size))
        return specs

    def sample_crop_fractions(self, seed: Sequence[int]) -> CropFractions:
        """Sample the crop fractions of one step. Its patches share them, since all are padded to the largest."""
        is_cropped = np.random.default_rng(seed).uniform(size=3) < self.plan.options.cut_share
        return np.where(is_cropped, CROP_FRACTION, 1).tolist()

    def crop_patches(
        self, specs: Sequence[PatchSpec], size: np.ndarray, allocate: Allocator = allocate_tensor
    ) -> Crops:
        """Read the voxels that patches of `size` need, and sample the augmentation that the device will apply."""
        pipeline = self.pipeline
        if pipeline and not pipeline.runs_on_device:
            return self._crop_and_augment(specs, size, pipeline)
        num_channels = self.plan.num_channels
        untransformed_boxes = []
        source_boxes = []
        matrices_and_centers = []
        params_per_patch = []
        for batch_index, spec in enumerate(specs):
            corner = self._seed_and_sample_corner(spec, size)
            box = Box(batch_index, spec.volume, low=corner, high=corner + size)
            matrix = None
            if pipeline:
                matrix = pipeline.sample_affine_matrix()
                params_per_patch.append(pipeline.sample_intensity_params(num_channels, self.plan.num_dimensions))
            if matrix is None:
                untransformed_boxes.append(box)
            else:
                source_box = compute_source_box(box, matrix)
                source_boxes.append(source_box)
                matrices_and_centers.append((matrix, corner + size / 2 - source_box.low))
        source_size = size
        if source_boxes:
            source_size = np.max([box.high - box.low for box in source_boxes], axis=0)
        affine_transformed = self._read_boxes(source_boxes, source_size, allocate)
        grid_matrices = [
            to_affine_grid_matrix(matrix, center, size, source_size) for matrix, center in matrices_and_centers
        ]
        return Crops(
            untransformed=self._read_boxes(untransformed_boxes, size, allocate),
            affine_transformed=affine_transformed,
            affine_matrices=np.array(grid_matrices),
            max_label=int(affine_transformed.labels.numpy().max(initial=0)),
            intensity_params=pipeline.collate_intensity_params(params_per_patch, num_channels) if pipeline else [],
            masked_channels=pipeline.masked_channels if pipeline else [],
        )

    def _crop_and_augment(self, specs: Sequence[PatchSpec], size: np.ndarray, pipeline: AugmentationPipeline) -> Crops:
        """Run the whole `pipeline` in this process, which leaves nothing for the device to apply."""
        final_size = size[-self.plan.num_dimensions :].tolist()
        crop_size = pipeline.get_crop_size(final_size, whole_volume=self.padding_spec is not None)
        box_size = np.array([1, *crop_size][-3:])
        images = []
        label_maps = []
        for spec in specs:
            low = self._seed_and_sample_corner(spec, size) - (box_size - size) // 2
            random.seed(spec.seed)
            torch.default_generator.manual_seed(spec.seed)
            crop = self._read_boxes([Box(0, spec.volume, low=low, high=low + box_size)], box_size)
            image, labels = pipeline.apply_transforms(crop.image[0], crop.labels[0], final_size)
            images.append(image)
            label_maps.append(labels)
        return Crops(
            untransformed=SubBatch(np.arange(len(specs)), torch.stack(images), torch.stack(label_maps)),
            affine_transformed=self._read_boxes([], size),
            affine_matrices=np.empty(0),
            max_label=0,
            intensity_params=[],
            masked_channels=[],
        )

    def _read_boxes(self, boxes: Sequence[Box], size: np.ndarray, allocate: Allocator = allocate_tensor) -> SubBatch:
        image = allocate([len(boxes), self.plan.num_channels, *size.tolist()], torch.float32)
        labels = allocate([len(boxes), 1, *size.tolist()], torch.int16)
        for box, sample_image, sample_labels in zip(boxes, image.numpy(), labels.numpy(), strict=True):
            box.volume.copy_box(box.low, box.high, sample_image, sample_labels)
        if self.plan.num_dimensions == 2:
            image = image.squeeze(2)
            labels = labels.squeeze(2)
        return SubBatch(np.array([box.batch_index for box in boxes], int), image, labels)

    def _seed_and_sample_corner(self, spec: PatchSpec, size: np.ndarray) -> np.ndarray:
        """Seed NumPy's global generator, which nnU-Net and batchgenerators use, and sample the patch's low corner."""
        np.random.seed(spec.seed)
        case = spec.volume.case
        shape = spec.volume.shape
        locations = self.locations
        if self.foreground_prior is not None:
            if len(self.foreground_prior):
                point = self.foreground_prior[np.random.randint(len(self.foreground_prior))]
            else:
                point = np.random.uniform(size=3)
            locations = _SingleLocation((point * shape).astype(int))
        with report_damaged_case(*case):
            initial_corner = compat.sample_bbox_corner(
                self.bbox_sampler, locations, case.name, shape, spec.force_foreground
            )
        corner = initial_corner + (self.initial_size - self.size) // 2
        # Between these bounds, the patch contains as much of the scan as fits.
        min_corner = np.minimum(shape - size, 0)
        max_corner = np.maximum(shape - size, 0)
        if self.padding_spec:
            axes = slice(-self.plan.num_dimensions, None)
            corner[axes] = np.random.randint(min_corner, max_corner + 1)[axes]
        if not spec.allow_out_of_bounds:
            corner = corner.clip(min_corner, max_corner)
        return corner
