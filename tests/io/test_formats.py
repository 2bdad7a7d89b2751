"""The supported file formats, from finding the files to writing the masks."""

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image

from nnunet_wtext.benchmark.phantoms import generate_phantom
from nnunet_wtext.datasets.cases import find_cases
from nnunet_wtext.evaluation.folders import evaluate
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.preprocessing import planning
from nnunet_wtext.preprocessing.checks import check_dataset
from nnunet_wtext.preprocessing.importer import import_task
from nnunet_wtext.utils import files
from tests.helpers import run_trainer, save_nifti


def save_2d_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        Image.fromarray(pixels).save(path)
    elif path.suffix == ".tif":
        tifffile.imwrite(path, pixels)
    else:
        save_nifti(path, pixels)


def write_2d_task(directory, file_ending, num_channels):
    """Write a Decathlon task of five 2D images, n0 to n4, with binary masks."""
    rng = np.random.default_rng(0)
    foreground_value = 1 if file_ending == ".nii.gz" else 255
    entries = []
    for index in range(5):
        image, mask = generate_phantom(rng, (30, 26, 5), 26)
        channels = [image[..., 2].clip(0, 255) * (1 - 0.2 * channel) for channel in range(num_channels)]
        entry = {"image": f"imagesTr/n{index}{file_ending}", "label": f"labelsTr/n{index}{file_ending}"}
        save_2d_image(directory / entry["image"], np.stack(channels, -1).squeeze().astype(np.uint8))
        save_2d_image(directory / entry["label"], np.where(mask[..., 2] > 0, foreground_value, 0).astype(np.uint8))
        entries.append(entry)
    dataset_json = {"modality": {"0": "x"}, "labels": {"0": "bg", "1": "cell"}, "training": entries}
    files.write_json(directory / "dataset.json", dataset_json)
    return directory


def test_predict_finds_every_scan_and_reports_skipped_files(trained, scans, tmp_path):
    image = sitk.ReadImage(scans / "phantom_007_0000.nii.gz")
    input_directory = tmp_path / "in"
    output_directory = input_directory / "masks"
    (input_directory / "visit 2").mkdir(parents=True)
    for name in ("a.mhd", "b.nhdr", "visit 2/a.nii.gz", "c.nrrd"):
        sitk.WriteImage(image, input_directory / name)
    (input_directory / "c.nrrd").rename(input_directory / "C.NRRD")
    (input_directory / "notes.docx").touch()
    for _ in range(2):  # the second run must not take the masks of the first for scans
        result = predict(trained("BCP"), input_directory, output_directory)
        mask_names = [path.relative_to(output_directory).as_posix() for path in result.masks.values()]
        assert sorted(mask_names) == ["C.nrrd", "a.mha", "b.nrrd", "visit 2/a.nii.gz"]
        assert [issue.problem for issue in result.findings] == ["skipped notes.docx"]


@pytest.mark.parametrize("num_channels, expected_names", [(1, ["scan_0000", "scan_0001"]), (2, ["scan"])])
def test_channel_count_decides_whether_numbered_files_are_channels(tmp_path, num_channels, expected_names):
    for index in range(2):
        save_nifti(tmp_path / f"scan_{index:04d}.nii.gz", np.ones((3, 3, 3), np.uint8))
    assert [case.name for case in find_cases(tmp_path, num_channels, user_layout=True).cases] == expected_names


@pytest.mark.parametrize("file_ending, num_channels", [(".png", 1), (".png", 3), (".tif", 1), (".nii.gz", 1)])
def test_2d_images_work_from_import_to_evaluation(tmp_path, roots, file_ending, num_channels):
    task = write_2d_task(tmp_path / "Task01_Flat", file_ending, num_channels)
    dataset = import_task(task, 1, keep_labels=3).dataset
    assert check_dataset(1) == []
    planning.plan_dataset(dataset)
    planning.preprocess_dataset(dataset, "2d")
    trainer = run_trainer("BCP", base="2d", batch_size=2, steps_per_epoch=25, learning_rate=0.02)
    trainer.perform_actual_validation()

    mask_path = predict(trainer.folder, task / "imagesTr", tmp_path / "out").masks["n0"]

    assert mask_path.name == f"n0{file_ending}"
    assert sitk.ReadImage(mask_path).GetSize() == sitk.ReadImage(task / "labelsTr" / mask_path.name).GetSize()
    assert evaluate(task / "labelsTr", tmp_path / "out")["dice"].mean() > 0.7
