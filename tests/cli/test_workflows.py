"""Sequences of our commands and nnU-Net's, from import to prediction."""

import zipfile

import pytest

from nnunet_wtext.datasets.layout import Dataset
from nnunet_wtext.evaluation.folders import evaluate
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.preprocessing import planning
from nnunet_wtext.utils import files
from tests.helpers import FINAL_FILE, read_voxels, run_command, run_trainer, run_wtext


@pytest.mark.end_to_end
def test_nnunet_commands_work_with_plugin_trainers(task, roots, tmp_path):
    results_directory = roots / "nnUNet_results" / "Dataset001_Phantoms"
    image_directory = roots / "nnUNet_raw" / "Dataset001_Phantoms" / "imagesTs"

    # Import and preprocess.
    assert run_wtext("import", task, "--id", 1, "--split", task / "split.json", "--keep-labels", 2).exit_code == 0
    assert "0 error(s)" in run_wtext("check", 1).output
    planning.plan_dataset(Dataset.find(1))
    preprocess_flags = ["-d", 1, "-c", "3d_fullres", "-np", 1, "-npfp", 1]
    run_command("nnUNetv2_plan_and_preprocess", *preprocess_flags, nnUNet_n_proc_DA="1")

    # Train with the command that `configure` prints, and select the best configuration.
    output = run_wtext("configure", 1, "q", "--preset", "cpu-small", "epochs=2", "steps_per_epoch=3").output
    train_command = output.split("Train: ")[1].split()
    assert "Mean Validation Dice" in run_command(*train_command, nnUNet_n_proc_DA="1").stdout
    run_command(*train_command, "--val", "--npz")
    for fold, kind in ((1, "WTBCP"), (0, "PatchFree"), (1, "PatchFree")):
        run_trainer(kind, name="q", fold=fold, resume=True).perform_actual_validation(save_probabilities=True)
    trainer_names = ["nnUNetTrainerWTBCP", "nnUNetTrainerPatchFree"]
    run_command("nnUNetv2_find_best_configuration", 1, "-c", "q", "-tr", *trainer_names, "-f", 0, 1, "-np", 1)
    assert len(files.read_json(results_directory / "inference_information.json")["all_results"]) == 3

    # Ensemble nnU-Net's prediction with ours. Ours can still be overwritten afterwards.
    wtbcp_flags = ["-d", 1, "-c", "q", "-tr", "nnUNetTrainerWTBCP"]
    wtbcp_output = tmp_path / "wtbcp"
    predict_flags = ["-f", 0, "-device", "cpu", "-npp", 1, "-nps", 1, "--save_probabilities"]
    run_command("nnUNetv2_predict", "-i", image_directory, "-o", wtbcp_output, *wtbcp_flags, *predict_flags)
    patch_free_model = results_directory / "nnUNetTrainerPatchFree__nnUNetPlans__q"
    patch_free_output = tmp_path / "patch_free"
    predict(patch_free_model, image_directory, patch_free_output, probabilities=True)
    run_command("nnUNetv2_ensemble", "-i", wtbcp_output, patch_free_output, "-o", tmp_path / "ensemble", "-np", 1)
    assert len(evaluate(image_directory.with_name("labelsTs"), tmp_path / "ensemble")) == 4
    assert not predict(patch_free_model, image_directory, patch_free_output, probabilities=True).findings

    # Export.
    run_command("nnUNetv2_export_model_to_zip", "-o", tmp_path / "model.zip", *wtbcp_flags, "-f", 0, 1)
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        assert sum(name.endswith(FINAL_FILE) for name in archive.namelist()) == 2


def test_acdc_trains_and_predicts_in_2d(real_data, roots, tmp_path):
    task_directory = real_data / "Task27_ACDC"
    split = files.read_json(task_directory / "split.json")
    files.write_json(tmp_path / "split.json", {"train": split["train"][:6], "test": split["test"][:1]})
    result = run_wtext("import", task_directory, "--id", 1, "--split", tmp_path / "split.json", "--keep-labels", 4)
    assert result.exit_code == 0
    dataset = Dataset.find(1)
    planning.plan_dataset(dataset)
    planning.preprocess_dataset(dataset, "2d")
    fold_directory = run_trainer("WTBCP", base="2d", batch_size=2).folder
    (mask_path,) = predict(fold_directory, dataset.raw / "imagesTs", tmp_path / "out").masks.values()
    assert read_voxels(mask_path).shape == read_voxels(task_directory / "labelsTr" / mask_path.name).shape
