"""The preprocessing at inference, against nnU-Net's."""

from pathlib import Path

import numpy as np
import pytest
from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis

from nnunet_wtext.io.scan import Scan
from nnunet_wtext.preprocessing import network_input
from nnunet_wtext.preprocessing.resampling import get_anisotropic_axis
from tests.inference.helpers import load_phantom_plan


@pytest.mark.parametrize("seed", range(24))
def test_preprocessing_matches_nnunet(planned, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(network_input, "MAX_SPLINE_MATRIX_SIZE", rng.choice([12, 99]))
    plan = load_phantom_plan(
        planned,
        configuration=rng.choice(["2d", "3d_fullres"]),
        transpose_forward=rng.permutation(3).tolist(),
        use_mask_for_norm=[bool(seed % 2)],
        normalization_schemes=["CTNormalization" if seed % 3 == 0 else "ZScoreNormalization"],
    )
    voxels = rng.uniform(50, 250, rng.integers(6, 18, 3))
    voxels[rng.uniform(size=voxels.shape) <= 0.2] = 0
    voxels = np.pad(voxels, rng.integers(0, 3, (3, 2)))
    spacing = rng.choice([0.61, 1, 1.33, 4.7], 3)
    scan = Scan(Path("a"), voxels[None], np.diag([*spacing, 1]))

    image, properties = network_input.preprocess_for_inference([scan], plan)

    raw_image, raw_properties = plan.reader_geometry.convert_scans([scan])
    preprocessor = plan.configuration_manager.preprocessor_class(verbose=False)
    expected_image, _, expected_properties = preprocessor.run_case_npy(
        raw_image, None, raw_properties, plan.plans_manager, plan.configuration_manager, plan.description
    )
    np.testing.assert_allclose(image, expected_image, atol=2e-4)
    for key in ("shape_before_cropping", "bbox_used_for_cropping", "shape_after_cropping_and_before_resampling"):
        np.testing.assert_array_equal(properties[key], expected_properties[key])


def test_anisotropic_axis_matches_nnunet():
    rng = np.random.default_rng(0)
    for old_spacing, new_spacing in rng.choice([0.5, 1, 3, 5], (200, 2, 3)).tolist():
        _, expected = determine_do_sep_z_and_axis(None, old_spacing, new_spacing)
        assert get_anisotropic_axis(old_spacing, new_spacing) == expected
