"""What the semi-supervised baselines share, so that they differ from WT-BCP only in the method."""

from nnunet_wtext.trainers.semi_supervised import SemiSupervisedTrainer
from nnunet_wtext.trainers.supervised import nnUNetTrainerSupervised
from nnunet_wtext.training.batches.data_loader import BatchGenerator


class BaselineTrainer(SemiSupervisedTrainer, nnUNetTrainerSupervised):
    """A semi-supervised trainer with WT-BCP's network, for a method that trains on every patch of both batches."""

    def build_batch_generator(self) -> BatchGenerator:
        """Return the inherited generator, which here oversamples rare foreground after the warm-up too."""
        batch_generator = super().build_batch_generator()
        batch_generator.replaces_empty_patches = False
        return batch_generator
