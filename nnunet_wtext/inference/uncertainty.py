"""Estimate a model's uncertainty as the disagreement of its masks across folds, flips and resolutions."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from nnunet_wtext.checkpoints.schema import StateDict
from nnunet_wtext.inference.model import Model
from nnunet_wtext.inference.predictor import Predictor
from nnunet_wtext.losses.segmentation import SegmentationLoss
from nnunet_wtext.utils.dice import compute_dice

DOWNSAMPLING_FACTOR = 0.75


def _compute_class_dice(prediction: Tensor, reference: Tensor) -> list[float]:
    """Return the Dice of each class of two boolean (classes, ...) masks. It is NaN for a class that is in neither."""
    scores = []
    for predicted_class, reference_class in zip(prediction, reference, strict=True):
        tp = (predicted_class & reference_class).count_nonzero()  # sum() would copy the mask to int64
        fp = predicted_class.count_nonzero() - tp
        fn = reference_class.count_nonzero() - tp
        scores.append(float(compute_dice(tp, fp, fn)))
    return scores


def compute_mask_disagreement(reference: Tensor, predictions: Iterable[Tensor]) -> float:
    """Return 1 - Dice against `reference`, averaged over `predictions` and classes. Masks are boolean (classes, ...).

    If all masks are empty the result is 1, because an empty prediction is usually a failure.
    """
    dice = torch.tensor([_compute_class_dice(prediction, reference) for prediction in predictions])
    return 1 - float(dice.nanmean().nan_to_num(0))


def _resize_volume(volume: Tensor, shape: Sequence[int]) -> Tensor:
    return F.interpolate(volume[None], list(shape), mode="trilinear")[0]


class UncertaintyEstimator:
    """Compares the mask of the first fold with those of the other folds, of its teacher and of perturbed inputs."""

    def __init__(self, model: Model, device: torch.device) -> None:
        def build_predictor(weights: StateDict) -> Predictor:
            return model.build_predictor(device, mirror=False, networks=[model.build_network(weights)])

        self.plan = model.plan
        self.loss = SegmentationLoss(regions=model.plan.labels.has_regions)  # only converts logits to masks
        self.student, *self.other_folds = [build_predictor(weights) for weights in model.weights.values()]
        first_fold = next(iter(model.weights))
        teacher_weights = model.teacher_weights.get(first_fold)
        self.teacher = build_predictor(teacher_weights) if teacher_weights else self.student
        self.mirror_axes = model.plan.settings.get("mirror_axes", model.mirror_axes) or ()

    def compute_disagreement(self, image: Tensor) -> float:
        """Return the disagreement, from 0 to 1, on a (channels, z, y, x) network input."""
        reference = self._convert_to_masks(self.student.predict_logits(image))
        predictions = map(self._convert_to_masks, self._iterate_perturbed_logits(image))
        return compute_mask_disagreement(reference, predictions)

    def _convert_to_masks(self, logits: Tensor) -> Tensor:
        one_hot = self.loss.logits_to_one_hot(logits[None])
        return self.loss.select_foreground(one_hot)[0].cpu()

    def _iterate_perturbed_logits(self, image: Tensor) -> Iterator[Tensor]:
        first_patch_dim = 4 - self.plan.num_dimensions
        for predictor in self.other_folds:
            yield predictor.predict_logits(image)
        for axis in self.mirror_axes:
            dim = first_patch_dim + axis
            yield self.teacher.predict_logits(image.flip(dim)).flip(dim)
        if not self.mirror_axes and self.teacher is not self.student:
            yield self.teacher.predict_logits(image)
        patch_axis_sizes = [max(1, round(DOWNSAMPLING_FACTOR * size)) for size in image.shape[first_patch_dim:]]
        downsampled_shape = [*image.shape[1:first_patch_dim], *patch_axis_sizes]
        logits = self.student.predict_logits(_resize_volume(image, downsampled_shape)).cpu().float()
        yield _resize_volume(logits, image.shape[1:])
