"""Run by a released commit: writes all that users store, and the masks that its models give."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path

import torch
from nnunetv2.run.run_training import get_trainer_from_args

import nnunet_wtext
from nnunet_wtext import files
from nnunet_wtext.benchmark import run
from nnunet_wtext.benchmark.grid import load_grid
from nnunet_wtext.benchmark.job import Runner
from nnunet_wtext.benchmark.phantoms import write_task
from nnunet_wtext.inference.export import export
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.preprocessing import planning
from nnunet_wtext.preprocessing.configure import configure
from nnunet_wtext.preprocessing.dataset import Dataset, roots_under
from nnunet_wtext.preprocessing.importer import import_task
from nnunet_wtext.trainers.prepare import prepare


def main(home):
    assert home in Path(nnunet_wtext.__file__).parents
    os.environ |= roots_under(home)
    task = home / "Task01_Phantoms"
    write_task(task, train=6, test=1, size=24)
    for number in (1, 2):
        dataset = import_task(task, number, split=task / "split.json", keep_labels=3).dataset
        if number == 2:  # as nnU-Net's own converter leaves it
            description = files.read_json(dataset.raw / "dataset.json")
            del description["overwrite_image_reader_writer"]
            files.write_json(dataset.raw / "dataset.json", description)
        planning.plan(dataset)
        planning.preprocess(dataset, "3d_fullres")
        configure(number, "old", {"epochs": 2, "steps_per_epoch": 2, "base_features": 4, "seed": 1, "mirror_axes": [0]})
    has_wait_option = nnunet_wtext.__version__ != "0.1.0"
    start_teacher_early = {"wait_for_classes": False} if has_wait_option else {}
    configure(1, "stopped", {"epochs": 3, "steps_per_epoch": 2, "seed": 1} | start_teacher_early, presets=["cpu-small"])

    def trainer_of(number, name, kind):
        return get_trainer_from_args(str(number), name, 0, f"nnUNetTrainer{kind}", device=torch.device("cpu"))

    for number, kind in ((1, "Supervised"), (2, "BCP"), (1, "WTBCP"), (2, "PatchFree"), (1, "PatchFreeBCP")):
        trainer = trainer_of(number, "old", kind)
        trainer.run_training()
        predict(trainer.folder, home / "scans", home / "masks" / kind)
        export(trainer.folder, home / "exports" / f"{kind}.zip")

    stopped = trainer_of(1, "stopped", "WTBCP")

    def step(batch, ordinary=stopped.train_step):
        ordinary(batch)
        if stopped.step == 3:
            signal.raise_signal(signal.SIGTERM)

    stopped.train_step = step
    with contextlib.suppress(SystemExit):
        stopped.run_training()

    import_task(task, 3, split=task / "split.json", keep_labels=3)
    planning.plan(dataset := Dataset.find(3))
    planning.preprocess(dataset, "3d_fullres")
    configure(3, "prepared", {"epochs": 2, "steps_per_epoch": 2, "base_features": 4, "warmup": 0})
    prepare(3, "prepared", "nnUNetTrainerWTBCP")
    shutil.rmtree(dataset.raw)

    run.run_locally = lambda grid, jobs: [Runner()(grid, job) or job for job in jobs]
    assert not run.run_benchmark(load_grid(home / "benchmark.toml")).failures


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # as in the Python that it was released for
    main(Path(sys.argv[1]))
