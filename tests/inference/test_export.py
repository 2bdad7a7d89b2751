import shutil
import sys
import sysconfig
import zipfile

import onnxruntime
import pytest
import torch

import nnunet_wtext
from nnunet_wtext.checkpoints.loading import load_checkpoint
from nnunet_wtext.errors import DataError, WtextError
from nnunet_wtext.inference.export import export
from nnunet_wtext.inference.model import Model
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.integration import compat
from nnunet_wtext.utils import files
from tests.helpers import FINAL_FILE, compute_agreement, read_voxels, run_command
from tests.inference.helpers import MASK_FILE

PREDICT_WITHOUT_PLUGIN_SCRIPT = """
import sys
sys.path.append(sys.argv.pop(1))
sys.modules["nnunet_wtext"] = sys.modules["_nnunet_wtext_hook"] = None
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
predictor = nnUNetPredictor(device=torch.device("cpu"))
predictor.initialize_from_trained_model_folder(sys.argv[1], None)
predictor.predict_from_files_sequential(sys.argv[2], sys.argv[3])
"""


@pytest.mark.parametrize("kind", ["WTBCP", "PatchFree"])
def test_export_reproduces_masks_and_holds_no_private_data(trained, scans, tmp_path, kind):
    archive_path = export(trained(kind), tmp_path / "model.zip", onnx=True)
    expected_path = predict(trained(kind), scans, tmp_path / "expected").masks["phantom_007"]
    actual_path = predict(archive_path, scans, tmp_path / "actual").masks["phantom_007"]
    assert compute_agreement(read_voxels(expected_path), read_voxels(actual_path)) == 1

    zipfile.ZipFile(archive_path).extractall(tmp_path / "extracted")
    paths = {path.name: path for path in (tmp_path / "extracted").rglob("*") if path.is_file()}
    assert set(paths) == {
        "plans.json",
        "dataset.json",
        "manifest.json",
        "MODEL_CARD.md",
        FINAL_FILE,
        "network.onnx",
        "training_scans.json",
    }
    for path in paths.values():
        for private_text in ("phantom_0", str(tmp_path.parent), sys.prefix, "site-packages", '.py"'):
            assert private_text.encode() not in path.read_bytes(), (path, private_text)
    checkpoint = load_checkpoint(paths[FINAL_FILE])
    assert set(checkpoint.pop("wtext")) == {"format", "seen"}
    assert set(checkpoint) == {"network_weights", "trainer_name", "init_args", "inference_allowed_mirroring_axes"}

    model = Model.from_path(trained(kind))
    shape = (16, 24, 40) if kind == "PatchFree" else model.plan.patch_size
    image = torch.randn(1, 1, *shape)
    onnx_logits = onnxruntime.InferenceSession(paths["network.onnx"]).run(None, {"image": image.numpy()})[0]
    expected_logits = model.build_network(model.weights["0"])(image)
    torch.testing.assert_close(torch.from_numpy(onnx_logits), expected_logits, atol=2e-3, rtol=1e-3)


@pytest.mark.end_to_end
def test_exported_bcp_model_runs_without_plugin(trained, scans, tmp_path):
    directory = export(trained("BCP"), tmp_path / "model")
    nnunet_output = tmp_path / "nnunet"
    nnunet_output.mkdir()
    site_packages = sysconfig.get_path("purelib")
    run_command("python", "-S", "-c", PREDICT_WITHOUT_PLUGIN_SCRIPT, site_packages, directory, scans, nnunet_output)
    mask_path = predict(trained("BCP"), scans, tmp_path / "wtext").masks["phantom_007"]
    assert compute_agreement(read_voxels(mask_path), read_voxels(nnunet_output / MASK_FILE)) >= 0.999
    assert "nnUNetv2_predict_from_modelfolder" in (directory / "MODEL_CARD.md").read_text()


@pytest.mark.end_to_end
def test_modified_or_newer_export_is_rejected(trained, tmp_path):
    directory = export(trained("BCP"), tmp_path / "model")
    manifest = files.read_json(directory / "manifest.json")
    plans = files.read_json(directory / "plans.json")
    plans["configurations"]["t"]["architecture"]["network_class_name"] = "builtins.dict"
    files.write_json(directory / "plans.json", plans)
    with pytest.raises(DataError, match="checksum"):
        Model.from_path(directory)
    files.write_json(directory / "manifest.json", manifest | {"sha256": {}})
    with pytest.raises(WtextError, match=r"builtins\.dict"):
        nnunet_wtext.load(directory)
    files.write_json(directory / "manifest.json", manifest | {"format": 99})
    with pytest.raises(DataError, match="upgrade"):
        Model.from_path(directory)


def test_export_that_differs_from_source_is_not_written(trained, tmp_path, monkeypatch):
    model = shutil.copytree(trained("BCP"), tmp_path / "source")
    save_checkpoint_file = compat.save_checkpoint_file

    def save_negated_weights(checkpoint, path):
        weights = {name: -tensor for name, tensor in checkpoint["network_weights"].items()}
        save_checkpoint_file(checkpoint | {"network_weights": weights}, path)

    monkeypatch.setattr(compat, "save_checkpoint_file", save_negated_weights)
    with pytest.raises(WtextError, match="nothing was written"):
        export(model, tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
