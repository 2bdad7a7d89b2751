"""Mean Teacher, CPS and UniMatch: their objectives, resuming, labels, and the models that they write."""

import math

import numpy as np
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from torch.nn.utils import parameters_to_vector

from nnunet_wtext.checkpoints.loading import load_checkpoint
from nnunet_wtext.errors import WtextError
from nnunet_wtext.inference.export import export
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.preprocessing import planning
from nnunet_wtext.preprocessing.configure import configure
from nnunet_wtext.trainers.cps import nnUNetTrainerCPS
from nnunet_wtext.trainers.prepare import prepare
from nnunet_wtext.training.batches.batch import Batch, Unlabelled
from nnunet_wtext.training.batches.data_loader import BatchRequest
from nnunet_wtext.utils import files
from tests.helpers import (
    CPU,
    FINAL_FILE,
    TINY_OPTIONS,
    have_equal_weights,
    make_trainer,
    read_voxels,
    rewrite_nifti,
    run_trainer,
    start_trainer,
    train_until_step,
)

BASELINE_KINDS = ["MeanTeacher", "CPS", "UniMatch"]


@pytest.fixture(autouse=True)
def skip_plots(monkeypatch):
    """Skip the figures, which take longer than these trainings."""
    monkeypatch.setattr("nnunet_wtext.trainers.lifecycle.write_progress", lambda *_: None)
    monkeypatch.setattr("nnunet_wtext.trainers.semi_supervised.save_pseudo_label_montage", lambda *_: None)


def make_step_inputs(kind, **options):
    """Return a trainer whose strong view is `2 * image + 1` and whose CutMix reverses the batch, and two batches."""
    options |= {"mirror_axes": "none", "mixed_precision": False, "stem": "plain", "pseudo_weight": 0.8}
    trainer = start_trainer(kind, **options)
    trainer.strong_view = lambda batch: batch._replace(image=2 * batch.image + 1)
    trainer.apply_cutmix = lambda batch, *_: Batch(*(tensor.flip(0) for tensor in batch))
    labeled_image, image, clean = torch.randn(3, 2, 1, *trainer.plan.patch_size)
    target = convert_to_one_hot(torch.randn(2, 3, *trainer.plan.patch_size))
    weight = torch.rand_like(image).round()
    pool = Unlabelled(image, clean, valid_mask=torch.ones_like(image, dtype=torch.bool))
    return trainer, Batch(labeled_image, labeled_image, target, weight), pool


def convert_to_one_hot(scores):
    return torch.nn.functional.one_hot(scores.argmax(1), 3).movedim(-1, 1).bool()


def compute_dice_ce(trainer, logits, target, weight):
    return trainer.criterion.compute_deep_supervision_loss(logits, target, weight.float())


def assert_step_minimizes(trainer, labeled, pool, expected_loss):
    """Assert that the step's terms sum to `expected_loss`, and that it accumulates the gradient of that loss."""
    parameters = [
        parameter for model in trainer.trained_models for parameter in model.parameters() if parameter.requires_grad
    ]
    expected_gradients = torch.autograd.grad(expected_loss, parameters)
    loss = sum(weight * value for weight, value in trainer.semi_supervised_step(labeled, pool).values())
    if loss.requires_grad:
        loss.backward()
    torch.testing.assert_close(loss, expected_loss)
    torch.testing.assert_close([parameter.grad for parameter in parameters], expected_gradients, atol=1e-5, rtol=1e-3)


def test_mean_teacher_step_matches_naive_objective(dataset):
    trainer, labeled, pool = make_step_inputs("MeanTeacher", epochs=15, warmup=0.2)
    trainer.step = 10  # half of the ramp-up, which spans steps 6 to 14
    pool.valid_mask[:, :, :2] = False
    trainer.predict_soft_labels(pool)
    for parameter in trainer.teacher.network.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    student_probabilities = trainer.model(2 * pool.image + 1)[0].softmax(1)
    teacher_probabilities = trainer.teacher.network(pool.clean)[0].softmax(1)
    consistency = (student_probabilities - teacher_probabilities)[:, :, 2:].square().sum(1).mean()
    supervised = compute_dice_ce(trainer, trainer.model(labeled.image), labeled.target, labeled.weight)
    assert_step_minimizes(trainer, labeled, pool, supervised + 0.8 * 10 * math.exp(-5 / 4) * consistency)


