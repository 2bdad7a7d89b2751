"""The in-process measurements of speed.py. `measurement.run_probe` calls each function by name, in a new process."""

import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.run.run_training import get_trainer_from_args
from scipy import ndimage

import nnunet_wtext
from nnunet_wtext.architectures.cpu_kernels import optimize_for_cpu
from nnunet_wtext.checkpoints.names import FINAL
from nnunet_wtext.checkpoints.paths import get_checkpoint_paths
from nnunet_wtext.evaluation.metrics import score
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.io.masks import get_label_values, read_mask
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.io.write import write_scan
from nnunet_wtext.plans.options import Options
from nnunet_wtext.plans.topology import build_network, fit_architecture
from nnunet_wtext.plans.wavelet import make_wavelet_architecture
from nnunet_wtext.plans.whole_volume import make_patch_free_architecture
from nnunet_wtext.preprocessing import planning
from nnunet_wtext.preprocessing.configure import configure
from nnunet_wtext.preprocessing.importer import import_task

Costs = dict[str, list[float]]
"""[seconds] or [seconds, megabytes], by name."""


def time_call(function: Callable[[], object]) -> float:
    """Return the seconds that `function` takes, including the GPU work that it queues."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start_time = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start_time


def measure_median_seconds(function: Callable[[], object], repeats: int) -> float:
    """Return the median duration of `repeats` calls, after one warm-up call."""
    function()
    return statistics.median(time_call(function) for _ in range(repeats))


def get_peak_megabytes() -> float:
    """Return the peak memory of the GPU if it is in use, else that of this process."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def prepare_datasets(small_task: str, large_task: str) -> Costs:
    """Import, plan and preprocess the two tasks as datasets 1 and 2."""
    small_dataset = import_task(Path(small_task), 1, split=Path(small_task, "split.json"), keep_labels=10).dataset
    large_dataset = import_task(Path(large_task), 2).dataset
    for dataset in (small_dataset, large_dataset):
        planning.plan_dataset(dataset)
        planning.preprocess_dataset(dataset, "3d_fullres")
    return {}


def save_untrained_model(dataset_id: str, trainer_name: str) -> Costs:
    """Save a final checkpoint of fold 0 with random weights."""
    trainer = get_trainer_from_args(dataset_id, "3d_fullres", 0, trainer_name, device=torch.device("cpu"))
    trainer.on_train_start()
    for parameter in trainer.network.parameters():  # zero-initialized weights could be unrealistically fast
        parameter.data += 0.01 * torch.randn_like(parameter)
    trainer.save_checkpoint(str(get_checkpoint_paths(Path(trainer.output_folder, FINAL))[0]))
    return {}


def make_trainer(trainer_name: str, device: str, results_directory: str, **options: Any) -> Any:
    """Construct a trainer for dataset 1 that has no warm-up, and writes to `results_directory`."""
    os.environ["nnUNet_results"] = results_directory
    configure(1, "timed", {"warmup": 0, "batch_size": 2, **options})
    torch.backends.cudnn.benchmark = True
    return get_trainer_from_args("1", "timed", 0, trainer_name, device=torch.device(device))


def time_step(trainer_name: str, device: str) -> Costs:
    """Time a training step, without data loading."""
    with tempfile.TemporaryDirectory() as results_directory:
        os.environ["nnUNet_n_proc_DA"] = "0"
        trainer = make_trainer(trainer_name, device, results_directory, cut_share=0)
        trainer.on_train_start()
        batch = next(trainer.dataloader_train)
        seconds = measure_median_seconds(lambda: trainer.train_step(batch), repeats=20 if device == "cpu" else 50)
        return {"step": [seconds, get_peak_megabytes()]}


def time_epoch(trainer_name: str, device: str, steps_per_epoch: str) -> Costs:
    """Time the last epoch of a run, with its validation, checkpoints and plot."""
    num_steps = int(steps_per_epoch)
    num_epochs = 1 if device == "cpu" else 3  # a GPU's first epochs include compilation
    with tempfile.TemporaryDirectory() as results_directory:
        trainer = make_trainer(trainer_name, device, results_directory, epochs=num_epochs, steps_per_epoch=num_steps)
        if trainer_name == "nnUNetTrainer":
            trainer.num_epochs = num_epochs
            trainer.num_iterations_per_epoch = num_steps
            trainer.num_val_iterations_per_epoch = num_steps // 5
        original_on_train_end = trainer.on_train_end
        end_times = []

        def record_end_time() -> None:
            end_times.append(time.time())
            original_on_train_end()

        trainer.on_train_end = record_end_time
        trainer.run_training()
        seconds = end_times[0] - trainer.logger.get_value("epoch_start_timestamps", -1)
        return {"epoch": [seconds, get_peak_megabytes()]}


