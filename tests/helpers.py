"""Constants and functions that several test modules use."""

import os
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint
from typer.testing import CliRunner

from nnunet_wtext.cli.main import app
from nnunet_wtext.integration import compat
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.preprocessing.configure import configure
from nnunet_wtext.utils import files
from nnunet_wtext.utils.dice import compute_mask_dice

CPU = torch.device("cpu")
TINY_OPTIONS = {"epochs": 2, "steps_per_epoch": 2, "base_features": 4, "optimizer": "adamw", "seed": 1, "warmup": 0.5}
FINAL_FILE = f"checkpoint_final{compat.CHECKPOINT_EXTENSIONS[0]}"
LATEST_FILE = f"checkpoint_latest{compat.CHECKPOINT_EXTENSIONS[0]}"
requires_nnunet_2_9 = pytest.mark.skipif(not compat.IS_NNUNET_2_9, reason="needs nnU-Net 2.9")
TRAINER_KINDS = ["Supervised", "BCP", "WTBCP", "PatchFree", "PatchFreeBCP"]


def make_unet_architecture(dimensions=3, residual=False, strides=None, width=4):
    """Return the "architecture" entry of a plans configuration, for a U-Net whose first stage has `width` features."""
    strides = strides or [[1] * dimensions] + [[2] * dimensions] * 2
    num_stages = len(strides)
    class_name = "ResidualEncoderUNet" if residual else "PlainConvUNet"
    depth_key = "n_blocks_per_stage" if residual else "n_conv_per_stage"
    return {
        "network_class_name": f"dynamic_network_architectures.architectures.unet.{class_name}",
        "arch_kwargs": {
            "n_stages": num_stages,
            "features_per_stage": [min(320, width * 2**stage) for stage in range(num_stages)],
            "conv_op": f"torch.nn.modules.conv.Conv{dimensions}d",
            "kernel_sizes": [[3] * dimensions] * num_stages,
            "strides": strides,
            depth_key: [2] * num_stages,
            "n_conv_per_stage_decoder": [2] * (num_stages - 1),
            "conv_bias": True,
            "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{dimensions}d",
            "norm_op_kwargs": {"eps": 1e-5, "affine": True},
            "dropout_op": None,
            "dropout_op_kwargs": None,
            "nonlin": "torch.nn.LeakyReLU",
            "nonlin_kwargs": {"inplace": True},
        },
        "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
    }


def make_trainer(kind, name="t", fold=0, resume=False, base="3d_fullres", pretrained=None, **options):
    """Write configuration `name` of dataset 1, and construct `nnUNetTrainer{kind}` as nnUNetv2_train does."""
    if not resume or options:
        configure(1, name, TINY_OPTIONS | options, base=base)
    trainer = get_trainer_from_args("1", name, fold, f"nnUNetTrainer{kind}", continue_training=resume, device=CPU)
    pretrained_file = str(pretrained) if pretrained else None
    maybe_load_checkpoint(trainer, resume, validation_only=False, pretrained_weights_file=pretrained_file)
    return trainer


def run_stock_training(configuration="3d_fullres", fold=0):
    """Train and return nnU-Net's own trainer, for two steps on dataset 1."""
    trainer = get_trainer_from_args("1", configuration, fold, "nnUNetTrainer", device=CPU)
    trainer.num_epochs = 1
    trainer.num_iterations_per_epoch = 2
    trainer.num_val_iterations_per_epoch = 1
    trainer.run_training()
    return trainer


def start_trainer(kind, **arguments):
    """Return the result of `make_trainer`, ready for its first step."""
    trainer = make_trainer(kind, **arguments)
    trainer.on_train_start()
    return trainer


def call_after_step(trainer, step, action):
    """Make `trainer` call `action()` once it has completed `step` steps, and return it."""
    original_train_step = trainer.train_step

    def train_step(batch):
        result = original_train_step(batch)
        if trainer.step == step:
            action()
        return result

    trainer.train_step = train_step
    return trainer


