"""Mean Teacher.

Tarvainen and Valpola, "Mean teachers are better role models: Weight-averaged consistency targets improve
semi-supervised deep learning results", NeurIPS 2017.
"""

from nnunet_wtext.losses.consistency import compute_ramp_up, compute_squared_error_loss
from nnunet_wtext.trainers.adapter import Terms
from nnunet_wtext.trainers.baseline import BaselineTrainer
from nnunet_wtext.training.batches.batch import Batch, Unlabelled


class nnUNetTrainerMeanTeacher(BaselineTrainer):
    """Trains the student to match the probabilities of its moving average, on another view of each unlabeled patch.

    Example:
        nnUNetv2_train 4 3d_fullres 0 -tr nnUNetTrainerMeanTeacher
    """

    consistency_weight = 10.0
    """The weight of the squared error, summed over classes. The paper has 100 for the mean over 10 classes."""
    ramp_up_fraction = 40_000 / 150_000
    """The fraction of the run, after the option `warmup`, over which that weight rises."""
    self_training_time_factor = 2.2

    def semi_supervised_step(self, labelled: Batch, pool: Unlabelled) -> Terms:
        """Return the supervised terms, and the ramped consistency with the teacher."""
        terms = self.backpropagate(self.losses(labelled))

        outputs, batch = self.run_network(self.augment_unlabeled_batch(self.predict_soft_labels(pool)))
        consistency = compute_squared_error_loss(self.criterion, outputs.main, batch.target, batch.weight)
        ramp_up = compute_ramp_up((self.progress() - self.options.warmup) / self.ramp_up_fraction)
        weight = self.options.pseudo_weight * self.consistency_weight * ramp_up
        return terms | {"consistency": (weight, consistency)}
