"""Whole runs: the datasets that they accept, their loss terms, teacher, length and reports."""

import shutil
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.utils import parameters_to_vector

from nnunet_wtext.datasets.dataset_json import DATASET_JSON
from nnunet_wtext.errors import DataError
from nnunet_wtext.preprocessing import planning
from nnunet_wtext.utils import files
from tests.helpers import (
    FINAL_FILE,
    call_after_step,
    have_equal_weights,
    make_trainer,
    make_unet_architecture,
    read_voxels,
    reorient_to_coronal,
    rewrite_nifti,
    run_trainer,
    train_until_step,
)


def update_dataset_json(dataset, **entries):
    for directory in (dataset.raw, dataset.preprocessed):
        path = directory / DATASET_JSON
        files.write_json(path, files.read_json(path) | entries)


@pytest.mark.parametrize("kind", ["WTBCP", "PatchFreeBCP"])
@pytest.mark.parametrize("base", ["2d", "3d_fullres"])
@pytest.mark.parametrize("has_regions", [False, True])
def test_training_supports_regions_and_the_ignore_label(dataset, kind, base, has_regions):
    def ignore_one_slice(mask):
        mask[:, :, 10] = 3
        return mask.astype(np.uint8)

    labels = {"background": 0, "organ": [1, 2] if has_regions else 1, "lesion": 2, "ignore": 3}
    update_dataset_json(dataset, labels=labels, regions_class_order=[1, 2])
    for mask_path in (dataset.raw / "labelsTr").iterdir():
        rewrite_nifti(mask_path, ignore_one_slice)
    planning.preprocess_dataset(dataset, base)

    trainer = run_trainer(kind, base=base, batch_size=3, test_mirroring=False)
    trainer.perform_actual_validation()

    table = pd.read_csv(trainer.folder / "progress.csv")
    assert np.isfinite(table["loss"]).all()
    assert table["pseudo-labelled lesion"].isna().tolist() == [True, False]
    assert read_voxels(trainer.folder / "validation" / "phantom_000.nii.gz").max() <= 2
    summary = files.read_json(trainer.folder / "validation" / "summary.json")
    organ_key = "(1, 2)" if has_regions else "1"
    assert set(summary["mean"]) == {organ_key, "2"}


def test_training_supports_one_labeled_and_one_unlabeled_scan(converted):
    for subdirectory in ("imagesTr", "labelsTr", "imagesUnlabeled"):
        for path in sorted((converted.raw / subdirectory).iterdir())[1:]:
            path.unlink()
    planning.preprocess_dataset(converted, "3d_fullres")
    trainer = run_trainer("WTBCP")
    assert trainer.step == 4
    assert trainer.teacher is not None
    assert trainer.do_split() == (["phantom_000"], ["phantom_000"])


def test_step_count_is_independent_of_the_number_of_unlabeled_scans(dataset):
    unlabeled_directory = dataset.raw / "imagesUnlabeled"
    for index in range(56):
        shutil.copy(unlabeled_directory / "phantom_003_0000.nii.gz", unlabeled_directory / f"copy{index}_0000.nii.gz")
    trainer = run_trainer("WTBCP")
    train_names, _ = trainer.do_split()
    assert len(train_names) == 2
    assert len(trainer.data_loader.batch_generator.unlabeled_sampler.cases) == 60
    assert trainer.step == 4


def test_labeled_scans_in_mixed_orientations_are_rejected(converted):
    for path in converted.raw.glob("*Tr/phantom_001*"):
        reorient_to_coronal(path)
    planning.preprocess_dataset(converted, "3d_fullres")
    with pytest.raises(DataError, match="SimpleITKIOWithReorient"):
        make_trainer("Supervised")


def test_residual_encoder_plans_train_with_sgd(dataset):
    plans_path = dataset.get_plans_file("nnUNetPlans")
    plans = files.read_json(plans_path)
    plans["configurations"]["3d_fullres"]["architecture"] = make_unet_architecture(residual=True)
    files.write_json(plans_path, plans)
    trainer = run_trainer("WTBCP", optimizer="sgd")
    assert trainer.model.encoder.stem is not None
    assert np.isfinite(trainer.history[-1]["loss"])


