"""Measure commands and probes in subprocesses, and format the results. A probe is a function of another script here."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nnunet_wtext.checkpoints.names import FINAL
from nnunet_wtext.checkpoints.paths import find_checkpoint
from nnunet_wtext.utils.runtime import get_cpu_count

STOCK_TRAINER = "nnUNetTrainer"
_NUM_WORKERS = min(3, get_cpu_count())
WORKER_FLAGS = ("-npp", _NUM_WORKERS, "-nps", _NUM_WORKERS)
"""nnU-Net starts three workers of each kind by default, which only costs time on fewer cores."""
TABLE_HEADER = "| What | Ours (s) | Other (s) | Ratio | Ours (MB) | Other (MB) |\n| --- | --- | --- | --- | --- | --- |"


class Cost(NamedTuple):
    """Wall time and peak memory."""

    seconds: float
    megabytes: float = float("nan")


def run_command(name: str, *arguments: object) -> tuple[Cost, str]:
    """Return a program's cost, with the peak memory of its largest process, and its output. Exit if it fails."""
    with tempfile.TemporaryFile("w+") as log:
        start_time = time.perf_counter()
        program = shutil.which(name, path=os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"])))
        process = subprocess.Popen([str(program), *map(str, arguments)], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        log.seek(0)
        if status:
            raise SystemExit(log.read())
        return Cost(seconds, usage.ru_maxrss / 1e3), log.read()


def measure_command(name: str, *arguments: object) -> Cost:
    """Run a program, and return only its cost."""
    cost, _ = run_command(name, *arguments)
    return cost


def run_probe(function_name: str, *arguments: object, script: str = "probes.py") -> dict[str, Cost]:
    """Call a function of `script` in a new process, with `arguments` as strings, and return its costs by name."""
    _, output = run_command("python", Path(__file__).with_name(script), function_name, *arguments)
    result_line = next(line for line in output.splitlines() if line.startswith("RESULT "))
    return {name: Cost(*values) for name, values in json.loads(result_line.removeprefix("RESULT ")).items()}


def format_row(title: str, cost: Cost, baseline: Cost) -> str:
    """Return a Markdown row for `TABLE_HEADER`. Unknown memory is left blank."""
    times = f"{cost.seconds:.3g} | {baseline.seconds:.3g} | {cost.seconds / baseline.seconds:.3g}"
    return f"| {title} | {times} | {cost.megabytes:.0f} | {baseline.megabytes:.0f} |".replace(" nan ", " ")


@dataclass
class Workspace:
    """A directory with nnU-Net's three roots, and the device to measure on."""

    directory: Path
    device: str

    def set_root_variables(self) -> None:
        """Point nnU-Net at this directory, for all subprocesses."""
        for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
            os.environ[name] = str(self.directory / name)

    def get_raw_directory(self, dataset_id: int) -> Path:
        """Return the dataset's directory under nnUNet_raw."""
        return next((self.directory / "nnUNet_raw").glob(f"Dataset{dataset_id:03d}_*"))

    def ensure_model(self, dataset_id: int, trainer_name: str) -> Path:
        """Return the trainer's model directory, after saving an untrained model there if it has none."""
        dataset_name = self.get_raw_directory(dataset_id).name
        model = self.directory / "nnUNet_results" / dataset_name / f"{trainer_name}__nnUNetPlans__3d_fullres"
        if not find_checkpoint(model / "fold_0" / FINAL):
            run_probe("save_untrained_model", dataset_id, trainer_name)
        return model

    def make_output_directory(self) -> Path:
        """Create a new, empty directory."""
        return Path(tempfile.mkdtemp(dir=self.directory))

    def measure_wtext_predict(self, model: Path, scans: Path) -> Cost:
        """Return the cost of `wtext predict`."""
        flags = ("-m", model, "-i", scans, "-o", self.make_output_directory(), "--device", self.device)
        return measure_command("wtext", "predict", *flags)

    def measure_nnunet_predict(self, dataset_id: int, trainer_name: str, scans: Path, *extra_flags: str) -> Cost:
        """Return the cost of `nnUNetv2_predict`."""
        self.ensure_model(dataset_id, trainer_name)
        model_flags = ("-d", dataset_id, "-c", "3d_fullres", "-f", 0, "-tr", trainer_name)
        flags = ("-i", scans, "-o", self.make_output_directory(), "-device", self.device, *WORKER_FLAGS)
        return measure_command("nnUNetv2_predict", *flags, *model_flags, *extra_flags)
