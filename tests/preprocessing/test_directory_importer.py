"""Importing directories of scans and masks that have no dataset.json."""

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from nnunet_wtext.benchmark.phantoms import generate_phantom
from nnunet_wtext.errors import WtextError
from nnunet_wtext.evaluation.folders import evaluate
from nnunet_wtext.preprocessing.checks import check_dataset
from nnunet_wtext.preprocessing.importer import import_folders
from nnunet_wtext.utils import files
from tests.helpers import read_voxels

PHANTOMS = [generate_phantom(np.random.default_rng(seed), (12, 14, 13), 12) for seed in range(3)]
IMAGES = [image for image, _ in PHANTOMS]
MASKS = [mask for _, mask in PHANTOMS]


def write_image(path, array, **metadata):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = sitk.GetImageFromArray(array)
    for key, value in metadata.items():
        image.SetMetaData(key, value)
    sitk.WriteImage(image, path)


def write_phantoms(
    root, image_pattern="i/s{}.nii.gz", mask_pattern="m/s{}_seg.nii.gz", label_values=(0, 1, 2), intensity_offset=0
):
    """Write three scans and the masks of the first two. Return the image directory and the mask directory."""
    for number, image in enumerate(IMAGES, start=1):
        write_image(root / image_pattern.format(number), image + np.float32(intensity_offset))
    for number, mask in enumerate(MASKS[:2], start=1):
        write_image(root / mask_pattern.format(number), np.array(label_values, np.uint8)[mask])
    return root / image_pattern.partition("/")[0], root / mask_pattern.partition("/")[0]


def read_imported_json(result):
    return files.read_json(result.dataset.raw / "dataset.json")


def make_slicer_metadata(segment_names):
    metadata = {}
    for index, name in enumerate(segment_names):
        metadata[f"Segment{index}_Name"] = name
        metadata[f"Segment{index}_LabelValue"] = str(index + 1)
    return metadata


@pytest.mark.parametrize(
    "image_pattern, mask_pattern",
    [
        ("i/s{}.nii.gz", "m/s{}.nii.gz"),
        ("i/s{}.nrrd", "m/S{}_Mask.nii"),
        ("i/s{}.nii.gz", "m/s{}.seg.nrrd"),
        ("i/s{}_0000.nii.gz", "m/s{}-label.nrrd"),
        ("i/volume-{}.nii", "m/segmentation-{}.nii"),
        ("all/s{}.nii.gz", "all/s{}_seg.nii.gz"),
        ("all/p{}/image.nii.gz", "all/p{}/mask.nii.gz"),
        ("i/s{}_T2.mha", "m/s{}_gt.mha"),
    ],
)
def test_masks_are_matched_under_common_naming_conventions(roots, tmp_path, image_pattern, mask_pattern):
    result = import_folders(*write_phantoms(tmp_path, image_pattern, mask_pattern), 1)
    assert (result.labelled, result.unlabelled) == (2, 1)
    assert check_dataset(1) == []
    for case, image, mask in zip(result.dataset.list_labeled_cases(), IMAGES, MASKS, strict=False):
        assert (read_voxels(case.images[0]) == image).all()
        assert (read_voxels(case.mask) == mask).all()


@pytest.mark.parametrize("name, message", [("s7_seg", "has no scan"), ("s1_mask", "second mask"), ("s", "could be")])
def test_mask_without_a_unique_scan_raises(roots, tmp_path, name, message):
    image_directory, mask_directory = write_phantoms(tmp_path)
    write_image(mask_directory / f"{name}.nii.gz", MASKS[0])
    with pytest.raises(WtextError, match=message):
        import_folders(image_directory, mask_directory, 1)


def test_ct_is_never_silently_imported_as_mri(roots, tmp_path):
    ct_result = import_folders(*write_phantoms(tmp_path / "ct", intensity_offset=-1100), 1)
    assert read_imported_json(ct_result)["channel_names"] == {"0": "CT"}

    mri_result = import_folders(*write_phantoms(tmp_path / "mri"), 2)
    assert "--modality CT" in mri_result.found[1]

    cropped_directories = write_phantoms(tmp_path / "cropped", intensity_offset=-150)
    with pytest.raises(WtextError, match="may or may not be CT"):
        import_folders(*cropped_directories, 3)
    cropped_result = import_folders(*cropped_directories, 3, modality=["ct"])
    assert read_imported_json(cropped_result)["channel_names"] == {"0": "CT"}


@pytest.mark.parametrize(
    "label_values, expected_values", [((0, 1, 4), [1, 2]), ((0, 2, 200), [2, 1]), ((0, 63, 126), [1, 2])]
)
def test_nonconsecutive_label_values_are_renumbered_and_reported(roots, tmp_path, label_values, expected_values):
    image_directory, mask_directory = write_phantoms(tmp_path, mask_pattern="m/s{}.nii.gz", label_values=label_values)
    result = import_folders(image_directory, mask_directory, 1, labels=["organ", "lesion"])

    expected_labels = {"background": 0, "organ": expected_values[0], "lesion": expected_values[1]}
    assert read_imported_json(result)["labels"] == expected_labels
    assert f"lesion ({label_values[2]} in your masks)" in result.found[2]
    raw = result.dataset.raw
    expected_mask = np.array([0, *expected_values])[MASKS[0]]
    assert (read_voxels(raw / "labelsTr" / "s1.nii.gz") == expected_mask).all()
    scores = evaluate(mask_directory, raw / "labelsTr", dataset_json=raw / "dataset.json")
    assert (scores["dice"] == 1).all()


def test_slicer_segment_names_become_class_names(roots, tmp_path):
    for index in range(2):
        write_image(tmp_path / "i" / f"s{index}.nrrd", IMAGES[index])
    swapped_mask = (3 - MASKS[1]) % 3
    write_image(tmp_path / "m" / "s0.seg.nrrd", MASKS[0], **make_slicer_metadata(["Liver", "Tumour"]))
    write_image(tmp_path / "m" / "s1.seg.nrrd", swapped_mask, **make_slicer_metadata(["tumour", "liver"]))

    result = import_folders(tmp_path / "i", tmp_path / "m", 1)

    assert [name.lower() for name in read_imported_json(result)["labels"]] == ["background", "liver", "tumour"]
    assert (read_voxels(result.dataset.raw / "labelsTr" / "s1.nii.gz") == MASKS[1]).all()


@pytest.mark.parametrize("file_ending", [".png", ".tif"])
def test_rgb_images_with_masks_of_0_and_255_are_imported(roots, tmp_path, file_ending):
    image_directory = tmp_path / "i"
    mask_directory = tmp_path / "m"
    image_directory.mkdir()
    mask_directory.mkdir()
    for index, (image, mask) in enumerate(PHANTOMS):
        rgb_image = np.moveaxis(image[5:8], 0, -1).clip(0, 255).astype(np.uint8)
        Image.fromarray(rgb_image).save(image_directory / f"t{index}{file_ending}")
        Image.fromarray(np.uint8(255) * (mask[6] > 0)).save(mask_directory / f"t{index}{file_ending}")

    result = import_folders(image_directory, mask_directory, 1)

    assert len(read_imported_json(result)["channel_names"]) == 3
    assert check_dataset(1) == []
    first_case = result.dataset.list_labeled_cases()[0]
    assert (read_voxels(first_case.mask)[0] == (MASKS[0][6] > 0)).all()


def test_monuseg_is_imported_without_conversion(real_data, roots):
    result = import_folders(real_data / "MoNuSeg" / "images", real_data / "MoNuSeg" / "masks", 1)
    assert result.labelled == 176
    assert result.patients.startswith("44 patient")