def test_cps_step_matches_naive_objective(dataset):
    trainer, labeled, pool = make_step_inputs("CPS")
    expected = 0
    for network, other in ((trainer.model, trainer.peer_model), (trainer.peer_model, trainer.model)):
        target = convert_to_one_hot(other(pool.clean)[0]).flip(0)
        cross = compute_dice_ce(trainer, network(2 * pool.image.flip(0) + 1), target, 0.8 * pool.valid_mask)
        expected += compute_dice_ce(trainer, network(labeled.image), labeled.target, labeled.weight) + 0.8 * cross
    assert_step_minimizes(trainer, labeled, pool, expected)


def test_unimatch_step_matches_naive_objective(dataset):
    trainer, labeled, pool = make_step_inputs("UniMatch")
    model = trainer.model
    with torch.no_grad():
        model.decoder.seg_layers[-1].weight.mul_(12)
    probabilities = model(pool.clean)[0].softmax(1)
    target = convert_to_one_hot(probabilities)
    weight = 0.8 * (probabilities.amax(1, keepdim=True) >= 0.95)
    assert 0.05 < (weight > 0).float().mean() < 0.95
    generator = trainer.generator.clone_state()
    skips = [
        2 * skip * (torch.rand(*skip.shape[:2], 1, 1, 1, generator=generator) >= 0.5)
        for skip in model.encoder(pool.clean)
    ]
    dropout = compute_dice_ce(trainer, model.decoder(skips), target, weight)
    strong = compute_dice_ce(trainer, model(2 * pool.image.flip(0) + 1), target.flip(0), weight.flip(0))
    supervised = compute_dice_ce(trainer, model(labeled.image), labeled.target, labeled.weight)
    assert_step_minimizes(trainer, labeled, pool, supervised + 0.8 * (0.25 * strong + 0.25 * strong + 0.5 * dropout))


def test_strong_view_keeps_soft_labels(dataset):
    trainer = start_trainer("MeanTeacher")
    image = torch.randn(2, 1, *trainer.plan.patch_size)
    batch = trainer.predict_soft_labels(Unlabelled(image, image, torch.ones_like(image, dtype=torch.bool)))
    view = trainer.strong_view(batch)
    assert not torch.equal(view.target, batch.target)
    assert torch.isin(view.target, batch.target).all()


@pytest.mark.parametrize("kind", BASELINE_KINDS)
def test_baseline_resumes_bit_for_bit_and_its_model_predicts(dataset, kind, tmp_path):
    options = {"epochs": 3, "optimizer": "muon", "stem": "haar", "test_mirroring": False}
    uninterrupted = run_trainer(kind, name="uninterrupted", **options)
    train_until_step(make_trainer(kind, **options), 1)
    assert train_until_step(make_trainer(kind, resume=True), 5).teacher
    resumed = run_trainer(kind, resume=True)
    actual, expected = (
        {
            "networks": [model.state_dict() for model in (*trainer.trained_models, trainer.teacher.network)],
            "optimizer": trainer.optimizer.state_dict()["state"],
            "history": trainer.history,
        }
        for trainer in (resumed, uninterrupted)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)

    predictor = nnUNetPredictor(device=CPU)
    predictor.initialize_from_trained_model_folder(str(resumed.folder.parent), [0], FINAL_FILE)
    image = torch.randn(1, *resumed.plan.patch_size)
    with torch.no_grad():
        expected_logits = resumed.model.compute_logits(image[None])[0]
    logits = predictor.predict_logits_from_preprocessed_data(image)
    assert (logits.argmax(0) == expected_logits.argmax(0)).float().mean() > 0.99

    exported = export(resumed.folder.parent, tmp_path / "export")
    assert "peer_weights" not in load_checkpoint(exported / "fold_0" / FINAL_FILE)["wtext"]
    scan = dataset.raw / "imagesTs" / "phantom_007_0000.nii.gz"
    masks = [
        read_voxels(predict(model, scan, tmp_path / f"masks{index}").masks["phantom_007"])
        for index, model in enumerate((resumed.folder.parent, exported))
    ]
    assert (masks[0] == masks[1]).mean() > 0.99


@pytest.mark.parametrize("base, has_regions", [("2d", False), ("3d_fullres", True)])
def test_baselines_support_regions_and_the_ignore_label(dataset, base, has_regions):
    def ignore_slices(mask):
        mask[:, :, 8:12] = 3
        return mask.astype(np.uint8)

    labels = {"background": 0, "organ": [1, 2] if has_regions else 1, "lesion": 2, "ignore": 3}
    for path in (dataset.raw / "dataset.json", dataset.preprocessed / "dataset.json"):
        files.write_json(path, files.read_json(path) | {"labels": labels, "regions_class_order": [1, 2]})
    for mask_path in (dataset.raw / "labelsTr").iterdir():
        rewrite_nifti(mask_path, ignore_slices)
    planning.preprocess_dataset(dataset, base)
    for kind in BASELINE_KINDS:
        metrics = run_trainer(kind, base=base, batch_size=3, steps_per_epoch=1).history[-1]
        assert np.isfinite(metrics["loss"])
        assert 0 <= metrics["pseudo-labelled lesion"] <= 1


