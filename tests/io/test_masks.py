"""Reading masks: grid alignment, rounding and 3D Slicer's segments."""

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_wtext.errors import DataError
from nnunet_wtext.evaluation.folders import evaluate
from nnunet_wtext.io.masks import LabelTable, read_mask
from nnunet_wtext.io.read import read_scan
from tests.helpers import read_voxels, reorient_to_coronal, save_nifti

LABELS = LabelTable(by_name={"background": 0, "organ": 1, "lesion": 2}, values={0, 1, 2})


def save_slicer_segmentation(mask_path, output_path, segment_names):
    """Save a mask as Slicer does: cropped to its foreground, with values in the order of `segment_names`."""
    new_values = {LABELS.by_name[name.lower()]: value for value, name in enumerate(segment_names, start=1)}
    image = sitk.ChangeLabel(sitk.ReadImage(mask_path), new_values)
    foreground_indices = np.argwhere(sitk.GetArrayFromImage(image).T)
    image = image[*map(slice, foreground_indices.min(0).tolist(), (foreground_indices.max(0) + 1).tolist())]
    for index, name in enumerate(segment_names):
        for key, value in {"Name": name, "LabelValue": index + 1, "Layer": 0}.items():
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    sitk.WriteImage(image, output_path)


def test_masks_are_reoriented_padded_and_matched_by_name(task, tmp_path):
    scan = read_scan(task / "imagesTr" / "phantom_000.nii.gz")
    mask_path = task / "labelsTr" / "phantom_000.nii.gz"
    coronal_path = tmp_path / "coronal.nii.gz"
    slicer_path = tmp_path / "a.seg.nrrd"
    reorient_to_coronal(mask_path, output_path=coronal_path)
    save_slicer_segmentation(mask_path, slicer_path, ["Lesion", "organ"])
    for path in (coronal_path, slicer_path):
        np.testing.assert_array_equal(read_mask(path, reference=scan, labels=LABELS).voxels[0], read_voxels(mask_path))
    with pytest.raises(DataError, match="'Lesion', which match no label"):
        read_mask(slicer_path, labels=LabelTable(by_name={"organ": 1, "cyst": 2}, values=None))


def test_slicer_segmentations_are_evaluated_as_prediction_and_as_reference(task, tmp_path):
    nifti_directory = task / "labelsTr"
    slicer_directory = tmp_path / "slicer"
    slicer_directory.mkdir()
    for index, mask_path in enumerate(sorted(nifti_directory.iterdir())):
        segment_names = ["organ", "lesion"] if index % 2 == 0 else ["lesion", "organ"]
        output_path = slicer_directory / mask_path.name.replace(".nii.gz", ".seg.nrrd")
        save_slicer_segmentation(mask_path, output_path, segment_names)
    for directories in ((nifti_directory, slicer_directory), (slicer_directory, nifti_directory)):
        assert evaluate(*directories, dataset_json=task / "dataset.json")["dice"].tolist() == [1] * 18


def test_mask_shifted_by_half_a_voxel_is_rejected(tmp_path):
    mask = (np.arange(60).reshape(3, 4, 5) % 3).astype(np.uint8)
    scan = read_scan(save_nifti(tmp_path / "scan.nii", mask))
    shifted_affine = np.eye(4)
    shifted_affine[0, 3] = 0.5
    with pytest.raises(DataError, match=r"0\.50 mm from the grid"):
        read_mask(save_nifti(tmp_path / "shifted.nii", mask, shifted_affine), reference=scan)


def test_slightly_scaled_label_values_are_rounded(tmp_path):
    mask = (np.arange(60).reshape(3, 4, 5) % 3).astype(np.uint8)
    scan = read_scan(save_nifti(tmp_path / "scan.nii", mask))
    scaled_mask = read_mask(save_nifti(tmp_path / "scaled.nii", mask * 0.9961), reference=scan)
    np.testing.assert_array_equal(scaled_mask.voxels, scan.voxels)
