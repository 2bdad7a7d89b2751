"""Bidirectional copy-paste (Bai et al., CVPR 2023)."""

from nnunet_wtext.trainers.adapter import Terms
from nnunet_wtext.trainers.semi_supervised import SemiSupervisedTrainer
from nnunet_wtext.training.batches.batch import Batch, Unlabelled, joined, taken
from nnunet_wtext.training.semi.copy_paste import mix_batches, sample_box_masks


class nnUNetTrainerBCP(SemiSupervisedTrainer):
    """Trains the student on labeled and pseudo-labeled patches that are pasted into each other."""

    def supervised_step(self, labelled: Batch) -> Terms:
        """Return the terms of a warm-up step. With `paste_in_warmup`, labeled patches are pasted into each other."""
        if self.options.paste_in_warmup:
            rolled = Batch(*(tensor.roll(shifts=1, dims=0) for tensor in labelled))
            labelled = self._copy_paste(labelled, rolled)
        return self.losses(labelled)

    def semi_supervised_step(self, labelled: Batch, pool: Unlabelled) -> Terms:
        """Return the terms of a copy-pasted batch with probability `paste_share`, and of unmixed patches otherwise."""
        if self.rng.uniform() < self.options.paste_share:
            batch = self._copy_paste(labelled, self._prepare_unlabeled_batch(pool))
        else:
            batch = self._select_unmixed_patches(labelled, pool)
        return self.losses(batch)

    def _prepare_unlabeled_batch(self, unlabeled: Unlabelled) -> Batch:
        """Pseudo-label the patches, and augment them strongly unless `strong_view` is "none"."""
        return self.augment_unlabeled_batch(self.pseudo_labelled(unlabeled))

    def _copy_paste(self, labeled: Batch, other: Batch) -> Batch:
        """Mix the batches by one random box per patch. The direction alternates with the batch index and the step."""
        is_outward = [(batch_index + self.step) % 2 == 1 for batch_index in self.batch_indices]
        masks = sample_box_masks(labeled.image, self.options.box_ratio, is_outward, self.rng)
        return mix_batches(labeled, other, masks)

    def _select_unmixed_patches(self, labeled: Batch, unlabeled: Unlabelled) -> Batch:
        """Take whole patches, as inference sees them, from `labeled` and `unlabeled` at alternating indices."""
        start = (self.batch_indices[0] + self.step) % 2
        labeled_slice = slice(start, None, 2)
        unlabeled_slice = slice(1 - start, None, 2)

        if self.is_foreground_rare and len(unlabeled.image) % 2 == 0:
            # Replace each selected patch that has no foreground by an unselected one.
            pseudo_labeled = self._prepare_unlabeled_batch(unlabeled)
            selected = joined(taken(labeled, labeled_slice), taken(pseudo_labeled, unlabeled_slice))
            unselected = joined(taken(labeled, unlabeled_slice), taken(pseudo_labeled, labeled_slice))
            has_foreground = self.criterion.select_foreground(selected.target).flatten(1).any(1)
            broadcast_shape = [-1] + [1] * (selected.image.ndim - 1)
            return mix_batches(selected, unselected, has_foreground.view(broadcast_shape))

        labeled = taken(labeled, labeled_slice)
        unlabeled = taken(unlabeled, unlabeled_slice)
        if len(unlabeled.image) == 0:
            return labeled
        return joined(labeled, self._prepare_unlabeled_batch(unlabeled))
