"""Cross pseudo supervision, in the paper's variant with CutMix.

Chen, Yuan, Zeng and Wang, "Semi-Supervised Semantic Segmentation with Cross Pseudo Supervision", CVPR 2021.
"""

from nnunet_wtext.trainers.adapter import Terms
from nnunet_wtext.trainers.baseline import BaselineTrainer
from nnunet_wtext.trainers.two_networks import TwoNetworkTrainer
from nnunet_wtext.training.batches.batch import Batch, Unlabelled


class nnUNetTrainerCPS(TwoNetworkTrainer, BaselineTrainer):
    """Trains two differently initialized networks, each on the labels and on the other's hard pseudo-labels.

    Example:
        nnUNetv2_train 4 3d_fullres 0 -tr nnUNetTrainerCPS
    """

    cross_weight = 1.0
    """The paper's trade-off weight λ."""
    cutmix_volume_range = (0.25, 0.5)
    self_training_time_factor = 2.2

    def semi_supervised_step(self, labelled: Batch, pool: Unlabelled) -> Terms:
        """Return each network's supervised terms, and its terms on the other's pseudo-labels."""
        terms = self.supervised_step(labelled)
        weight = self.options.pseudo_weight * self.cross_weight
        for prefix, network, labeler in (
            ("cross ", self.network, self.peer_labeler),
            ("peer cross ", self.peer_network, self.student_labeler),
        ):
            batch = self.augment_unlabeled_batch(self.pseudo_labelled(pool, labeler))
            batch = self.apply_cutmix(batch, self.cutmix_volume_range)
            terms |= self.backpropagate(self.losses(batch, network), weight, prefix)
        return terms
