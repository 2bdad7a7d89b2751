"""Importing a Decathlon task, and adding unlabeled scans to a dataset."""

import shutil
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.experiment_planning.verify_dataset_integrity import verify_dataset_integrity
from scipy.spatial.transform import Rotation

from nnunet_wtext.errors import DataError, WtextError
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.preprocessing.checks import check_dataset
from nnunet_wtext.preprocessing.importer import add_unlabeled, import_task
from nnunet_wtext.utils import files
from tests.helpers import have_same_grid, read_voxels, reorient_to_coronal, rewrite_nifti, truncate_file


def get_image_path(task, index):
    return task / "imagesTr" / f"phantom_{index:03d}.nii.gz"


def get_mask_path(task, index):
    return task / "labelsTr" / f"phantom_{index:03d}.nii.gz"


def compute_checksums(directory):
    return {path.relative_to(directory): files.compute_sha256(path) for path in directory.rglob("*") if path.is_file()}


def rotate_affine(affine, degrees=10):
    affine[:3] = Rotation.from_euler("x", degrees, degrees=True).as_matrix() @ affine[:3]
    return affine


def shear_affine(affine):
    affine[0, 1] += 0.01
    return affine


def test_4d_task_with_float_masks_passes_nnunet_integrity_check(task, roots):
    for index in range(9):
        rewrite_nifti(get_image_path(task, index), lambda voxels: np.stack((voxels, -voxels), -1), rotate_affine)
        rewrite_nifti(
            get_mask_path(task, index),
            lambda voxels: voxels.astype(np.float32) * (1 - 1e-6),
            lambda affine: rotate_affine(affine) + 1e-7 * np.eye(4, k=1),
        )
    dataset_json = files.read_json(task / "dataset.json")
    files.write_json(task / "dataset.json", dataset_json | {"modality": {"0": "T1", "1": "T2"}})
    (task / "imagesTr" / "._phantom_000.nii.gz").write_bytes(b"macOS")

    result = import_task(task, 7, split=task / "split.json", keep_labels=2)

    raw = result.dataset.raw
    assert raw.name == "Dataset007_Phantoms"
    assert (result.labelled, result.unlabelled, result.test) == (2, 5, 2)
    source_image = nibabel.load(get_image_path(task, 1))
    second_channel = nibabel.load(raw / "imagesTr" / "phantom_001_0001.nii.gz")
    np.testing.assert_array_equal(second_channel.get_fdata(), source_image.get_fdata()[..., 1])
    np.testing.assert_allclose(second_channel.affine, source_image.affine, atol=1e-5)
    expected_mask = np.rint(read_voxels(get_mask_path(task, 1)))
    np.testing.assert_array_equal(read_voxels(raw / "labelsTr" / "phantom_001.nii.gz"), expected_mask)
    verify_dataset_integrity(str(raw), 1)
    assert check_dataset(7) == []


def test_failed_import_reports_every_issue_and_leaves_no_files(task, roots):
    truncate_file(get_image_path(task, 0))
    get_image_path(task, 1).unlink()
    rewrite_nifti(get_mask_path(task, 2), edit_affine=rotate_affine)
    rewrite_nifti(get_mask_path(task, 3), lambda voxels: voxels * 4)
    rewrite_nifti(get_image_path(task, 4), lambda voxels: np.where(voxels > 200, np.nan, voxels))
    rewrite_nifti(get_mask_path(task, 5), lambda voxels: voxels / 3)
    rewrite_nifti(get_image_path(task, 6), edit_affine=shear_affine)
    rewrite_nifti(get_image_path(task, 7), lambda voxels: np.stack((voxels, voxels), -1))
    source_checksums = compute_checksums(task)

    with pytest.raises(DataError) as exc_info:
        import_task(task, 1)

    messages = {issue.path: issue.problem for issue in exc_info.value.findings}
    expected_messages = {
        get_image_path(task, 0): "cannot be read",
        get_image_path(task, 1): "is missing",
        get_mask_path(task, 2): " mm from the grid",
        get_mask_path(task, 3): "undeclared label(s) [4, 8]",
        get_image_path(task, 4): "NaN",
        get_mask_path(task, 5): "not a mask",
        get_image_path(task, 6): "sheared",
        get_image_path(task, 7): "2 channel(s)",
    }
    assert messages.keys() == expected_messages.keys()
    for path, expected_message in expected_messages.items():
        assert expected_message in messages[path]
    _, height, width = nibabel.load(get_mask_path(task, 2)).shape
    max_displacement = 2 * np.hypot(height - 1, width - 1) * np.sin(np.radians(5))  # the chord of a 10 degree arc
    assert f"{max_displacement:.2f} mm" in messages[get_mask_path(task, 2)]
    assert not list(roots.rglob("Dataset*"))
    assert not list(roots.rglob(".draft*"))
    assert compute_checksums(task) == source_checksums


