"""Training, augmentation and prediction on a real GPU."""

import pytest
import torch
from nnunetv2.run.run_training import get_trainer_from_args

from nnunet_wtext.inference.predict import predict
from nnunet_wtext.preprocessing.configure import configure
from nnunet_wtext.training.batches.augmentation import augment_batch
from nnunet_wtext.training.batches.intensity import add_gaussian_noise
from tests.helpers import CPU, TINY_OPTIONS, TRAINER_KINDS, compute_agreement, read_voxels, start_trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.mark.parametrize("kind", [*TRAINER_KINDS, "MeanTeacher", "CPS", "UniMatch"])
def test_trains_and_validates_on_cuda(dataset, kind, monkeypatch):
    monkeypatch.setenv("nnUNet_compile", "0")
    monkeypatch.setenv("nnUNet_n_proc_DA", "2")
    configure(1, "t", TINY_OPTIONS | {"steps_per_epoch": 15})
    trainer = get_trainer_from_args("1", "t", 0, f"nnUNetTrainer{kind}")
    trainer.run_training()
    trainer.perform_actual_validation()
    assert trainer.history[-1]["segmentation"] < trainer.history[0]["segmentation"]


def test_augmentation_on_cuda_matches_cpu(dataset):
    crops = next(start_trainer("Supervised", batch_size=24).dataloader_train).labeled
    deterministic_params = [params for params in crops.intensity_params if params.kernel is not add_gaussian_noise]
    crops = crops._replace(intensity_params=deterministic_params)
    gpu = torch.device("cuda")
    gpu_batch = augment_batch(crops, gpu, torch.Generator(gpu))
    cpu_batch = augment_batch(crops, CPU, torch.Generator(CPU))
    torch.testing.assert_close(gpu_batch.image.cpu(), cpu_batch.image, atol=1e-3, rtol=1e-3)
    assert (gpu_batch.labels.cpu() != cpu_batch.labels).float().mean() < 1e-3


@pytest.mark.parametrize("kind", ["WTBCP", "PatchFree"])
def test_prediction_on_cuda_matches_cpu(trained, scans, tmp_path, kind):
    masks = {}
    for device in ("cpu", "cuda"):
        result = predict(trained(kind), scans, tmp_path / device, device=device)
        masks[device] = read_voxels(result.masks["phantom_007"])
    assert compute_agreement(masks["cuda"], masks["cpu"]) > 0.995
