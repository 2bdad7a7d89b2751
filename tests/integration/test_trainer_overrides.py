"""Trainer subclasses that override nnU-Net's own hooks."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.training.nnUNetTrainer.variants.data_augmentation.nnUNetTrainerNoMirroring import nnUNetTrainerNoMirroring
from nnunetv2.training.nnUNetTrainer.variants.loss.nnUNetTrainerCELoss import nnUNetTrainerCELoss
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_wtext.errors import WtextError
from nnunet_wtext.inference.export import export
from nnunet_wtext.inference.model import Model
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.preprocessing.configure import configure
from nnunet_wtext.trainers.bcp import nnUNetTrainerBCP
from nnunet_wtext.trainers.patch_free import nnUNetTrainerPatchFree
from nnunet_wtext.trainers.wtbcp import nnUNetTrainerWTBCP
from nnunet_wtext.training.batches.augmentation import augment_batch
from nnunet_wtext.training.batches.batch import Batch, encode_labels
from nnunet_wtext.training.nnunet_loss import compute_nnunet_loss
from nnunet_wtext.utils import files
from tests.helpers import CPU, TINY_OPTIONS, run_command


def construct_trainer(trainer_class, **options):
    plan = configure(1, "t", TINY_OPTIONS | options).plan
    return trainer_class(plan.source, "t", 0, plan.description, CPU)


def compute_first_loss(trainer_class, **options):
    trainer = construct_trainer(trainer_class, **options)
    trainer.on_train_start()
    return trainer.train_step(next(trainer.dataloader_train))["loss"].item()


@pytest.mark.parametrize("base", [nnUNetTrainerWTBCP, nnUNetTrainerPatchFree])
@pytest.mark.parametrize("organ", [1, [1, 2]])
def test_overridden_build_loss_receives_correct_targets(dataset, base, organ):
    path = dataset.preprocessed / "dataset.json"
    labels = {"background": 0, "organ": organ, "lesion": 2}
    files.write_json(path, files.read_json(path) | {"labels": labels, "regions_class_order": [1, 2]})

    class OffsetLossTrainer(base):
        def _build_loss(self):
            loss = super()._build_loss()
            return lambda outputs, targets: loss(outputs, targets) + 7

    options = {"warmup": 0, "mixed_precision": False}
    expected = compute_first_loss(base, **options) + 7
    assert compute_first_loss(OffsetLossTrainer, **options) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("organ", [1, [1, 2]])
def test_nnunet_loss_target_marks_ignored_voxels(organ):
    labels = LabelManager({"background": 0, "organ": organ, "lesion": 2, "ignore": 3}, [1, 2])
    batch = Batch(None, None, *encode_labels(torch.tensor([[[0, 1, 2, 3]]]), labels))
    target = compute_nnunet_loss(lambda _, target: target, [torch.zeros(1)], batch, labels, deep_supervision=False)
    expected = [[0, 1, 2, 3]] if organ == 1 else [[0, 1, 1, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    assert target[0].int().tolist() == expected


def test_nnunet_variants_work_as_mixins_when_listed_first(dataset):
    class MixinTrainer(nnUNetTrainerCELoss, nnUNetTrainerNoMirroring, nnUNetTrainerBCP):
        pass

    trainer = construct_trainer(MixinTrainer)
    trainer.run_training()
    assert not trainer.mirror_axes
    assert Model.from_path(trainer.folder).mirror_axes is None
    assert "CrossEntropy" in str(trainer.loss)
    assert trainer.history[-1]["segmentation"] > 0
    with pytest.raises(WtextError, match="Override `segmentation_loss`"):
        compute_first_loss(type("Weighted", (MixinTrainer,), {}), pseudo_weight=0.5)
    with pytest.raises(WtextError, match="List it first"):
        compute_first_loss(type("ShadowedMixin", (nnUNetTrainerBCP, nnUNetTrainerCELoss), {}))


def test_overridden_optimizer_and_scheduler_are_used(dataset):
    class RMSpropTrainer(nnUNetTrainerBCP):
        def configure_optimizers(self):
            optimizer = torch.optim.RMSprop(self.network.parameters(), 0.02)
            return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    trainer = construct_trainer(RMSpropTrainer)
    trainer.run_training()
    assert pd.read_csv(trainer.folder / "progress.csv")["learning rate"].tolist() == [0.02, 0.01]
    assert trainer.optimizer.state
    assert all(state["step"] == 4 for state in trainer.optimizer.state.values())


def test_custom_spatial_transform_also_applies_to_labels(dataset):
    class MirroringTrainer(nnUNetTrainerBCP):
        @staticmethod
        def get_training_transforms(*arguments, **keywords):
            transforms = nnUNetTrainer.get_training_transforms(*arguments, **keywords)
            transforms.transforms[1:] = [RandomTransform(MirrorTransform((0, 1, 2)))]
            return transforms

    trainer = construct_trainer(MirroringTrainer, batch_size=12)
    trainer.on_train_start()
    assert not trainer.data_loader.batch_generator.labeled_sampler.pipeline.runs_on_device
    batch = augment_batch(next(trainer.dataloader_train).labeled, CPU, trainer.generator)
    for image, clean, labels in zip(*batch, strict=True):
        assert torch.equal(image, clean)
        assert (labels > 0).sum() < 50 or np.corrcoef(image[labels >= 0], labels[labels >= 0])[0, 1] > 0.6


@pytest.mark.parametrize(
    "method",
    [
        "get_tr_and_val_datasets",
        "get_validation_transforms",
        "_get_deep_supervision_scales",
        "_maybe_save_checkpoint_best",
    ],
)
def test_unsupported_override_raises(dataset, method):
    with pytest.raises(WtextError, match=f"overrides `{method}`.*Override `"):
        compute_first_loss(type("Subclass", (nnUNetTrainerBCP,), {method: lambda self: None}))


@pytest.mark.end_to_end
def test_documented_fixmatch_example_trains_through_nnunet(dataset, tmp_path, roots):
    page = (Path(__file__).parents[2] / "docs" / "new-method.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(code.splitlines()) <= 45
    assert not re.search(r"\b_[a-z]", code)  # no private names
    files.write_text(tmp_path / "methods" / "fixmatch.py", code)
    configure(1, "t", TINY_OPTIONS | {"test_mirroring": False})
    command = ("nnUNetv2_train", 1, "t", 0, "-tr", "nnUNetTrainerFixMatch", "-device", "cpu")
    output = run_command(*command, nnUNet_extTrainer=str(tmp_path / "methods")).stdout
    assert "4 unlabeled scans" in output
    assert "Self-training from step 2" in output
    assert "Mean Validation Dice" in output
    (model,) = roots.glob("nnUNet_results/*/nnUNetTrainerFixMatch*")
    assert Model.from_path(model).plan.options.confidence == 0.95
    exported = export(model, tmp_path / "export")
    assert len(predict(exported, dataset.raw / "imagesTs", tmp_path / "out").masks) == 2
