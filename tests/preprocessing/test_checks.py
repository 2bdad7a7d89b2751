"""Validation of a raw dataset by `check_dataset`."""

import numpy as np
import pytest

from nnunet_wtext.preprocessing.checks import check_dataset
from nnunet_wtext.utils import files
from tests.helpers import reorient_to_coronal, rewrite_nifti


def test_each_kind_of_issue_is_reported(converted):
    labeled_directory = converted.raw / "imagesTr"
    unlabeled_directory = converted.raw / "imagesUnlabeled"
    reorient_to_coronal(
        labeled_directory / "phantom_000_0000.nii.gz", output_path=unlabeled_directory / "duplicate_0000.nii.gz"
    )
    rewrite_nifti(
        unlabeled_directory / "phantom_003_0000.nii.gz", edit_affine=lambda affine: affine @ np.diag([1, 1, 5, 1])
    )
    rewrite_nifti(unlabeled_directory / "phantom_004_0000.nii.gz", lambda voxels: np.where(voxels < 120, -1000, voxels))
    (unlabeled_directory / "phantom_005_0000.nii.gz").rename(unlabeled_directory / "phantom_005_0001.nii.gz")
    (converted.raw / "labelsTr" / "phantom_002.nii.gz").unlink()
    (converted.raw / "groups.csv").write_text("case,patient\nphantom_000,A\nphantom_001,A\n")
    folds = [{"train": ["phantom_000", "phantom_002"], "val": ["phantom_001"]}]
    files.write_json(converted.raw / "splits_final.json", folds)

    messages = [f"{issue.path.name} {issue.problem}" for issue in check_dataset(1)]

    expected_prefixes = [
        "duplicate_0000.nii.gz is the same scan as",
        "phantom_003_0000.nii.gz is unlike every labeled scan in its voxel size",
        "phantom_004_0000.nii.gz is unlike every labeled scan in its intensities",
        "phantom_005_0001.nii.gz case 'phantom_005' has 1 channel(s) in phantom_005_0001",
        "phantom_002.nii.gz is missing",
        "groups.csv has no row for 8 case(s)",
        "splits_final.json fold 0 also trains on the patient of phantom_001",
    ]
    assert len(messages) == len(expected_prefixes), messages
    for prefix in expected_prefixes:
        assert any(message.startswith(prefix) for message in messages), messages


@pytest.mark.parametrize(
    "overrides, expected_message",
    [
        ({"labels": {"0": "background", "1": "organ", "2": "lesion"}}, "nnU-Net v1 had it the other way round"),
        ({"channel_names": None, "modality": {"0": "MRI"}}, "`modality` was its name"),
        ({"labels": {"background": 0, "organ": 1, "lesion": 2, "cyst": 5}}, "has the label values [0, 1, 2, 5]"),
        ({"labels": {"background": 0, "organ": [1, 2], "lesion": 2}}, "regions_class_order"),
        ({"labels": {"background": 0, "organ": 1, "lesion": 2, "cyst": 3}}, "no labeled case contains 'cyst'"),
        ({"numTraining": 9}, "numTraining 9"),
        ({"overwrite_image_reader_writer": "NoSuchIO"}, "not installed"),
    ],
)
def test_invalid_dataset_json_is_reported(dataset, overrides, expected_message):
    path = dataset.raw / "dataset.json"
    files.write_json(path, files.read_json(path) | overrides)
    (issue,) = check_dataset(1)
    assert expected_message in issue.problem
