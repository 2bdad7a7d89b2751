import math

import numpy as np
import pytest

from nnunet_wtext.plans.plan import load_plan
from nnunet_wtext.preprocessing.configure import configure
from nnunet_wtext.preprocessing.voxel_budget import select_patch_size
from nnunet_wtext.trainers.timing import estimate_training_seconds, measure_step_seconds
from tests.helpers import CPU, rewrite_nifti, run_trainer


def test_patch_fits_any_budget_and_uses_a_third_of_it(dataset):
    plan = load_plan(dataset, "3d_fullres")
    rng = np.random.default_rng(0)
    for _ in range(10):
        spacing = rng.uniform(0.15, 0.25, 3).tolist()
        patch_voxels = int(rng.integers(10_000, 400_000))
        assert patch_voxels / 3 < math.prod(select_patch_size(plan, spacing, patch_voxels)) <= patch_voxels


def test_plan_within_the_budget_is_unchanged(dataset):
    planned = load_plan(dataset, "3d_fullres")
    plan = configure(1, "small", presets=["cpu-small"]).plan
    assert (plan.spacing, plan.patch_size, plan.options.stem) == (planned.spacing, planned.patch_size, None)


@pytest.mark.parametrize("thickness, is_coarser", [(20, True), (1, False)])
def test_spacing_grows_unless_a_class_is_thin_and_training_needs_no_further_step(dataset, thickness, is_coarser):
    def draw_slab(mask):
        mask[:] = 0
        mask[2 : 2 + thickness] = 1
        return mask

    for path in (dataset.raw / "labelsTr").iterdir():
        rewrite_nifti(path, draw_slab)
    result = configure(1, "small", {"patch_voxels": 2048})
    assert math.prod(result.plan.patch_size) <= 2048
    assert (result.plan.spacing != load_plan(dataset, "3d_fullres").spacing) == is_coarser
    assert not result.needs_preprocessing
    assert run_trainer("Supervised", base="small").plan.spacing == result.plan.spacing


def test_explicit_patch_size_overrides_the_budget(dataset):
    assert configure(1, "small", {"patch_voxels": 512, "patch_size": 16}).plan.patch_size == [16, 16, 16]


def test_estimate_is_the_measured_step_scaled_to_the_run(dataset, monkeypatch):
    clock = iter(range(0, 1000, 2))
    monkeypatch.setattr("nnunet_wtext.trainers.timing.time.perf_counter", lambda: next(clock))
    assert measure_step_seconds(lambda: None) == 2
    short, long = (configure(1, "a", {"epochs": epochs}, presets=["cpu-small"]).plan for epochs in (1, 3))
    assert estimate_training_seconds(long, CPU) == pytest.approx(3 * estimate_training_seconds(short, CPU))
