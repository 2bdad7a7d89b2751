import numpy as np
import pytest

from nnunet_wtext.benchmark.demo import demo
from tests.helpers import compute_foreground_dice, read_voxels

NUM_STEPS = 100
MIN_DICE = 0.6


def compute_mean_dice(prediction_directory, reference_directory):
    scores = []
    for path in prediction_directory.glob("*.nii.gz"):
        prediction = read_voxels(path)
        reference = read_voxels(reference_directory / path.name)
        scores += [compute_foreground_dice(prediction == label, reference == label) for label in (1, 2)]
    return np.mean(scores)


def test_demo_learns_to_segment_phantoms(tmp_path):
    directory = tmp_path / "demo"
    messages = []
    dice_by_method = demo(directory, steps=NUM_STEPS, say=messages.append)
    assert set(dice_by_method) == {"WT-BCP", "Patch-free"}
    assert min(dice_by_method.values()) > MIN_DICE, dice_by_method
    for method, dice in dice_by_method.items():
        assert dice == pytest.approx(compute_mean_dice(directory / method, directory / "Task01_Phantoms" / "labelsTr"))
    assert "synthetic" in messages[0]
    assert (directory / "overlay.png").stat().st_size > 10_000
