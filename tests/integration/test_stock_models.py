"""Models and data that nnU-Net itself wrote, under each supported version."""

import os
import pickle
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from nnunetv2.ensembling.ensemble import merge_files
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIOWithReorient
from nnunetv2.run.run_training import run_training
from scipy.spatial.transform import Rotation

from nnunet_wtext.checkpoints.loading import load_checkpoint
from nnunet_wtext.errors import DataError, WtextError
from nnunet_wtext.inference.export import export
from nnunet_wtext.inference.model import Model
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.integration import compat
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.io.reader_geometry import ReaderGeometry
from nnunet_wtext.preprocessing.adding import add_labels
from nnunet_wtext.preprocessing.configure import configure
from nnunet_wtext.utils import files
from tests.helpers import (
    CPU,
    FINAL_FILE,
    TINY_OPTIONS,
    compute_agreement,
    make_trainer,
    read_voxels,
    requires_nnunet_2_9,
    rewrite_nifti,
    run_command,
    run_stock_training,
    run_trainer,
)

SCAN = "phantom_007_0000.nii.gz"
MASK = "phantom_007.nii.gz"
LEGACY_TRAINER = """
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

class LegacyTrainer(nnUNetTrainer):
    @staticmethod
    def build_network_architecture(name, kwargs, imports, channels, heads, enable_deep_supervision=True):
        return get_network_from_plans(name, kwargs, imports, channels, heads, deep_supervision=enable_deep_supervision)
"""


@pytest.fixture
def stock_export(trained, tmp_path):
    """Return a model directory for nnU-Net's own trainer, without checksums."""
    directory = export(trained("BCP"), tmp_path / "model")
    (directory / "manifest.json").unlink()
    return directory


def edit_checkpoint(model, edit):
    path = model / "fold_0" / FINAL_FILE
    compat.save_checkpoint_file(edit(load_checkpoint(path)), path)


def predict_mask(model, scans, output_directory, **options):
    result = predict(model, scans / SCAN, output_directory, **options)
    assert not result.findings
    return read_voxels(result.masks["phantom_007"])


@pytest.mark.end_to_end
def test_stock_model_predicts_exports_and_serves_as_pretrained_weights(dataset, tmp_path):
    configure(1, "small", {"patch_size": 16})
    fold_directory = Path(run_stock_training("small").output_folder)
    scans = dataset.raw / "imagesTs"
    expected = predict_mask(fold_directory, scans, tmp_path / "a", mirror=False)
    exported = export(fold_directory, tmp_path / "model.zip")
    for name in ("checkpoint_final.pth", "checkpoint_final.safetensors"):
        mask = predict_mask(exported, scans, tmp_path / name, checkpoint=name, mirror=False)
        np.testing.assert_array_equal(mask, expected)
    options = TINY_OPTIONS | {"base_features": None, "learning_rate": 1e-12, "test_mirroring": False}
    configure(1, "t", options, base="small")
    run_training("1", "t", 0, "nnUNetTrainerWTBCP", pretrained_weights=str(fold_directory / FINAL_FILE), device=CPU)
    key = "encoder.stages.0.0.convs.0.conv.weight"
    fine_tuned = Model.from_path(fold_directory.parents[1] / "nnUNetTrainerWTBCP__nnUNetPlans__t")
    torch.testing.assert_close(fine_tuned.weights["0"][key], Model.from_path(fold_directory).weights["0"][key])


@pytest.mark.end_to_end
def test_nnunet_trainer_samples_added_cases(dataset, tmp_path):
    (tmp_path / "masks").mkdir()
    scan = dataset.raw / "imagesUnlabeled" / "phantom_003_0000.nii.gz"
    rewrite_nifti(
        scan,
        lambda image: np.digitize(image, [140, 205]).astype("u1"),
        output_path=tmp_path / "masks/phantom_003.nii.gz",
    )
    add_labels(1, tmp_path / "masks")
    directory = dataset.preprocessed / "nnUNetPlans_3d_fullres"
    locations = compat.open_foreground_locations(directory)
    for name in ("phantom_000", "phantom_003"):
        labels = compat.open_arrays(directory, name)[1][0]
        assert locations.eligible_classes(name) == [1, 2]
        for label in (1, 2):
            assert (labels[*locations.all_locations(name, label).T] == label).all()
    configure(1, "small", {"patch_size": 8, "batch_size": 8})
    assert run_stock_training("small", "all").current_epoch == 1


def test_unlabeled_foreground_prior_covers_whole_foreground(dataset):
    trainer = make_trainer("BCP")
    trainer.on_train_start()
    assert (np.ptp(trainer.unlabeled_sampler.foreground_prior[:200], axis=0) > 0.35).all()


