"""The budgets of stock trainers, in nnU-Net's own training loop, with simulated steps and a simulated clock."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as stock_module

from nnunet_wtext.benchmark import stock_schedule
from nnunet_wtext.benchmark.grid import Job
from nnunet_wtext.benchmark.job import make_trainer
from nnunet_wtext.plans.plan import load_plan
from nnunet_wtext.utils import files
from tests.benchmark.helpers import FAST_OPTIONS, make_grid
from tests.helpers import CPU

STEP_SECONDS = 0.25
NUM_EPOCHS = 6
SMALL_PATCH = {"patch_size": [16, 16, 8], "batch_size": 3}


def make_stock_trainer(dataset, directory, method, other_methods=(), **options):
    grid = make_grid(directory / "task", methods=[method, *other_methods], options=FAST_OPTIONS | SMALL_PATCH | options)
    return make_trainer(grid, Job(method, labels=3, seed=1), dataset, CPU, fold="all")


def simulate_training(trainer, monkeypatch, max_steps=None):
    """Run `trainer` until it ends or has taken `max_steps`, and return the learning rate of each step."""
    learning_rates = []

    def run_step(_):
        if len(learning_rates) == max_steps:
            raise KeyboardInterrupt
        learning_rates.append(trainer.optimizer.param_groups[0]["lr"])
        return {"loss": np.zeros(())}

    monkeypatch.setattr(stock_module, "time", lambda: STEP_SECONDS * len(learning_rates))
    trainer.get_dataloaders = lambda: (iter(dict, None), iter(dict, None))
    trainer.train_step = run_step
    trainer.validation_step = lambda _: dict.fromkeys(("loss", "tp_hard", "fp_hard", "fn_hard"), np.ones(2))
    trainer.logger.plot_progress_png = trainer._maybe_plot_progress = lambda *_, **__: None
    try:
        trainer.run_training()
    except KeyboardInterrupt:
        assert max_steps
    return learning_rates


@pytest.fixture(autouse=True)
def few_epochs(monkeypatch):
    monkeypatch.setattr(stock_schedule, "MIN_EPOCHS", NUM_EPOCHS)


def test_timed_run_keeps_its_budget_and_decay_across_a_resume(dataset, tmp_path, monkeypatch):
    trainer = make_stock_trainer(dataset, tmp_path, "stock", minutes=2)
    first_rates = simulate_training(trainer, monkeypatch, max_steps=250)
    resumed = make_stock_trainer(dataset, tmp_path, "stock", minutes=50)  # the saved budget takes precedence
    assert resumed.current_epoch == trainer.current_epoch > 2
    later_rates = simulate_training(resumed, monkeypatch)

    rates = [rate for rate in first_rates if rate > later_rates[0]] + later_rates
    assert len(rates) == stock_schedule.count_recorded_steps(Path(resumed.output_folder)) == 120 / STEP_SECONDS
    assert list(dict.fromkeys(rates)) == pytest.approx(0.01 * (1 - np.arange(NUM_EPOCHS) / NUM_EPOCHS) ** 0.9)


def test_equal_steps_shorten_the_warm_up_with_the_run(dataset, tmp_path, monkeypatch):
    trainer = make_stock_trainer(dataset, tmp_path, "nnUNetTrainer_warmup", epochs=2, steps_per_epoch=22)
    trainer.disable_checkpointing = True
    rates = simulate_training(trainer, monkeypatch)
    assert len(rates) == 44
    assert rates == sorted(rates, reverse=True)
    assert rates[0] == 0.01
    assert rates[-1] < 0.003


def test_multiple_is_of_the_slowest_method(dataset, tmp_path, monkeypatch):
    seconds = {"supervised": 1000, "wtbcp": 1500, "all-labels": 9000}
    monkeypatch.setattr(
        "nnunet_wtext.benchmark.job._train_fold", lambda _, job, *__: SimpleNamespace(seconds=seconds[job.method])
    )
    trainer = make_stock_trainer(dataset, tmp_path, "stock@2x", other_methods=seconds)
    trainer.on_epoch_start()
    assert files.read_json(Path(trainer.output_folder, stock_schedule.SCHEDULE_FILE))["seconds"] == 3000
    assert trainer.num_epochs == 100
    assert trainer.configuration_manager.patch_size == SMALL_PATCH["patch_size"]


def test_own_schedule_ignores_the_options(dataset, tmp_path):
    trainer = make_stock_trainer(dataset, tmp_path, "nnUNetTrainer_250epochs@own", minutes=1)
    plan = load_plan(dataset, "3d_fullres")
    assert (trainer.num_epochs, trainer.num_iterations_per_epoch) == (250, 250)
    assert trainer.configuration_manager.patch_size == plan.patch_size
    assert trainer.configuration_manager.batch_size == plan.batch_size
