"""The in-process measurements of gpu.py. `measurement.run_probe` calls each function by name, in a new process."""

import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import torch
from probes import Costs, make_trainer, measure_median_seconds, time_call

from nnunet_wtext.benchmark.phantoms import generate_phantom
from nnunet_wtext.datasets.cases import find_cases
from nnunet_wtext.datasets.dataset_json import DATASET_JSON
from nnunet_wtext.inference.model import Model
from nnunet_wtext.preprocessing import planning
from nnunet_wtext.preprocessing.importer import import_task
from nnunet_wtext.training.batches.data_loader import BatchRequest
from nnunet_wtext.utils import files
from nnunet_wtext.utils.runtime import map_in_threads

NUM_CHANNELS = 4


def prepare_phantom_dataset(work_directory: str, device: str) -> Costs:
    """Write and preprocess dataset 1: five labeled scans, two unlabeled ones and five to predict."""
    for name in ("task", "nnUNet_raw", "nnUNet_preprocessed"):  # left by an interrupted call
        files.remove_path(Path(work_directory, name))
    task = Path(work_directory, "task")
    case_names = [f"phantom_{index:02d}" for index in range(12)]
    shape = (140, 171, 137) if device == "cuda" else (32, 36, 32)

    def write_case(name: str) -> dict[str, str]:
        rng = np.random.default_rng(case_names.index(name))
        image, mask = generate_phantom(rng, shape, shape[0])
        image = (image[..., None] * rng.uniform(0.5, 2, NUM_CHANNELS)).astype(np.int16)
        for subdirectory, voxels in (("imagesTr", image), ("labelsTr", mask)):
            (task / subdirectory).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), task / subdirectory / f"{name}.nii.gz")
        return {"image": f"imagesTr/{name}.nii.gz", "label": f"labelsTr/{name}.nii.gz"}

    dataset_json = {
        "modality": dict.fromkeys(range(NUM_CHANNELS), "MRI"),
        "labels": {0: "background", 1: "organ", 2: "lesion"},
        "training": list(map_in_threads(write_case, case_names)),
    }
    files.write_json(task / DATASET_JSON, dataset_json)
    files.write_json(task / "split.json", {"train": case_names[:7], "test": case_names[7:]})
    dataset = import_task(task, 1, split=task / "split.json", keep_labels=5).dataset
    planning.plan_dataset(dataset)
    planning.preprocess_dataset(dataset, "3d_fullres")
    return {}


def run_first_step(
    trainer_name: str, device: str, *, use_autocast: bool = False, use_compile: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the loss and the flattened gradient of a seeded first step."""
    with tempfile.TemporaryDirectory() as results_directory:
        options = {"seed": 1, "base_features": 8, "patch_size": 32, "optimizer": "sgd"}
        trainer = make_trainer(trainer_name, device, results_directory, **options)
        torch.backends.cudnn.benchmark = False
        trainer.use_half_precision = use_autocast
        trainer._do_i_compile = lambda: use_compile
        trainer.grad_scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=device == "cuda")
        trainer.on_train_start()
        loss = trainer.train_step(next(trainer.dataloader_train))["loss"]
        momenta = [state["momentum_buffer"].flatten() for state in trainer.optimizer.state.values()]
        return loss, torch.cat(momenta)  # after one step of SGD, the momentum equals the gradient


def compute_relative_errors(device: str, mode: str, *trainer_names: str) -> Costs:
    """Return each trainer's [loss error, gradient error] under `mode`, relative to eager float32."""
    os.environ["nnUNet_n_proc_DA"] = "0"
    torch.backends.cudnn.allow_tf32 = False
    errors = {}
    for name in trainer_names:
        references = run_first_step(name, device)
        results = run_first_step(name, device, use_autocast=mode == "autocast", use_compile=mode == "torch.compile")
        errors[name] = [
            float((reference - result).norm() / reference.norm())
            for reference, result in zip(references, results, strict=True)
        ]
    return errors


def time_data_loading(trainer_name: str, device: str) -> Costs:
    """Measure, on four cores, a step with and without loading, and the host's CPU time per batch."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:4])
    num_steps = 100 if device == "cuda" else 4
    with tempfile.TemporaryDirectory() as results_directory:
        trainer = make_trainer(trainer_name, device, results_directory)
        trainer.on_train_start()
        cached_batches = []
        for batch in itertools.islice(trainer.dataloader_train, num_steps // 4):
            trainer.train_step(batch)
            cached_batches.append(batch)

        def run_steps(batches: Iterator) -> None:
            for batch in itertools.islice(batches, num_steps):
                trainer.train_step(batch)

        costs = {
            "loaded": [time_call(lambda: run_steps(trainer.dataloader_train)) / num_steps],
            "cached": [time_call(lambda: run_steps(itertools.cycle(cached_batches))) / num_steps],
        }
        trainer.data_loader.close()
        torch.set_num_threads(1)
        batch_generator = trainer.data_loader.batch_generator
        for name, runs_on_device, num_batches in (("device augmentation", True, 10), ("host augmentation", False, 4)):
            batch_generator.labeled_sampler.pipeline.runs_on_device = runs_on_device
            start_time = time.process_time()
            for step in range(num_batches):
                batch_generator.generate_batch(BatchRequest(step, with_unlabeled=True))
            costs[name] = [(time.process_time() - start_time) / num_batches]
        return costs


def time_predictors(device: str, patch_free_model: str, stock_model: str, scans: str) -> Costs:
    """Time each model from a preprocessed scan to its logits."""
    model_paths = {"patch-free": patch_free_model, "stock": stock_model, "stock without mirroring": stock_model}
    costs = {}
    for name, path in model_paths.items():
        model = Model.from_path(Path(path))
        case = find_cases(Path(scans), NUM_CHANNELS, model.plan.file_ending).cases[0]
        image, _ = model.preprocess_case(case)
        predictor = model.build_predictor(torch.device(device), mirror=name == "stock")
        costs[name] = [measure_median_seconds(partial(predictor.predict_logits, image), repeats=3)]
    return costs


if __name__ == "__main__":
    print("\nRESULT", json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