def test_masks_beyond_keep_labels_do_not_affect_the_dataset(task, roots):
    first_dataset = import_task(task, 1, keep_labels=2).dataset
    shutil.copy(get_mask_path(task, 0), get_mask_path(task, 4))
    get_mask_path(task, 5).write_text("never opened")
    second_dataset = import_task(task, 2, keep_labels=2).dataset
    assert compute_checksums(second_dataset.raw) == compute_checksums(first_dataset.raw)


def test_test_images_become_unlabeled_only_on_request(task, roots):
    dataset_json = files.read_json(task / "dataset.json")
    dataset_json["training"].pop()
    files.write_json(task / "dataset.json", dataset_json | {"test": ["./imagesTs/phantom_008.nii.gz"]})
    (task / "imagesTs").mkdir()
    shutil.move(get_image_path(task, 8), task / "imagesTs")

    result = import_task(task, 1)
    assert (result.unlabelled, result.test) == (0, 1)
    result = import_task(task, 2, unlabeled=task / "imagesTs")
    assert (result.unlabelled, result.test) == (1, 0)


def test_existing_dataset_id_raises(task, roots):
    import_task(task, 1)
    with pytest.raises(WtextError, match="ID 1 is taken"):
        import_task(task, 1)


def test_add_unlabeled_converts_common_formats_and_file_names(task, roots, tmp_path):
    dataset = import_task(task, 1, keep_labels=2).dataset
    directory = tmp_path / "unlabeled"
    directory.mkdir()
    source_path = get_image_path(task, 8)
    rewrite_nifti(source_path, edit_affine=rotate_affine)
    rewrite_nifti(source_path, output_path=directory / "v2.nii", image_class=nibabel.Nifti2Image)
    rewrite_nifti(source_path, lambda voxels: voxels[..., None], output_path=directory / "trailing_0007.nii.gz")
    shutil.copy(source_path, directory / "UPPERCASE.NII.GZ")
    for file_name in ("a.b c.nrrd", "Zoë.mha", "plain.nii"):
        sitk.WriteImage(sitk.ReadImage(source_path), directory / file_name)
    (directory / "._plain.nii").write_bytes(b"macOS")

    assert add_unlabeled(1, directory).unlabelled == 7 + 6

    source_scan = read_scan(source_path)
    for name in ("v2", "trailing_0007", "UPPERCASE", "a.b c", "Zoë", "plain"):
        scan = read_scan(dataset.raw / "imagesUnlabeled" / f"{name}_0000.nii.gz")
        assert np.array_equal(scan.voxels, source_scan.voxels)
        assert have_same_grid(scan, source_scan)
    with pytest.raises(DataError, match="already has a case 'plain'"):
        add_unlabeled(1, directory)


def test_test_patient_or_scan_in_training_data_raises(task, roots):
    (task / "groups.csv").write_text("case,patient\nphantom_003,A\nphantom_007,A\n")
    reorient_to_coronal(get_image_path(task, 8), output_path=get_image_path(task, 4))
    with pytest.raises(DataError, match="same patient as the test case 'phantom_007'") as exc_info:
        import_task(task, 1, split=task / "split.json", keep_labels=2)
    assert any(issue.fatal and "same scan" in issue.problem for issue in exc_info.value.findings)


def test_duplicate_labeled_scans_share_a_validation_fold(task, roots):
    shutil.copy(get_image_path(task, 0), get_image_path(task, 1))
    shutil.copy(get_mask_path(task, 0), get_mask_path(task, 1))
    result = import_task(task, 1, keep_labels=3)
    assert "same scan" in result.warnings[0].problem
    folds = files.read_json(result.dataset.raw / "splits_final.json")
    assert ["phantom_000", "phantom_001"] in [fold["val"] for fold in folds]


def test_split_file_sets_validation_cases_and_reports_omitted_cases(task, roots):
    names = [f"phantom_{index:03d}" for index in range(9)]
    files.write_json(task / "split.json", {"train": names[:4], "val": names[4:6], "test": names[6:8]})
    result = import_task(task, 1, split=task / "split.json", keep_labels=2)
    assert (result.labelled, result.unlabelled, result.test) == (4, 2, 2)
    assert "8 patient(s)" in result.patients
    assert files.read_json(result.dataset.raw / "splits_final.json")[0]["val"] == names[4:6]
    assert "leaves out 1 of the task's 9 cases: phantom_008" in result.warnings[0].problem


def test_import_removes_temporary_directory_of_killed_process(task, roots):
    code = (
        "import os, pathlib, sys\n"
        "from nnunet_wtext.utils import files\n"
        "with files.write_atomically(pathlib.Path(sys.argv[1])) as temporary_path:\n"
        "    temporary_path.mkdir()\n"
        "    os._exit(0)\n"
    )
    subprocess.run([sys.executable, "-c", code, roots / "nnUNet_raw" / "Dataset001_Phantoms"], check=True)
    assert list(roots.rglob(".draft-*"))
    import_task(task, 1)
    assert not list(roots.rglob(".draft-*"))