def time_forward_passes(device: str) -> Costs:
    """Time the networks of dataset 2 on 64x96x96 voxels, and patch-free on twice that along each axis."""
    unet, patch_size = fit_architecture(configure(2, "timed").plan.architecture, [1, 1, 1], [64, 96, 96])
    options = Options(stem="haar")
    networks = {
        "stock": build_network(unet, 1, 2),
        "stock, optimized": optimize_for_cpu(build_network(unet, 1, 2)),
        "WT-BCP": optimize_for_cpu(build_network(make_wavelet_architecture(unet, options), 1, 2)),
        "Patch-free": optimize_for_cpu(build_network(make_patch_free_architecture(unet, [2, 2, 2], options), 1, 2)),
    }
    costs = {}
    for name, network in networks.items():
        factor = 2 if name == "Patch-free" else 1
        image = torch.randn(1, 1, *[factor * size for size in patch_size], device=device)
        with torch.inference_mode(), torch.autocast(device, enabled=device == "cuda"):
            run_forward = partial(network.to(device).eval(), image)
            costs[name] = [measure_median_seconds(run_forward, repeats=3 if device == "cpu" else 30)]
    return costs


def time_metrics(mask_path: str, monai_python: str) -> Costs:
    """Time the metrics of each label of a mask against a shifted copy, here and in the interpreter `monai_python`."""
    mask = read_mask(Path(mask_path))
    shifted = np.roll(mask.voxels[0], (1, 3, 2), (0, 1, 2))
    labels = get_label_values(mask.voxels)
    references = [mask.voxels[0] == label for label in labels]
    predictions = [shifted == label for label in labels]
    with tempfile.TemporaryDirectory() as directory:
        arrays_path = Path(directory, "masks.npz")
        np.savez(arrays_path, references=references, predictions=predictions, spacing=mask.spacing)
        command = [monai_python, Path(__file__).with_name("monai_peer.py"), arrays_path]
        monai_seconds = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    def score_labels() -> None:
        for reference, prediction in zip(references, predictions, strict=True):
            score(reference, prediction, mask.spacing)

    return {
        "wtext": [measure_median_seconds(score_labels, repeats=3)],
        "monai": [monai_seconds["monai"]],
        "monai, once": [monai_seconds["monai, once"]],
    }


def time_in_memory_prediction(model: str, scans: str, device: str) -> Costs:
    """Time one scan with the model loaded. For a directory, that is the marginal time of each scan after the first."""
    paths = sorted(Path(scans).iterdir())
    segmenter = nnunet_wtext.load(model, device=device)
    images = [sitk.ReadImage(path) for path in paths]
    with tempfile.TemporaryDirectory() as output_directory:
        one_scan_seconds = measure_median_seconds(
            lambda: predict(model, paths[0], output_directory, device=device), repeats=3
        )
        all_scans_seconds = measure_median_seconds(
            lambda: predict(model, scans, output_directory, device=device), repeats=3
        )
    in_memory_seconds = measure_median_seconds(lambda: [segmenter.predict(image) for image in images], repeats=3)
    return {
        "memory": [in_memory_seconds / len(paths)],
        "directory": [(all_scans_seconds - one_scan_seconds) / (len(paths) - 1)],
    }


def write_scaling_inputs(
    scan_path: str, few_directory: str, many_directory: str, small_directory: str, large_directory: str
) -> Costs:
    """Write 20 and 200 copies of a scan, and two upsampled versions whose voxel counts differ by a factor of 10."""
    for directory, copy_count in ((few_directory, 20), (many_directory, 200)):
        for index in range(copy_count):
            shutil.copyfile(scan_path, f"{directory}/scan{index}.nii.gz")
    scan = read_scan(Path(scan_path))
    for directory, zoom in ((small_directory, 4), (large_directory, 4 * 10 ** (1 / 3))):
        affine = scan.affine @ np.diag([1 / zoom] * 3 + [1])
        write_scan(Path(directory, "scan.nii"), ndimage.zoom(scan.voxels[0], zoom, order=0), affine)
    return {}


if __name__ == "__main__":
    print("\nRESULT", json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
