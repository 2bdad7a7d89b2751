import numpy as np
import pytest
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner

from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.plans.topology import fit_architecture
from nnunet_wtext.plans.whole_volume import ACTIVATIONS_IN_8_GB, count_activations, plan_whole_volume
from nnunet_wtext.preprocessing.coarse_grid import compute_round_trip_dice
from nnunet_wtext.utils import files
from tests.helpers import make_trainer, make_unet_architecture

# Approximate values of: spacing, largest shape, nnU-Net's patch size, input channels, output channels, and whether
# a whole volume fits in memory at the planned spacing.
DECATHLON_TASKS = {
    "brain": ([1, 1, 1], [149, 187, 160], [128, 128, 128], 4, 4, True),
    "heart": ([1.37, 1.25, 1.25], [130, 320, 260], [80, 192, 160], 1, 2, True),
    "liver": ([1, 0.77, 0.77], [900, 666, 666], [128, 128, 128], 1, 3, False),
    "hippocampus": ([1, 1, 1], [47, 59, 43], [40, 56, 40], 1, 3, True),
    "prostate": ([3.6, 0.625, 0.625], [24, 384, 384], [20, 320, 256], 2, 3, True),
    "lung": ([1.24, 0.79, 0.79], [330, 636, 636], [80, 192, 160], 1, 2, False),
    "pancreas": ([2.5, 0.8, 0.8], [280, 623, 623], [40, 224, 224], 1, 3, False),
    "vessel": ([1.5, 0.8, 0.8], [330, 626, 626], [64, 192, 192], 1, 3, False),
    "spleen": ([1.6, 0.79, 0.79], [480, 630, 630], [64, 192, 160], 1, 2, False),
    "colon": ([3, 0.78, 0.78], [240, 640, 640], [56, 192, 192], 1, 2, False),
}


def make_patch_plan(root_directory, spacing, patch_size, num_channels, num_heads):
    """Return a plan such as nnU-Net's planner writes, based on the plans file under `root_directory`."""
    unet = make_unet_architecture(len(spacing), width=32)
    architecture, patch_size = fit_architecture(unet, spacing, patch_size)
    plans = files.read_json(next(root_directory.glob("nnUNet_preprocessed/*/nnUNetPlans.json")))
    plans["transpose_forward"] = [0, 1, 2]
    plans["configurations"]["2d"] |= {
        "spacing": spacing,
        "patch_size": patch_size,
        "batch_size": 2,
        "architecture": architecture,
    }
    labels = {"background": 0} | {f"c{value}": value for value in range(1, num_heads)}
    return Plan.from_plans(plans, "2d", {"channel_names": list(range(num_channels)), "labels": labels})


@pytest.mark.parametrize("task_name", DECATHLON_TASKS)
@pytest.mark.parametrize("ndim", [3, 2])
def test_every_decathlon_shape_fits_the_activation_budget(planned, task_name, ndim):
    spacing, shape, patch_size, num_channels, num_heads, fits_at_planned_spacing = DECATHLON_TASKS[task_name]
    patch_plan = make_patch_plan(planned, spacing[-ndim:], patch_size[-ndim:], num_channels, num_heads)
    smaller_shape = [side * 2 // 3 for side in shape]
    fingerprint = {"spacings": [spacing, spacing], "shapes_after_crop": [shape, smaller_shape]}

    plan = plan_whole_volume(patch_plan, fingerprint)

    activations = plan.batch_size * count_activations(plan.architecture, plan.patch_size, num_channels, num_heads)
    assert 0 < activations <= ACTIVATIONS_IN_8_GB[ndim]
    max_input_shape = np.array(plan.patch_size)
    assert (max_input_shape * plan.spacing >= np.multiply(shape, spacing)[-ndim:]).all()
    kwargs = plan.architecture["arch_kwargs"]
    total_stride = np.prod([kwargs["downsampling"], *kwargs["strides"]], axis=0)
    assert (max_input_shape % total_stride == 0).all()
    keeps_grid = plan.data_identifier == patch_plan.data_identifier
    assert keeps_grid == (fits_at_planned_spacing or ndim == 2)
    if task_name == "prostate" and ndim == 3:
        assert kwargs["downsampling"] == [1, 2, 2]


def test_activation_budget_equals_the_planner_reference(dataset):
    planner = ExperimentPlanner(dataset.name)
    expected = {
        2: planner.UNet_reference_val_2d * planner.UNet_reference_val_corresp_bs_2d,
        3: planner.UNet_reference_val_3d * planner.UNet_reference_val_corresp_bs_3d,
    }
    assert expected == ACTIVATIONS_IN_8_GB


def test_coarse_grid_erases_only_thin_objects():
    thin_mask = np.zeros((40, 40, 40), bool)
    thin_mask[5:35, 5:7, 5:7] = True
    thick_mask = np.zeros((40, 40, 40), bool)
    thick_mask[10:30, 10:30, 10:30] = True
    fine_spacing = [1, 1, 1]
    coarse_spacing = [5, 5, 5]
    assert compute_round_trip_dice(thin_mask, fine_spacing, fine_spacing) == 1
    assert compute_round_trip_dice(thin_mask, fine_spacing, coarse_spacing) == 0
    assert compute_round_trip_dice(thick_mask, fine_spacing, coarse_spacing) > 0.9


def test_min_input_shape_is_the_smallest_labeled_scan_only_without_cuts(dataset):
    path = dataset.preprocessed / "dataset_fingerprint.json"
    fingerprint = files.read_json(path)
    files.write_json(path, fingerprint | {"shapes_after_crop": [[24, 70, 40], [30, 24, 50], [26, 30, 90]]})
    without_cuts = make_trainer("PatchFree", cut_share=0).plan.build_network().padding_spec
    assert without_cuts.min_shape == [24, 24, 40]
    with_cuts = make_trainer("PatchFree").plan.build_network().padding_spec
    assert with_cuts.min_shape == with_cuts.multiples