# PatchFree needs two non-zero values. With all its weights at 0 it has no restoration decoder, which shifts the
# random stream, so the two runs would differ even if the term had no effect.
@pytest.mark.parametrize(
    "kind, option, values",
    [
        ("WTBCP", "consistency_weight", (0, 1)),
        ("WTBCP", "side_weight", (0, 1)),
        ("WTBCP", "pseudo_weight", (0, 1)),
        ("PatchFree", "sr_weight", (0.5, 1)),
        ("PatchFree", "guidance_weight", (0.5, 1)),
        ("PatchFree", "target_weight", (0.5, 1)),
        ("PatchFree", "similarity_weight", (0.5, 1)),
    ],
)
def test_each_loss_weight_changes_the_trained_encoder(dataset, kind, option, values):
    encoder_weights = []
    for index, value in enumerate(values):
        options = {"epochs": 1, "steps_per_epoch": 9, "branches": ["lf", "hf"], "guidance": True, option: value}
        trainer = run_trainer(kind, name=f"run{index}", **options)
        encoder_weights.append(trainer.model.encoder.state_dict())
    assert not have_equal_weights(*encoder_weights)


def test_teacher_is_the_moving_average_of_the_student(dataset):
    trainer = make_trainer("WTBCP", epochs=3, warmup=0.3, wait_for_classes=False, ema_decay=0.75)
    student_vectors = []

    def record_student():
        student_vectors.append(parameters_to_vector(trainer.model.parameters()).detach())

    for step in range(2, 7):
        call_after_step(trainer, step, record_student)
    trainer.run_training()

    expected = student_vectors[0]
    for student_vector in student_vectors[1:]:
        expected = 0.75 * expected + 0.25 * student_vector
    torch.testing.assert_close(parameters_to_vector(trainer.teacher.network.parameters()), expected)
    assert not torch.allclose(expected, student_vectors[0])
    assert not torch.allclose(expected, student_vectors[-1])


def test_time_budget_overrides_the_number_of_epochs(dataset):
    assert run_trainer("Supervised", epochs=1000, minutes=1e-6).current_epoch == 1


def test_time_budget_counts_only_training_time_across_a_resume(dataset, monkeypatch):
    clock = types.SimpleNamespace(seconds=0.0)

    def get_time():
        return clock.seconds

    fake_time_module = types.SimpleNamespace(monotonic=get_time, time=get_time)
    monkeypatch.setattr("nnunet_wtext.training.run.timer.time", fake_time_module)
    monkeypatch.setattr("nnunet_wtext.trainers.lifecycle.time", fake_time_module)
    monkeypatch.setattr("nnunetv2.training.nnUNetTrainer.nnUNetTrainer.time", get_time)

    def make_trainer_with_ten_second_steps(**arguments):
        trainer = make_trainer("BCP", **arguments)
        compute_step_terms = trainer.compute_step_terms

        def advance_clock_and_compute(raw_batch):
            clock.seconds += 10
            return compute_step_terms(raw_batch)

        trainer.compute_step_terms = advance_clock_and_compute
        return trainer

    train_until_step(make_trainer_with_ten_second_steps(minutes=2), 4)
    clock.seconds += 10**4
    resumed = make_trainer_with_ten_second_steps(resume=True)
    resumed.run_training()
    assert resumed.step == 12
    assert resumed.timer.elapsed_seconds == 120
    assert resumed.teacher is not None


def test_run_reports_teacher_dice_montages_and_remaining_time(dataset):
    trainer = run_trainer("WTBCP", epochs=4, steps_per_epoch=8, stem="haar", optimizer="muon")
    table = pd.read_csv(trainer.folder / "progress.csv")
    assert table["teacher's Dice"].between(0, 1).tolist() == [False, False, True, True]
    montage_names = sorted(path.name for path in trainer.folder.glob("pseudo_labels/*"))
    assert montage_names == ["epoch_0002.png", "epoch_0003.png"]
    assert "the 11 that are left take about" in Path(trainer.log_file).read_text()


def test_package_log_records_reach_the_nnunet_log_file(dataset):
    trainer = run_trainer("BCP", test_mirroring=False)
    trainer.perform_actual_validation()
    log_text = Path(trainer.log_file).read_text()
    assert log_text.count("This split has 2 training and 1 validation cases.") == 1
    assert " scans into " in log_text
    assert "predicting phantom_000" in log_text

    (trainer.folder / FINAL_FILE).write_bytes(b"damaged")
    resumed = make_trainer("BCP", resume=True)
    assert f"{FINAL_FILE} is damaged" in Path(resumed.log_file).read_text()
