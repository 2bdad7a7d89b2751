"""Time each trainer and command against its nnU-Net counterpart, and print the ratios as Markdown.

    python benchmarks/speed.py SMALL_TASK LARGE_TASK WORK_DIRECTORY [--device cuda] [--only training ...]

Both tasks are Decathlon directories; the small one needs a split.json. Networks have the planned width and
untrained weights, since time does not depend on the weights. Run it on an idle machine.
"""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from measurement import (
    STOCK_TRAINER,
    TABLE_HEADER,
    WORKER_FLAGS,
    Cost,
    Workspace,
    format_row,
    measure_command,
    run_probe,
)
from shapes import SCENARIOS

from nnunet_wtext.integration.registry import TRAINER_MODULES
from nnunet_wtext.utils.runtime import get_cpu_count

PATCH_FREE_TRAINER = "nnUNetTrainerPatchFree"
SMALL_ID = 1
LARGE_ID = 2
IMPORTED_ID = 11
CONVERTED_ID = 12

Row = tuple[str, Cost, Cost]
"""The title, the plugin's cost, and the baseline's cost."""


@dataclass
class SpeedBenchmark(Workspace):
    """One method for each group of rows."""

    small_task: Path
    large_task: Path
    steps_per_epoch: int
    monai_python: str | None

    def measure_training(self) -> Iterator[Row]:
        """Time a step of each trainer, and an epoch of the supervised one."""
        baseline = run_probe("time_step", STOCK_TRAINER, self.device)["step"]
        for trainer_name in TRAINER_MODULES:
            cost = run_probe("time_step", trainer_name, self.device)["step"]
            yield f"{trainer_name} step / stock step", cost, baseline
        cost = run_probe("time_epoch", "nnUNetTrainerSupervised", self.device, self.steps_per_epoch)["epoch"]
        baseline = run_probe("time_epoch", STOCK_TRAINER, self.device, self.steps_per_epoch)["epoch"]
        yield f"nnUNetTrainerSupervised epoch / stock epoch, {self.steps_per_epoch} steps", cost, baseline

    def measure_forward_passes(self) -> Iterator[Row]:
        """Time one inference pass of each network."""
        costs = run_probe("time_forward_passes", self.device)
        for name in ("WT-BCP", "Patch-free"):
            yield f"{name} inference pass / stock U-Net", costs[name], costs["stock"]
            yield "The same, with the stock U-Net in our memory format", costs[name], costs["stock, optimized"]

    def measure_small_scans(self) -> Iterator[Row]:
        """Time both prediction commands with the same model."""
        scans = self.get_raw_directory(SMALL_ID) / "imagesTs"
        cost = self.measure_wtext_predict(self.ensure_model(SMALL_ID, STOCK_TRAINER), scans)
        baseline = self.measure_nnunet_predict(SMALL_ID, STOCK_TRAINER, scans)
        yield "Small scans, stock model: wtext predict / nnUNetv2_predict", cost, baseline

    def measure_large_scans(self) -> Iterator[Row]:
        """Time patch-free prediction against nnU-Net's sliding window."""
        scans = self.get_raw_directory(LARGE_ID) / "imagesTr"
        baseline = self.measure_nnunet_predict(LARGE_ID, STOCK_TRAINER, scans, "--disable_tta")
        cost = self.measure_wtext_predict(self.ensure_model(LARGE_ID, PATCH_FREE_TRAINER), scans)
        yield "Large scans: wtext predict, patch-free / stock model, --disable_tta", cost, baseline

    def measure_scenarios(self) -> Iterator[Row]:
        """Time both prediction commands on each scenario of shapes.py."""
        plans = self.directory / "nnUNet_preprocessed" / self.get_raw_directory(SMALL_ID).name / "nnUNetPlans.json"
        for name, scenario in SCENARIOS.items():
            directory = self.directory / name
            if not directory.exists():
                run_probe("write_scenario", name, plans, directory, script="shapes.py")
            model = directory / "model"
            scans = directory / "scans"
            flags = ("-m", model, "-f", *range(scenario.num_folds), "-device", self.device, *WORKER_FLAGS)
            output_directory = self.make_output_directory()
            baseline = measure_command("nnUNetv2_predict_from_modelfolder", "-i", scans, "-o", output_directory, *flags)
            yield f"{name}: wtext predict / nnU-Net's command", self.measure_wtext_predict(model, scans), baseline

    def measure_in_memory_prediction(self) -> Iterator[Row]:
        """Time `Segmenter.predict` against prediction from files."""
        model = self.ensure_model(SMALL_ID, PATCH_FREE_TRAINER)
        scans = self.get_raw_directory(SMALL_ID) / "imagesTs"
        costs = run_probe("time_in_memory_prediction", model, scans, self.device)
        yield "A scan in memory / a scan of a directory", costs["memory"], costs["directory"]

    def measure_metrics(self) -> Iterator[Row]:
        """Time the surface metrics against MONAI's."""
        if not self.monai_python:
            print("Metrics are skipped: --monai is not set. See monai_peer.py.", file=sys.stderr)
            return
        mask_path = min((self.get_raw_directory(LARGE_ID) / "labelsTr").iterdir())
        costs = run_probe("time_metrics", mask_path, self.monai_python)
        yield "All metrics, one large scan / MONAI's HD95, ASD, ASSD and NSD", costs["wtext"], costs["monai"]
        yield "The same / MONAI's distances, computed only once", costs["wtext"], costs["monai, once"]

    def measure_commands(self) -> Iterator[Row]:
        """Time `import`, `check` and `evaluate` on both tasks."""
        for dataset_id, task in ((SMALL_ID, self.small_task), (LARGE_ID, self.large_task)):
            cost = measure_command("wtext", "import", task, "--id", IMPORTED_ID)
            baseline = measure_command("nnUNetv2_convert_MSD_dataset", "-i", task, "-overwrite_id", CONVERTED_ID)
            yield f"wtext import / nnUNetv2_convert_MSD_dataset, {task.name}", cost, baseline

            imported = self.get_raw_directory(IMPORTED_ID)
            code = (
                "from nnunetv2.experiment_planning.verify_dataset_integrity import verify_dataset_integrity\n"
                f"verify_dataset_integrity({str(imported)!r})"
            )
            cost = measure_command("wtext", "check", IMPORTED_ID)
            baseline = measure_command("python", "-c", code)
            yield "wtext check / nnU-Net's integrity check", cost, baseline

            masks = imported / "labelsTr"
            summary_path = self.make_output_directory() / "summary.json"
            dataset_json = json.loads((self.get_raw_directory(dataset_id) / "dataset.json").read_text())
            labels = list(dataset_json["labels"].values())[1:]
            baseline = measure_command("nnUNetv2_evaluate_simple", masks, masks, "-o", summary_path, "-l", *labels)
            cost = measure_command("wtext", "evaluate", masks, masks)
            yield "wtext evaluate / nnUNetv2_evaluate_simple", cost, baseline

            shutil.rmtree(imported)
            shutil.rmtree(self.get_raw_directory(CONVERTED_ID))

    def measure_scaling(self) -> Iterator[Row]:
        """Time `wtext predict` on 10 times the scans, and on 10 times the voxels."""
        model = self.ensure_model(SMALL_ID, PATCH_FREE_TRAINER)
        scan_path = min((self.get_raw_directory(SMALL_ID) / "imagesTs").iterdir())
        directories = [self.make_output_directory() for _ in range(4)]
        run_probe("write_scaling_inputs", scan_path, *directories)
        few, many, small, large = [self.measure_wtext_predict(model, directory) for directory in directories]
        yield "wtext predict, 200 scans / 20 scans", many, few
        yield "wtext predict, a scan with 10 times the voxels / the first", large, small


