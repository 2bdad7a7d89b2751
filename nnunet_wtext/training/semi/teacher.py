"""The mean teacher and its pseudo-labels."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from nnunet_wtext.architectures.interface import LogitsModule
from nnunet_wtext.losses.segmentation import SegmentationLoss
from nnunet_wtext.training.semi.components import ComponentFilter
from nnunet_wtext.training.student import compile_module, has_variable_input_size


class Labeler:
    """Runs `network` without gradients, to label unlabeled patches."""

    def __init__(self, network: nn.Module, compile: bool = False) -> None:
        self.network = network
        self._forward: nn.Module = LogitsModule(network)
        if compile:
            self._forward = compile_module(self._forward, static=not has_variable_input_size(network))

    @torch.no_grad()
    def predict_logits(self, image: Tensor, flipped_axes: Sequence[int] = ()) -> Tensor:
        """Predict on `image` flipped along the spatial axes `flipped_axes`, and flip the logits back."""
        if not flipped_axes:
            return self._forward(image)
        dims = [axis + 2 for axis in flipped_axes]
        return self._forward(image.flip(dims)).flip(dims)


class Teacher(Labeler):
    """An exponential moving average of the student. It is not a submodule, so nnU-Net's predictor never loads it."""

    def __init__(self, student: nn.Module, decay: float, compile: bool = False) -> None:
        super().__init__(deepcopy(student).eval().requires_grad_(False), compile)
        self.decay = decay
        self._teacher_tensors: list[Tensor] = []
        self._student_tensors: list[Tensor] = []
        self._integer_pairs: list[tuple[Tensor, Tensor]] = []
        for teacher_tensor, student_tensor in zip(_list_tensors(self.network), _list_tensors(student), strict=True):
            if teacher_tensor.is_floating_point():
                self._teacher_tensors.append(teacher_tensor)
                self._student_tensors.append(student_tensor)
            else:
                self._integer_pairs.append((teacher_tensor, student_tensor))

    @torch.no_grad()
    def update(self) -> None:
        """Set `teacher = decay * teacher + (1 - decay) * student`. Integer buffers are copied."""
        torch._foreach_lerp_(self._teacher_tensors, self._student_tensors, 1 - self.decay)
        for teacher_tensor, student_tensor in self._integer_pairs:
            teacher_tensor.copy_(student_tensor)


def _list_tensors(network: nn.Module) -> list[Tensor]:
    """List each parameter and buffer once. `state_dict` lists a tensor once for each alias of its module."""
    return [*network.parameters(), *network.buffers()]


def compute_pseudo_labels(
    loss: SegmentationLoss,
    logits: Tensor,
    valid_mask: Tensor,
    component_filter: ComponentFilter,
    confidence: float = 0,
) -> tuple[Tensor, Tensor]:
    """Return hard (B, K, *size) targets, and the (B, 1, *size) mask of the voxels that count in the loss.

    A voxel counts if its probability reaches `confidence`. Voxels outside `valid_mask`, and those that
    `component_filter` removes, become background and always count.
    """
    probabilities = loss.to_probabilities(logits)
    prediction = loss.select_foreground(loss.to_one_hot_prediction(probabilities))
    foreground = component_filter(prediction & valid_mask)
    target = foreground if loss.regions else torch.cat((~foreground.any(1, keepdim=True), foreground), 1)
    is_removed = (prediction != foreground).any(1, keepdim=True)
    return target, (compute_confidence(loss, probabilities) >= confidence) | ~valid_mask | is_removed


def compute_confidence(loss: SegmentationLoss, probabilities: Tensor) -> Tensor:
    """Return the (B, 1, *size) probability of the predicted class, or of the least certain region's prediction."""
    if loss.regions:
        return torch.maximum(probabilities, 1 - probabilities).amin(1, keepdim=True)
    return probabilities.amax(1, keepdim=True)
