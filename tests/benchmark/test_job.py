import signal

import pytest

from nnunet_wtext.benchmark.grid import Job
from nnunet_wtext.benchmark.job import Runner, make_trainer
from nnunet_wtext.plans.plan import load_plan
from nnunet_wtext.utils import files
from tests.benchmark.helpers import make_grid
from tests.helpers import CPU


@pytest.mark.parametrize("lateral_resolution, expected_axes", [("half", (0, 1, 2)), ("full", ())])
def test_half_resolution_uses_the_mirror_axes_of_full_resolution(
    dataset, task, monkeypatch, lateral_resolution, expected_axes
):
    full_spacing = load_plan(dataset, "3d_fullres").spacing

    def find_lateral_labels(plan):
        resolution = "full" if plan.spacing == full_spacing else "half"
        return [1, 2] if resolution == lateral_resolution else []

    monkeypatch.setattr("nnunet_wtext.plans.dataset_analysis.find_dataset_lateral_labels", find_lateral_labels)
    grid = make_grid(task)
    full_plan = make_trainer(grid, Job("full-resolution", labels=2, seed=1), dataset, CPU, fold="all").plan
    half_plan = make_trainer(grid, Job("half-resolution", labels=2, seed=1), dataset, CPU, fold="all").plan
    assert full_plan.spacing == full_spacing
    assert half_plan.spacing != full_spacing
    assert half_plan.options.mirror_axes == full_plan.options.mirror_axes == expected_axes


def test_runner_restores_the_default_sigterm_handler(task, monkeypatch):
    monkeypatch.setattr("nnunet_wtext.benchmark.job._run_job", lambda *_: signal.getsignal(signal.SIGTERM))
    grid = make_grid(task)
    job = Job("supervised", labels=2, seed=1)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Runner()(grid, job)
    assert files.read_json(job.get_result_path(grid)) == signal.SIG_DFL
