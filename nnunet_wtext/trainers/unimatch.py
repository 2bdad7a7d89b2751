"""UniMatch.

Yang, Qi, Feng, Zhang and Shi, "Revisiting Weak-to-Strong Consistency in Semi-Supervised Semantic Segmentation",
CVPR 2023.
"""

from typing import ClassVar

from nnunet_wtext.trainers.adapter import Terms
from nnunet_wtext.trainers.baseline import BaselineTrainer
from nnunet_wtext.training.batches.batch import Batch, Unlabelled
from nnunet_wtext.utils.files import Json


class nnUNetTrainerUniMatch(BaselineTrainer):
    """Trains on the student's confident masks of a weak view: with two strong views, and with perturbed features.

    Example:
        nnUNetv2_train 4 3d_fullres 0 -tr nnUNetTrainerUniMatch
    """

    defaults: ClassVar[Json] = {"ema_decay": 0.0, "confidence": 0.95}  # with a decay of 0, the teacher is the student
    strong_view_weight = 0.25
    """The weight of each of the two strong views."""
    feature_dropout_weight = 0.5
    feature_dropout_probability = 0.5
    cutmix_volume_range = (0.02, 0.4)
    cutmix_probability = 0.5
    self_training_time_factor = 3.9

    def semi_supervised_step(self, labelled: Batch, pool: Unlabelled) -> Terms:
        """Return the supervised terms, and those of the three perturbed streams."""
        terms = self.backpropagate(self.losses(labelled))
        pseudo_labeled = self.pseudo_labelled(pool)

        weight = self.options.pseudo_weight * self.strong_view_weight
        for prefix in ("strong view 1 ", "strong view 2 "):
            view = self.strong_view(pseudo_labeled)
            view = self.apply_cutmix(view, self.cutmix_volume_range, self.cutmix_probability)
            terms |= self.backpropagate(self.losses(view), weight, prefix)

        weight = self.options.pseudo_weight * self.feature_dropout_weight
        weak_view = pseudo_labeled._replace(image=pseudo_labeled.clean)
        with self.drop_features(weak_view, self.feature_dropout_probability):
            return terms | self.backpropagate(self.losses(weak_view), weight, "feature dropout ")