class CreatesFile:
    """Creates the file `path` when it is unpickled without restriction."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.end_to_end
def test_loading_pickles_runs_no_code(dataset, tmp_path):
    marker = tmp_path / "marker"
    torch.save({"network_weights": {}, "extra": CreatesFile(marker)}, tmp_path / "weights.pth")
    with pytest.raises(DataError, match="could run code"):
        make_trainer("Supervised", pretrained=tmp_path / "weights.pth")
    directory = dataset.preprocessed / "nnUNetPlans_3d_fullres"
    (directory / f"phantom_001{compat.PROPERTIES_SUFFIXES[0]}").unlink()
    (directory / "phantom_001.pkl").write_bytes(pickle.dumps(CreatesFile(marker)))
    with pytest.raises(DataError, match="phantom_001"):
        run_trainer("Supervised")
    assert not marker.exists()


@pytest.mark.end_to_end
@pytest.mark.skipif(compat.IS_NNUNET_2_9, reason="nnU-Net 2.9 reads its own format")
def test_nnunet_2_9_checkpoint_loads_under_2_8(stock_export, scans, tmp_path):
    if not (Path(sysconfig.get_path("purelib")) / "nnunetv2/utilities/checkpoints.py").is_file():
        pytest.skip("nnU-Net 2.9 is not installed beside 2.8: run dev.py")
    expected = predict_mask(stock_export, scans, tmp_path / "a")
    edit_checkpoint(stock_export, lambda saved: saved | {"logging": {1: [np.float64(2)], "device": CPU}})
    run_command("nnUNetv2_convert_checkpoints_to_safetensors", "-i", stock_export, PYTHONPATH="")
    assert os.listdir(stock_export / "fold_0") == ["checkpoint_final.safetensors"]  # noqa: PTH208
    assert load_checkpoint(stock_export / "fold_0" / FINAL_FILE)["logging"] == {1: [2], "device": "cpu"}
    np.testing.assert_array_equal(predict_mask(stock_export, scans, tmp_path / "b"), expected)


@requires_nnunet_2_9
def test_bare_state_dict_loads_as_pretrained_weights(dataset, tmp_path):
    weights = {key: value.clone() for key, value in run_trainer("Supervised", name="first").model.state_dict().items()}
    safetensors.torch.save_file(weights, tmp_path / "weights.safetensors")
    trainer = make_trainer("Supervised", seed=2, pretrained=tmp_path / "weights.safetensors")
    torch.testing.assert_close(
        trainer.model.encoder.state_dict(),
        {key.removeprefix("encoder."): value for key, value in weights.items() if key.startswith("encoder.")},
    )


def test_model_with_float16_kernels_predicts(stock_export, scans, tmp_path):
    expected = predict_mask(stock_export, scans, tmp_path / "a", half=False)

    def convert_kernels_to_float16(saved):
        weights = {key: value.half() if value.ndim > 1 else value for key, value in saved["network_weights"].items()}
        return saved | {"network_weights": weights}

    edit_checkpoint(stock_export, convert_kernels_to_float16)
    assert compute_agreement(predict_mask(stock_export, scans, tmp_path / "b", half=False), expected) > 0.99


def test_legacy_trainer_signature_predicts_and_missing_trainer_raises(stock_export, scans, tmp_path, monkeypatch):
    expected = predict_mask(stock_export, scans, tmp_path / "a")
    edit_checkpoint(stock_export, lambda saved: saved | {"trainer_name": "LegacyTrainer"})
    monkeypatch.delenv("nnUNet_extTrainer", raising=False)
    with pytest.raises(WtextError, match=r"LegacyTrainer .* not found. Set nnUNet_extTrainer"):
        predict(stock_export, scans, tmp_path / "b")
    files.write_text(tmp_path / "trainers" / "legacy.py", LEGACY_TRAINER)
    monkeypatch.setenv("nnUNet_extTrainer", str(tmp_path / "trainers"))
    np.testing.assert_array_equal(predict_mask(stock_export, scans, tmp_path / "b"), expected)


def test_plans_with_legacy_keys_and_null_spacing_predict(stock_export, scans, tmp_path):
    expected = predict_mask(stock_export, scans, tmp_path / "a")
    plans = files.read_json(stock_export / "plans.json")
    plans["foreground_intensity_properties_by_modality"] = plans.pop("foreground_intensity_properties_per_channel")
    plans["configurations"]["t"]["spacing"][0] = None
    files.write_json(stock_export / "plans.json", plans)
    np.testing.assert_array_equal(predict_mask(stock_export, scans, tmp_path / "b"), expected)


def test_probabilities_use_nnunet_orientation_for_ensembling(trained, scans, tmp_path):
    # At this rotation, the plugin's reader orders the axes differently from nnU-Net's.
    rotation = np.eye(4)
    rotation[:3, :3] = Rotation.from_rotvec([-42, 24, 21], degrees=True).as_matrix()
    rewrite_nifti(scans / SCAN, edit_affine=lambda affine: rotation @ affine, output_path=tmp_path / SCAN)
    plan = Model.from_path(trained("WTBCP")).plan
    scan = read_scan(tmp_path / SCAN)
    assert plan.nnunet_reader == plan.planned_reader
    plugin_permutation = plan.reader_geometry.find_axis_permutation(scan)
    nnunet_permutation = ReaderGeometry(plan.nnunet_reader).find_axis_permutation(scan)
    assert (plugin_permutation != nnunet_permutation).any()
    expected = predict_mask(trained("WTBCP"), tmp_path, tmp_path / "out", probabilities=True)
    probabilities = np.load(tmp_path / "out" / "phantom_007.npz")["probabilities"]
    reader = SimpleITKIOWithReorient()
    np.testing.assert_array_equal(probabilities.argmax(0), reader.read_seg(str(tmp_path / "out" / MASK))[0][0])
    merge_files([str(tmp_path / "out" / "phantom_007.npz")], str(tmp_path / "merged"), ".nii.gz", reader, plan.labels)
    np.testing.assert_array_equal(read_voxels(tmp_path / "merged.nii.gz"), expected)


@requires_nnunet_2_9
@pytest.mark.parametrize("kind", ["WTBCP", "PatchFree"])
def test_nnunet_streaming_predictor_matches_wtext_predict(trained, scans, tmp_path, kind):
    from nnunetv2.inference.predict_streaming import nnUNetPredictorStreaming

    predictor = nnUNetPredictorStreaming(device=CPU, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(trained(kind)), (0,))
    predictor.predict_from_files_sequential([[str(scans / SCAN)]], [str(tmp_path / "streamed")])
    expected = predict_mask(trained(kind), scans, tmp_path / "wtext", half=False)
    assert compute_agreement(read_voxels(tmp_path / "streamed.nii.gz"), expected) > 0.995
