"""Device placement and peak memory, on the fake CUDA tensors of fake_cuda.py."""

import json
from pathlib import Path

import pytest
import torch

from nnunet_wtext.preprocessing.configure import configure
from nnunet_wtext.utils import files
from tests.helpers import TINY_OPTIONS, TRAINER_KINDS, run_command

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch, and no GPU"
)


def run_on_fake_cuda(*calls):
    """Return the result of each (function name, *arguments) of fake_cuda.py, from one subprocess."""
    return json.loads(run_command("python", Path(__file__).with_name("fake_cuda.py"), json.dumps(calls)).stdout)


def test_steps_and_predictions_neither_mix_devices_nor_synchronize(dataset):
    options = {"optimizer": "muon", "paste_in_warmup": True, "strong_view": "all", "stem": "haar", "sr_weight": 1}
    configure(1, "tiny_3d", TINY_OPTIONS | options)
    configure(1, "tiny_2d", TINY_OPTIONS | {"batch_size": 12}, base="2d", presets=["paper"])
    calls = [("run_steps", f"nnUNetTrainer{kind}", "tiny_3d") for kind in TRAINER_KINDS]
    calls.append(("run_steps", "nnUNetTrainerWTBCP", "tiny_2d"))
    calls += [("run_steps", f"nnUNetTrainer{kind}", "tiny_3d", 2, []) for kind in ("MeanTeacher", "CPS", "UniMatch")]
    for (_, trainer_name, *_), metric_names in zip(calls, run_on_fake_cuda(*calls), strict=True):
        assert "segmentation" in metric_names
        assert ("pseudo-labelled organ" in metric_names) != trainer_name.endswith(("Supervised", "PatchFree"))


def test_patch_free_step_fits_planned_memory(dataset):
    path = dataset.preprocessed / "dataset_fingerprint.json"
    files.write_json(path, files.read_json(path) | {"shapes_after_crop": [[150, 190, 160]] * 3})
    configure(1, "large", {"memory_gb": 8, "seed": 1, "cut_share": 0, "guidance": True, "sr_weight": 0.5})
    (peak_bytes,) = run_on_fake_cuda(("measure_patch_free_memory", "large"))
    assert 2e9 < peak_bytes < 8e9


def test_peak_memory_is_bounded_with_105_classes_and_five_folds(dataset):
    path = dataset.preprocessed / "dataset.json"
    labels = {"background": 0} | {f"c{label}": label for label in range(1, 105)}
    files.write_json(path, files.read_json(path) | {"labels": labels})
    options = {"patch_size": 128, "batch_size": 2, "warmup": 0, "seed": 1, "stem": "plain", "branches": ["lf", "hf"]}
    configure(1, "large", options)
    (peak_bytes,) = run_on_fake_cuda(("measure_peak_memory", "large"))
    print({name: round(size / 2**30, 2) for name, size in peak_bytes.items()})
    assert peak_bytes["nnUNetTrainer"] > 5 * 2**30
    assert peak_bytes["nnUNetTrainerSupervised"] <= 1.05 * peak_bytes["nnUNetTrainer"]
    assert peak_bytes["nnUNetTrainerWTBCP"] <= 1.3 * peak_bytes["nnUNetTrainer"]
    assert peak_bytes["5 fold(s)"] <= 1.01 * peak_bytes["1 fold(s)"]
