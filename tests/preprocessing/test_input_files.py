"""Parsing of the image and JSON files that an import reads, including malformed ones."""

import json
import shutil
import struct

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_wtext.datasets.decathlon import read_decathlon
from nnunet_wtext.errors import DataError
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.utils import files
from tests.helpers import truncate_file


def test_oversized_header_raises_before_voxels_are_read(tmp_path):
    nifti_path = tmp_path / "huge.nii"
    nibabel.save(nibabel.Nifti1Image(np.zeros((2, 2, 2), np.uint8), np.eye(4)), nifti_path)
    content = bytearray(nifti_path.read_bytes())
    content[42:48] = struct.pack("<3h", 30000, 30000, 30000)  # dim[1:4] of the NIfTI-1 header
    nifti_path.write_bytes(content)
    nrrd_path = tmp_path / "huge.nrrd"
    nrrd_path.write_text("NRRD0004\ntype: uchar\ndimension: 3\nsizes: 9000 9000 9000\nencoding: raw\n\n0")
    for path in (nifti_path, nrrd_path):
        with pytest.raises(DataError, match="over the limit"):
            read_scan(path)


@pytest.mark.parametrize("file_ending", [".nii", ".nii.gz", ".nrrd", ".mha"])
@pytest.mark.parametrize("use_compression", [False, True])
def test_truncated_image_raises(task, tmp_path, file_ending, use_compression):
    path = tmp_path / f"truncated{file_ending}"
    sitk.WriteImage(sitk.ReadImage(task / "imagesTr" / "phantom_000.nii.gz"), path, use_compression)
    truncate_file(path)
    with pytest.raises(DataError, match="cannot be read"):
        read_scan(path)


def test_dataset_json_from_windows_is_read_unless_utf16(task):
    expected = read_decathlon(task)
    path = task / "dataset.json"
    text = path.read_text()
    text = text.replace("Tr/", "Tr\\\\").replace('"labels"', '"Labels"').replace("background", "Background ")
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_decathlon(task) == expected

    path.write_bytes(text.encode("utf-16"))
    with pytest.raises(DataError, match="UTF-8"):
        read_decathlon(task)


def test_duplicate_json_key_raises(tmp_path):
    path = tmp_path / "a.json"
    path.write_text('{"labels": {"1": "liver", "1": "spleen"}}')
    with pytest.raises(DataError, match="'1' twice"):
        files.read_json(path)


def test_dataset_json_of_all_ten_decathlon_tasks_is_read(real_data, tmp_path):
    paths = sorted((real_data / "msd_dataset_json").glob("*.json"))
    assert len(paths) == 10
    for path in paths:
        shutil.copyfile(path, tmp_path / "dataset.json")
        task = read_decathlon(tmp_path)
        expected = json.loads(path.read_text())
        assert len(task.training) == expected["numTraining"]
        assert len(task.test) == len(expected["test"])
        assert task.dataset_json["labels"] == {name: int(value) for value, name in expected["labels"].items()}
