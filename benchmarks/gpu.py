"""Test the plugin on a GPU, and time it against nnU-Net, in under an hour. It needs no data.

    python benchmarks/gpu.py WORK_DIRECTORY [--device cpu] [--only steps ...]

Each stage takes a few minutes and saves its table in WORK_DIRECTORY, so a second call resumes where the first
stopped. The phantoms have four channels and the size of a brain scan; with `--device cpu` they are small.
`nnUNet_compile=0` excludes torch.compile from the timings.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

from measurement import STOCK_TRAINER, TABLE_HEADER, Workspace, format_row, run_command, run_probe

from nnunet_wtext.integration.registry import TRAINER_MODULES

GPU_TESTS_DIRECTORY = Path(__file__).parents[1] / "tests" / "gpu"
PROBE_SCRIPT = "gpu_probes.py"
PATCH_FREE_TRAINER = "nnUNetTrainerPatchFree"
TIMED_TRAINERS = ["nnUNetTrainerWTBCP", PATCH_FREE_TRAINER]
MAX_LOSS_ERROR = 0.01
MAX_GRADIENT_ERROR = 0.2
"""Relative to float32. Half precision flips a few ReLUs and pseudo-labels, which changes the gradient."""


def run_tests(workspace: Workspace) -> Iterator[str]:
    """Run the CUDA tests, or their simulation on a CPU, and yield pytest's summary line."""
    path = GPU_TESTS_DIRECTORY / ("test_cuda.py" if workspace.device == "cuda" else "test_fake_cuda.py")
    _, output = run_command("python", "-m", "pytest", "-q", "-n", min(4, os.cpu_count() or 1), path)
    yield output.splitlines()[-1]


def _compare_with_float32(workspace: Workspace, mode: str, trainer_names: list[str]) -> Iterator[str]:
    yield f"| Relative distance of {mode} from float32 | Loss | Gradient |\n| --- | --- | --- |"
    errors = run_probe("compute_relative_errors", workspace.device, mode, *trainer_names, script=PROBE_SCRIPT)
    for name, (loss_error, gradient_error) in errors.items():
        if not (loss_error < MAX_LOSS_ERROR and gradient_error < MAX_GRADIENT_ERROR):
            raise SystemExit(
                f"{name} under {mode} differs from float32: the relative error is {loss_error} in the loss "
                f"(limit {MAX_LOSS_ERROR}) and {gradient_error} in the gradient (limit {MAX_GRADIENT_ERROR})."
            )
        yield f"| {name} | {loss_error:.1e} | {gradient_error:.1e} |"


def check_autocast(workspace: Workspace) -> Iterator[str]:
    """Compare each trainer's first step under autocast with float32."""
    return _compare_with_float32(workspace, "autocast", list(TRAINER_MODULES))


def check_compilation(workspace: Workspace) -> Iterator[str]:
    """Compare a compiled first step with an eager one."""
    return _compare_with_float32(workspace, "torch.compile", TIMED_TRAINERS)


def measure_steps(workspace: Workspace) -> Iterator[str]:
    """Time a training step against nnU-Net's."""
    baseline = run_probe("time_step", STOCK_TRAINER, workspace.device)["step"]
    yield TABLE_HEADER
    for name in TIMED_TRAINERS:
        yield format_row(f"{name} step / stock step", run_probe("time_step", name, workspace.device)["step"], baseline)


def measure_data_loading(workspace: Workspace) -> Iterator[str]:
    """Measure whether four cores load batches as fast as the device consumes them."""
    yield TABLE_HEADER
    for name in TIMED_TRAINERS:
        costs = run_probe("time_data_loading", name, workspace.device, script=PROBE_SCRIPT)
        title = f"{name}: step on a cached batch / step with loading on 4 cores (device utilization)"
        yield format_row(title, costs["cached"], costs["loaded"])
        title = f"{name}: host time per batch / with augmentation on the host"
        yield format_row(title, costs["device augmentation"], costs["host augmentation"])


def measure_prediction(workspace: Workspace) -> Iterator[str]:
    """Time patch-free prediction against nnU-Net's, for the logits alone and for the whole command."""
    stock_model = workspace.ensure_model(1, STOCK_TRAINER)
    patch_free_model = workspace.ensure_model(1, PATCH_FREE_TRAINER)
    scans = workspace.get_raw_directory(1) / "imagesTs"
    costs = run_probe("time_predictors", workspace.device, patch_free_model, stock_model, scans, script=PROBE_SCRIPT)
    yield TABLE_HEADER
    for name in ("stock", "stock without mirroring"):
        yield format_row(f"Logits of one scan: patch-free / {name}", costs["patch-free"], costs[name])
    cost = workspace.measure_wtext_predict(patch_free_model, scans)
    baseline = workspace.measure_nnunet_predict(1, STOCK_TRAINER, scans)
    yield format_row("Five scans: wtext predict, patch-free / nnUNetv2_predict, stock", cost, baseline)


STAGES = {
    "tests": run_tests,
    "autocast": check_autocast,
    "compiled": check_compilation,
    "steps": measure_steps,
    "feeding": measure_data_loading,
    "prediction": measure_prediction,
}


def main() -> None:
    """Run the selected stages that have no saved table, and print all their tables."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--only", nargs="*", choices=STAGES, default=list(STAGES))
    arguments = parser.parse_args()
    workspace = Workspace(arguments.work_directory.resolve(), arguments.device)
    workspace.set_root_variables()
    ready_marker = workspace.directory / "ready"
    if not ready_marker.exists():
        run_probe("prepare_phantom_dataset", workspace.directory, workspace.device, script=PROBE_SCRIPT)
        ready_marker.touch()
    for name in arguments.only:
        table_path = workspace.directory / f"{name}.md"
        if not table_path.exists():
            table_path.write_text("\n".join(STAGES[name](workspace)) + "\n")
        print(f"## {name}\n\n{table_path.read_text()}", flush=True)


if __name__ == "__main__":
    main()