def test_baselines_share_the_network_optimizer_and_augmentation_of_wtbcp(dataset):
    reference = make_trainer("WTBCP", stem="haar")
    reference.initialize()
    for kind in BASELINE_KINDS:
        trainer = make_trainer(kind, stem="haar")
        trainer.initialize()
        changed_options = {name for name, value in trainer.options if value != getattr(reference.options, name)}
        assert changed_options == ({"ema_decay", "confidence"} if kind == "UniMatch" else set())
        assert have_equal_weights(trainer.model.state_dict(), reference.model.state_dict())


def test_baseline_oversamples_rare_foreground_after_the_warmup(dataset):
    batch_generator = start_trainer("UniMatch", batch_size=6, patch_size=8).data_loader.batch_generator
    batch_generator.is_foreground_rare = True
    warmup_batch = batch_generator.generate_batch(BatchRequest(0, with_unlabeled=False))
    later_batch = batch_generator.generate_batch(BatchRequest(0, with_unlabeled=True))
    assert torch.equal(later_batch.labeled.untransformed.image, warmup_batch.labeled.untransformed.image)


@pytest.mark.parametrize("optimizer", ["muon", "sgd", "overridden"])
def test_peer_is_optimized_exactly_as_the_student(dataset, optimizer):
    class RMSpropCPS(nnUNetTrainerCPS):
        def configure_optimizers(self):
            return torch.optim.RMSprop(self.network.parameters(), 0.02), None

    options = {"mirror_axes": "none", "stem": "haar", "optimizer": "sgd" if optimizer == "sgd" else "muon"}
    plan = configure(1, "t", TINY_OPTIONS | options).plan
    trainer_class = RMSpropCPS if optimizer == "overridden" else nnUNetTrainerCPS
    trainer = trainer_class(plan.source, "t", 0, plan.description, CPU)
    trainer.on_train_start()
    initial_weights = parameters_to_vector(trainer.model.parameters())
    assert not torch.allclose(parameters_to_vector(trainer.peer_model.parameters()), initial_weights)

    trainer.peer_model.load_state_dict(trainer.model.state_dict())
    trainer.train_step(next(trainer.dataloader_train))
    assert not torch.allclose(parameters_to_vector(trainer.model.parameters()), initial_weights)
    torch.testing.assert_close(trainer.peer_model.state_dict(), trainer.model.state_dict())


def test_peer_starts_from_the_pretrained_weights_with_its_own_output_layers(dataset):
    source = run_trainer("Supervised", epochs=1)
    trainer = start_trainer("CPS", pretrained=source.folder / FINAL_FILE)
    for model in trainer.trained_models:
        assert have_equal_weights(model.encoder.state_dict(), source.model.encoder.state_dict())
    assert not have_equal_weights(*(model.decoder.seg_layers.state_dict() for model in trainer.trained_models))


def test_prepare_takes_any_trainer_that_nnunet_finds(dataset, tmp_path, monkeypatch):
    splits_path = dataset.preprocessed / "splits_final.json"
    for directory in (dataset.raw, dataset.preprocessed):
        (directory / splits_path.name).unlink()
    prepare(1, "3d_fullres", "nnUNetTrainerCELoss")
    assert splits_path.is_file()
    assert not list(dataset.preprocessed.rglob("phantom_003*"))

    monkeypatch.delenv("nnUNet_extTrainer", raising=False)
    with pytest.raises(WtextError, match=r"CustomCPS.*nnUNet_extTrainer"):
        prepare(1, "3d_fullres", "CustomCPS")
    code = "from nnunet_wtext.trainers.cps import nnUNetTrainerCPS\nclass CustomCPS(nnUNetTrainerCPS): pass\n"
    files.write_text(tmp_path / "methods" / "custom.py", code)
    monkeypatch.setenv("nnUNet_extTrainer", str(tmp_path / "methods"))
    prepare(1, "3d_fullres", "CustomCPS")
    assert list(dataset.preprocessed.rglob("phantom_003*"))
