"""Run the whole pipeline on phantoms, on a CPU: import, plan, train, predict and score."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from nnunetv2.run.run_training import run_training

from nnunet_wtext.benchmark.phantoms import write_phantom_task
from nnunet_wtext.datasets.layout import IMAGES_TR, IMAGES_TS, get_nnunet_root, get_root_variables
from nnunet_wtext.errors import WtextError, raise_if_fatal
from nnunet_wtext.evaluation.folders import evaluate
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.preprocessing import planning
from nnunet_wtext.preprocessing.configure import configure
from nnunet_wtext.preprocessing.importer import import_task
from nnunet_wtext.reporting.overlays import OverlayRow, plot_overlays
from nnunet_wtext.utils import files
from nnunet_wtext.utils.runtime import find_device, override_environment
from nnunet_wtext.utils.visualization import render_png

TRAINERS = {"WT-BCP": "nnUNetTrainerWTBCP", "Patch-free": "nnUNetTrainerPatchFree"}
CONFIGURATION = "demo"
NUM_EPOCHS = 5
NUM_OVERLAY_CASES = 2


def demo(folder: Path, *, steps: int = 300, say: Callable[[str], None] = print) -> dict[str, float]:
    """Train WT-BCP and the patch-free network on phantoms, and return each method's mean test Dice, from 0 to 1.

    Args:
        folder: A new or empty directory for all output, including overlay.png.
        steps: The training steps of each method.
        say: Receives each progress message.
    """
    directory = Path(folder)
    if directory.exists() and any(directory.iterdir()):
        raise WtextError(f"{directory} is not empty. Pass a new directory.")
    say("The data is synthetic: these scores show that the software runs, not how well it does on patients.")
    task_directory = write_phantom_task(directory / "Task01_Phantoms", num_train=20, num_test=4)
    dice_by_method = {}
    with override_environment(**get_root_variables(directory)), (directory / "nnunet.log").open("w") as log_file:
        say("Importing 3 labelled, 17 unlabelled and 4 test phantoms")
        dataset = import_task(task_directory, 1, split=task_directory / "split.json", keep_labels=3).dataset

        say("Planning")
        with _redirect_output(log_file):
            planning.plan_dataset(dataset)
        steps_per_epoch = max(1, steps // NUM_EPOCHS)
        options = {"epochs": NUM_EPOCHS, "steps_per_epoch": steps_per_epoch, "learning_rate": 0.01, "seed": 1}
        configure(1, CONFIGURATION, options, presets=["cpu-small"])

        say("Preprocessing")
        with _redirect_output(log_file):
            planning.preprocess_dataset(dataset, CONFIGURATION)

        for method, trainer_name in TRAINERS.items():
            say(f"Training {method} for {steps} steps")
            with _redirect_output(log_file):
                run_training(dataset.name, CONFIGURATION, "all", trainer_name, device=find_device("cpu"))
            model = get_nnunet_root("nnUNet_results") / dataset.name / f"{trainer_name}__nnUNetPlans__{CONFIGURATION}"
            result = predict(model, dataset.raw / IMAGES_TS, directory / method, device="cpu")
            raise_if_fatal(result.findings)
            scores = evaluate(dataset.raw / "labelsTs", directory / method)
            dice_by_label = scores.groupby("label")["dice"].mean()
            dice_by_method[method] = float(dice_by_label.mean())
            organ_dice, lesion_dice = 100 * dice_by_label
            say(f"{method} Dice on the test phantoms: organ {organ_dice:.1f}, lesion {lesion_dice:.1f}")

    overlay_path = _write_overlay(directory, task_directory)
    say(f"Overlay picture: {overlay_path}")
    return dice_by_method


@contextlib.contextmanager
def _redirect_output(log_file: TextIO) -> Iterator[None]:
    with contextlib.redirect_stdout(log_file), contextlib.redirect_stderr(log_file):
        yield


def _write_overlay(directory: Path, task_directory: Path) -> Path:
    """Draw the reference and each method's prediction for the first test cases, and return the PNG's path."""
    file_names = sorted(path.name for path in (directory / "WT-BCP").glob("*.nii.gz"))
    rows = []
    for file_name in file_names[:NUM_OVERLAY_CASES]:
        mask_paths = {"Reference": task_directory / "labelsTr" / file_name}
        mask_paths |= {method: directory / method / file_name for method in TRAINERS}
        rows.append(OverlayRow(f"synthetic {file_name}", task_directory / IMAGES_TR / file_name, mask_paths))
    path = directory / "overlay.png"
    files.write_bytes(path, render_png(plot_overlays(rows)))
    return path
