import numpy as np
import pytest
import torch
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch.nn import functional as F

from nnunet_wtext.inference.masks import MaskWriter
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.preprocessing.resampling import resample_and_argmax, resample_in_slabs
from nnunet_wtext.utils import files


@pytest.mark.parametrize("spacing", [[0.5, 0.5, 0.5], [4.3, 0.5, 0.6]])
def test_slabwise_resampling_of_26_classes_matches_nnunet(planned, spacing):
    max_slab_bytes = 2**19
    cropped_shape = (20, 25, 22)
    plans = files.read_json(planned / "nnUNet_preprocessed" / "Dataset001_Phantoms" / "nnUNetPlans.json")
    plans |= {"transpose_forward": [2, 0, 1], "transpose_backward": [1, 2, 0]}
    dataset_json = {"labels": {"background": 0, **{f"c{value}": value for value in range(1, 26)}}}
    properties = {
        "spacing": spacing,
        "shape_before_cropping": (23, 26, 24),
        "shape_after_cropping_and_before_resampling": cropped_shape,
        "bbox_used_for_cropping": [[1, 21], [0, 25], [2, 24]],
    }
    logits = torch.randn(26, 10, 12, 11, generator=torch.Generator().manual_seed(0))
    plan = Plan.from_plans(plans, "3d_fullres", dataset_json)

    writer = MaskWriter(plan, max_slab_bytes=max_slab_bytes)
    mask, probability_maps = writer.convert_logits_to_mask(logits, properties, probabilities=True)
    tiled_mask, _ = MaskWriter(plan).convert_logits_to_mask(logits, properties)

    plans_manager = PlansManager(plans)
    expected_mask, expected_probability_maps = convert_predicted_logits_to_segmentation_with_correct_shape(
        logits,
        plans_manager,
        plans_manager.get_configuration("3d_fullres"),
        plans_manager.get_label_manager(dataset_json),
        properties,
        return_probabilities=True,
    )
    np.testing.assert_array_equal(mask, expected_mask)
    np.testing.assert_array_equal(tiled_mask, mask)
    np.testing.assert_allclose(probability_maps, expected_probability_maps, atol=1e-5)
    for _, slab in resample_in_slabs(logits, cropped_shape, None, max_slab_bytes):
        assert 4 * slab.nbytes <= max_slab_bytes


@pytest.mark.parametrize("seed", range(8))
def test_tiled_argmax_equals_argmax_over_all_classes(monkeypatch, seed):
    monkeypatch.setattr("nnunet_wtext.preprocessing.resampling.TILE_SIZE", 7)
    rng = np.random.default_rng(seed)
    coarse_logits = torch.randn(1, 9, 3, 3, 3, generator=torch.Generator().manual_seed(seed))
    logits = F.interpolate(coarse_logits, (10, 12, 11), mode="trilinear")[0]
    shape = rng.choice([5, 10, 12, 31], 3).tolist()
    anisotropic_axis = rng.choice([None, 0, 2])
    mask = np.zeros(shape, np.uint8)
    resample_and_argmax(logits, shape, anisotropic_axis, mask)
    expected = torch.cat([slab.argmax(0) for _, slab in resample_in_slabs(logits, shape, anisotropic_axis)])
    np.testing.assert_array_equal(mask, expected)
