import json
import math
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.distance import cdist

from nnunet_wtext.evaluation.metrics import Scores, score
from nnunet_wtext.io.read import read_scan

MONAI_SCORES = json.loads(Path(__file__).with_name("monai.json").read_text())
"""HD95, ASD, ASSD and NSD by MONAI 1.6.2, from benchmarks/monai_peer.py."""


def generate_random_masks(seed, shape):
    """Return a reference, a prediction and a spacing."""
    rng = np.random.default_rng(seed)
    reference = ndimage.gaussian_filter(rng.normal(size=shape), 2) > 0.02
    prediction = ndimage.gaussian_filter(rng.normal(size=shape), 2) > 0.02
    return reference, prediction, rng.uniform(0.4, 5, len(shape))


def extract_surface(mask):
    return mask ^ ndimage.binary_erosion(mask)


def get_surface_metrics(scores):
    return scores.hd95, scores.asd, scores.assd, scores.nsd


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("shape", [(9, 20, 23), (30, 31)])
def test_distances_match_brute_force_and_monai(seed, shape):
    reference, prediction, spacing = generate_random_masks(seed, shape)
    reference_points = np.argwhere(extract_surface(reference)) * spacing
    prediction_points = np.argwhere(extract_surface(prediction)) * spacing
    distance_matrix = cdist(reference_points, prediction_points)
    to_reference = distance_matrix.min(0)
    to_prediction = distance_matrix.min(1)
    all_distances = np.concatenate((to_reference, to_prediction))
    hd95 = max(np.percentile(to_reference, 95), np.percentile(to_prediction, 95))

    actual = get_surface_metrics(score(reference, prediction, spacing))

    assert actual == pytest.approx((hd95, to_reference.mean(), all_distances.mean(), np.mean(all_distances <= 2)))
    assert actual == pytest.approx(MONAI_SCORES[f"{len(shape)}D {seed}"], rel=1e-4)


def test_distances_match_monai_on_real_anisotropic_masks(real_data):
    scan = read_scan(real_data / "Task38_CHAOS" / "labelsTr" / "chaos_1.nii.gz")
    for label in range(1, 5):
        reference = scan.voxels[0] == label
        prediction = ndimage.binary_dilation(np.roll(reference, (1, 3), (0, 2)))
        actual = get_surface_metrics(score(reference, prediction, scan.spacing))
        assert actual == pytest.approx(MONAI_SCORES[f"CHAOS {label}"], rel=1e-4)


def test_medpy_convention_uses_voxels_and_pools_directions():
    reference, prediction, spacing = generate_random_masks(0, (9, 20, 23))
    reference_surface = extract_surface(reference)
    prediction_surface = extract_surface(prediction)
    to_reference = ndimage.distance_transform_edt(~reference_surface)[prediction_surface]
    to_prediction = ndimage.distance_transform_edt(~prediction_surface)[reference_surface]
    scores = score(reference, prediction, spacing, convention="medpy-voxels")
    assert scores.hd95 == pytest.approx(np.percentile(np.hstack((to_reference, to_prediction)), 95))
    assert scores.asd == pytest.approx(to_reference.mean())
    assert scores.assd == pytest.approx((to_reference.mean() + to_prediction.mean()) / 2)


def test_one_voxel_shift_along_5_mm_axis_is_5_mm():
    mask = np.zeros((6, 10, 10), bool)
    mask[2, 2:8, 2:8] = True
    assert get_surface_metrics(score(mask, np.roll(mask, 1, 0), (5, 1, 1))) == (5, 5, 5, 0)


def test_one_empty_mask_is_a_miss_and_two_give_nan():
    empty = np.zeros((2, 3, 4), bool)
    full = np.ones((2, 3, 4), bool)
    spacing = (6, 1, 1)
    assert score(full, full, spacing) == Scores(dice=1, jaccard=1, hd95=0, asd=0, assd=0, nsd=1, miss=False)
    expected_miss = Scores(dice=0, jaccard=0, hd95=13, asd=13, assd=13, nsd=0, miss=True)
    assert score(full, empty, spacing) == expected_miss
    assert score(empty, full, spacing) == expected_miss
    *values, miss = score(empty, empty, spacing)
    assert all(map(math.isnan, values))
    assert not miss
