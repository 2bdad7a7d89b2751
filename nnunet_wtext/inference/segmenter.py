"""Segment images in memory."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, overload

import numpy as np
import SimpleITK as sitk
from nibabel.spatialimages import SpatialImage

from nnunet_wtext.datasets.cases import Case, validate_scans
from nnunet_wtext.datasets.dataset_json import get_declared_labels
from nnunet_wtext.datasets.label_table import get_user_labels
from nnunet_wtext.errors import WtextError
from nnunet_wtext.inference.array_geometry import convert_to_scan
from nnunet_wtext.inference.masks import MaskWriter
from nnunet_wtext.inference.model import Model
from nnunet_wtext.inference.storage_orientation import get_storage_direction
from nnunet_wtext.inference.summary import QualityReport, assess_prediction
from nnunet_wtext.io.nifti import build_nifti_image
from nnunet_wtext.io.reader_geometry import restore_axis_order
from nnunet_wtext.io.scan import Scan
from nnunet_wtext.utils.runtime import find_device


class Segmenter:
    """A loaded model that segments images in memory. Create one with `nnunet_wtext.load`."""

    def __init__(self, model: Model, *, device: str | None, mirror: bool, postprocess: bool, half: bool) -> None:
        if not model.plan.reader_geometry.is_supported:
            raise WtextError(f"The model's reader, {model.plan.reader}, supports only files. Use `wtext predict`.")
        self._model = model
        self._writer = MaskWriter(model.plan, postprocessing=model.postprocessing if postprocess else [])
        self._predictor = model.build_predictor(find_device(device), mirror=mirror, half=half)
        permutation = model.training_statistics.axis_permutation
        self._array_direction = get_storage_direction(model.plan.reader_geometry, permutation)

    @property
    def labels(self) -> dict[str, Any]:
        """The value or the color of each class in the masks, by name."""
        return get_user_labels(self._model.plan.description)

    @overload
    def predict(
        self, image: np.ndarray | Sequence[np.ndarray], *, affine: Any = None, spacing: Sequence[float] | None = None
    ) -> np.ndarray: ...
    @overload
    def predict[I: (sitk.Image, SpatialImage)](self, image: I | Sequence[I]) -> I: ...
    def predict(self, image: Any, *, affine: Any = None, spacing: Sequence[float] | None = None) -> Any:
        """Return the mask of `image`, as the same type of object on the same grid.

        Args:
            image: A SimpleITK image, a nibabel image or an array, or a list of them with one per channel.
                An array needs either `affine` or `spacing`.
            affine: The 4x4 matrix, in mm, of an array in nibabel's layout: (x, y, z), then any channels.
            spacing: The voxel size in mm along each axis of an array in SimpleITK's or Pillow's layout: (z, y, x) or
                (y, x), then any channels. Its axes are taken to point as in most of the training scans' files.
        """
        return self._segment_image(image, affine, spacing)[0]

    def predict_with_report(
        self, image: Any, *, affine: Any = None, spacing: Sequence[float] | None = None
    ) -> tuple[Any, QualityReport]:
        """Return the result of `predict`, and the flags and measurements that summary.csv would have for it."""
        mask, assess = self._segment_image(image, affine, spacing)
        return mask, assess()

    def _segment_image(
        self, image: Any, affine: Any, spacing: Sequence[float] | None
    ) -> tuple[Any, Callable[[], QualityReport]]:
        """Return the mask, and a function that assesses it."""
        images = list(image) if isinstance(image, list | tuple) else [image]
        if not images:
            raise WtextError("`image` is an empty list: expected one image for each channel.")
        paths = tuple(Path(f"image_{index:04d}") for index in range(len(images)))
        scans = [
            convert_to_scan(path, channel, affine, spacing, self._array_direction)
            for path, channel in zip(paths, images, strict=True)
        ]
        scans = validate_scans(Case("image", paths), scans, self._model.plan.num_channels)
        preprocessed = self._model.preprocess_scans(scans)
        network_input, properties = preprocessed
        logits = self._predictor.predict_logits(network_input)
        labels, _ = self._writer.convert_logits_to_mask(logits, properties)
        assess = partial(assess_prediction, self._model, preprocessed, logits, labels, with_overlay=False)

        mask = restore_axis_order(labels, properties)
        if scans[0].header.dimensions == 2:
            mask = mask[0]
        label_table = get_declared_labels(self._model.plan.description)
        mask = label_table.encode_mask(mask, supports_colors=not isinstance(images[0], SpatialImage))
        return _convert_to_input_type(mask, images[0], scans[0], reverse_axes=affine is not None), assess


def _convert_to_input_type(mask: np.ndarray, image: Any, scan: Scan, *, reverse_axes: bool) -> Any:
    """Return `mask` with the type and geometry of `image`. A first axis of colors becomes the last.

    `reverse_axes` gives an array nibabel's layout.
    """
    if isinstance(image, SpatialImage):
        return build_nifti_image(mask, scan.affine, scan.header)
    if reverse_axes:
        return mask.T
    ndim = scan.header.dimensions
    is_rgb = mask.ndim > ndim
    if is_rgb:
        mask = np.moveaxis(mask, 0, -1)
    if isinstance(image, np.ndarray):
        return mask
    direction = np.reshape(image.GetDirection(), (image.GetDimension(), -1))
    itk_mask = sitk.GetImageFromArray(mask, isVector=is_rgb)
    itk_mask.SetSpacing(image.GetSpacing()[:ndim])
    itk_mask.SetOrigin(image.GetOrigin()[:ndim])
    itk_mask.SetDirection(direction[:ndim, :ndim].ravel().tolist())
    return itk_mask