GROUPS = {
    "training": SpeedBenchmark.measure_training,
    "passes": SpeedBenchmark.measure_forward_passes,
    "small_scans": SpeedBenchmark.measure_small_scans,
    "large_scans": SpeedBenchmark.measure_large_scans,
    "shapes": SpeedBenchmark.measure_scenarios,
    "in_memory": SpeedBenchmark.measure_in_memory_prediction,
    "metrics": SpeedBenchmark.measure_metrics,
    "commands": SpeedBenchmark.measure_commands,
    "scaling": SpeedBenchmark.measure_scaling,
}


def main() -> None:
    """Print the rows of the selected groups."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("small_task", "large_task", "work_directory"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps-per-epoch", type=int, default=250)
    parser.add_argument("--monai", help="a Python interpreter that has MONAI, for the metrics")
    parser.add_argument("--only", nargs="*", choices=GROUPS, default=list(GROUPS))
    arguments = parser.parse_args()
    benchmark = SpeedBenchmark(
        directory=arguments.work_directory.resolve(),
        device=arguments.device,
        small_task=arguments.small_task,
        large_task=arguments.large_task,
        steps_per_epoch=arguments.steps_per_epoch,
        monai_python=arguments.monai,
    )
    benchmark.set_root_variables()
    os.environ["PYTHON_CPU_COUNT"] = str(get_cpu_count())  # nnU-Net would start a thread for each core of the machine
    if not benchmark.directory.exists():
        run_probe("prepare_datasets", benchmark.small_task, benchmark.large_task)
    print(TABLE_HEADER)
    for group in arguments.only:
        for row in GROUPS[group](benchmark):
            print(format_row(*row), flush=True)


if __name__ == "__main__":
    main()
