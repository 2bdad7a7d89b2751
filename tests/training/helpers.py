import numpy as np

from nnunet_wtext.utils import files


def convert_labels_to_regions(dataset):
    """Declare the lesion as a region inside the organ."""
    path = dataset.preprocessed / "dataset.json"
    labels = {"background": 0, "organ": [1, 2], "lesion": 2}
    files.write_json(path, files.read_json(path) | {"labels": labels, "regions_class_order": [1, 2]})


def build_student_batch(trainer, raw_batch):
    """Return the batch that a training step on `raw_batch` passes to `trainer.losses`."""
    trainer.losses = lambda batch: batch
    trainer.rng = np.random.default_rng(trainer.step)
    return trainer.compute_step_terms(raw_batch)