def train_until_step(trainer, step):
    """Run `trainer`, stop it with SIGTERM after `step` steps, and return it."""
    call_after_step(trainer, step, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        trainer.run_training()
    return trainer


def run_trainer(kind, **arguments):
    """Return the result of `make_trainer`, trained to the end."""
    trainer = make_trainer(kind, **arguments)
    trainer.run_training()
    return trainer


def get_executable(name):
    """Return the path of the program `name` in this virtual environment."""
    return str(Path(sys.executable).parent / name)


def run_command(name, *arguments, check=True, **variables):
    """Run a program of this virtual environment with extra environment `variables`, and capture its output."""
    command = [get_executable(name), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=600)
    if check:
        assert result.returncode == 0, result.stdout + result.stderr
    return result


def run_wtext(*arguments):
    """Run the `wtext` command in this process."""
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def read_voxels(path):
    """Return the (z, y, x) voxels of a scan's first channel."""
    return read_scan(Path(path)).voxels[0]


def compute_foreground_dice(prediction, reference):
    """Return the Dice of two label maps, with all classes merged."""
    return compute_mask_dice(prediction > 0, reference > 0)


def compute_agreement(prediction, reference):
    """Return the fraction of equal labels among the voxels that are foreground in either label map."""
    foreground = (prediction > 0) | (reference > 0)
    assert foreground.sum() > 100
    return (prediction == reference)[foreground].mean()


def rewrite_nifti(
    path,
    edit_voxels=lambda array: array,
    edit_affine=lambda matrix: matrix,
    output_path=None,
    image_class=nibabel.Nifti1Image,
):
    """Save a NIfTI file again, by default in place, with its (x, y, z) voxels or its affine changed."""
    image = nibabel.load(path)
    voxels = edit_voxels(np.asanyarray(image.dataobj).copy())
    affine = edit_affine(image.affine.copy())
    nibabel.save(image_class(voxels, affine), output_path or path)


def reorient_to_coronal(path, output_path=None):
    """Save a NIfTI file again, by default in place, with its axes in RIA order."""
    image = nibabel.load(path)
    transform = nibabel.orientations.ornt_transform(
        nibabel.io_orientation(image.affine), nibabel.orientations.axcodes2ornt("RIA")
    )
    reoriented = image.as_reoriented(transform)
    nibabel.save(nibabel.Nifti1Image(np.asanyarray(reoriented.dataobj), reoriented.affine), output_path or path)


def truncate_file(path):
    """Delete the second half of a file."""
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def have_equal_weights(first, second):
    """Return whether two state dicts have the same keys and equal tensors."""
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def save_nifti(path, array, affine=None):
    """Write an (x, y, z) `array` as NIfTI, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4) if affine is None else affine), path)
    return path


def make_task(directory, cases, labels=("organ", "lesion")):
    """Write a Decathlon task, and return `directory`. `cases` maps names to (image, mask) or (image, mask, affine)."""
    training = []
    for name, (image, mask, *affine) in cases.items():
        entry = {"image": f"imagesTr/{name}.nii.gz", "label": f"labelsTr/{name}.nii.gz"}
        save_nifti(directory / entry["image"], image, *affine)
        save_nifti(directory / entry["label"], mask, *affine)
        training.append(entry)
    label_names = dict(enumerate(["background", *labels]))
    dataset_json = {"modality": {"0": "MRI"}, "labels": label_names, "training": training}
    files.write_json(directory / "dataset.json", dataset_json)
    return directory


def have_same_grid(first, second):
    """Return whether two images have the same shape and affine."""
    return first.shape == second.shape and np.allclose(first.affine, second.affine, atol=1e-4)


def get_unlabeled_names(trainer):
    """Start `trainer`, and return the names of the unlabeled cases that it samples from."""
    trainer.on_train_start()
    return [case.name for case in trainer.data_loader.batch_generator.unlabeled_sampler.cases]


def write_dicom_series(directory, voxels, *, series_number=2, slice_offsets=None, shear=0, rotation=None, **tags):
    """Write (z, y, x) `voxels` as DICOM files with shuffled names, and return each slice's LPS position in mm.

    Args:
        slice_offsets: Each slice's distance along the slice normal, in mm. The default spacing is 1.2.
        shear: The in-plane shift per mm of offset, as from a gantry tilt.
        rotation: The 3 x 3 direction matrix.
        **tags: Any of `modality`, the patient's `name` and `id`, and the image `type`.
    """
    directory.mkdir(parents=True, exist_ok=True)
    tags = {"modality": "MR", "name": "Quillfeather^Odalys", "id": "4711", "type": "ORIGINAL\\PRIMARY"} | tags
    series_uid = f"1.2.826.0.1.3680043.2.1125.{zlib.crc32(str(directory).encode())}.{series_number}"
    if slice_offsets is None:
        slice_offsets = np.arange(len(voxels)) * 1.2
    if rotation is None:
        rotation = np.eye(3)
    positions = [rotation @ [-10, 7 + shear * offset, 30 + offset] for offset in slice_offsets]
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    for index, (pixels, position) in enumerate(zip(voxels, positions, strict=False)):
        image = sitk.GetImageFromArray(pixels.astype(np.int16))
        image.SetSpacing([0.9, 1.1])
        metadata = {
            "0008|0060": tags["modality"],
            "0010|0010": tags["name"],
            "0010|0020": tags["id"],
            "0008|0008": tags["type"],
            "0020|000e": series_uid,
            "0020|000d": f"{series_uid}.9",
            "0020|0011": str(series_number),
            "0008|0018": f"{series_uid}.{index + 10}",
            "0020|0032": "\\".join(f"{value:.5f}" for value in position),
            "0020|0037": "\\".join(f"{value:.7f}" for value in rotation[:, :2].T.ravel()),
        }
        for key, value in metadata.items():
            image.SetMetaData(key, value)
        temporary_path = directory / "new.dcm"
        writer.SetFileName(str(temporary_path))
        writer.Execute(image)
        temporary_path.rename(directory / f"IM{series_number}{index * 37 % 101:03d}")
    return np.array(positions)
