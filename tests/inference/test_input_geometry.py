"""The geometry of an input against that of the training scans: orientation, unit and size."""

import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from nnunetv2.imageio.nibabel_reader_writer import NibabelIOWithReorient
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIOWithReorient

import nnunet_wtext
from nnunet_wtext.inference.anatomy_size import compute_body_size, compute_size_limits
from nnunet_wtext.inference.storage_orientation import get_case_permutation, get_storage_direction
from nnunet_wtext.inference.training_statistics import TrainingStatistics
from nnunet_wtext.io.geometry import get_direction_matrix
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.io.reader_geometry import ReaderGeometry
from nnunet_wtext.io.write import write_scan
from nnunet_wtext.utils import files
from tests.helpers import read_voxels
from tests.inference.helpers import SCAN_FILE, load_phantom_plan

SIZE_FLAG = "unusual size of the anatomy"


def copy_model_with_format_1_statistics(model, directory):
    model = shutil.copytree(model, directory / "model")
    content = files.read_json(model / "training_scans.json")
    old_content = {key: content[key] for key in ("spacing", "intensities", "volumes")}
    files.write_json(model / "training_scans.json", {"format": 1, **old_content})
    return model


@pytest.mark.parametrize("code", ["RAS", "LPS", "PIL", "SRA"])
def test_storage_direction_is_recovered_from_the_properties_of_each_reader(tmp_path, code):
    affine = np.eye(4)
    affine[:3, :3] = get_direction_matrix(code)
    path = tmp_path / "a.nii.gz"
    write_scan(path, np.ones((3, 4, 5), np.uint8), affine)
    for reader in (SimpleITKIOWithReorient, NibabelIOWithReorient):
        geometry = ReaderGeometry(reader.__name__)
        for properties in (reader().read_images([str(path)])[1], geometry.get_properties(read_scan(path))):
            direction = get_storage_direction(geometry, get_case_permutation(properties).tolist())
            np.testing.assert_array_equal(direction, affine[:3, :3])


def test_array_has_the_orientation_of_the_training_files(trained, scans):
    segmenter = nnunet_wtext.load(trained("BCP"))
    image = sitk.ReadImage(scans / SCAN_FILE)
    assert sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(image.GetDirection()) != "RAS"
    array_mask = segmenter.predict(sitk.GetArrayFromImage(image), spacing=(1, 1, 1))
    np.testing.assert_array_equal(array_mask, sitk.GetArrayFromImage(segmenter.predict(image)))


def test_older_model_takes_the_orientation_from_its_validation_masks(trained, scans, tmp_path):
    model = copy_model_with_format_1_statistics(trained("BCP"), tmp_path)
    image = sitk.DICOMOrient(sitk.ReadImage(scans / SCAN_FILE), "PIL")
    (model / "fold_0" / "validation").mkdir(exist_ok=True)
    for index in range(3):
        sitk.WriteImage(image > 100, model / "fold_0" / "validation" / f"{index}.nii.gz")
    segmenter = nnunet_wtext.load(model)
    array_mask = segmenter.predict(sitk.GetArrayFromImage(image), spacing=(1, 1, 1))
    np.testing.assert_array_equal(array_mask, sitk.GetArrayFromImage(segmenter.predict(image)))


def test_implausible_geometry_raises_wtext_error(trained, scans):
    segmenter = nnunet_wtext.load(trained("BCP"))
    array = read_voxels(scans / SCAN_FILE)
    wrong_units = [(1e-3,) * 3, (0.1,) * 3, (1, 1e-3, 1e-3), (1e-3, 1, 1), (1, 1e3, 1e3), (1, 10, 10), (1e3, 1, 1)]
    for spacing in wrong_units:
        with pytest.raises(nnunet_wtext.WtextError, match="has a spacing of"):
            segmenter.predict(array, spacing=spacing)
        with pytest.raises(nnunet_wtext.WtextError, match="has a spacing of"):
            segmenter.predict(nibabel.Nifti1Image(array, np.diag([*spacing, 1])))
    for spacing in (1.0, "1x1x1", (1,), (1, np.nan, 1), (1, np.inf, 1), (1, 0, 1), (1, -1, 1), (1, None, 1)):
        with pytest.raises(nnunet_wtext.WtextError, match=r"spacing=.* is invalid"):
            segmenter.predict(array, spacing=spacing)
    dependent_axes = np.eye(4)[:, [0, 0, 2, 3]]
    for affine in (np.eye(3), np.zeros((4, 4)), np.full((4, 4), np.nan), np.diag([1, 0, 1, 1]), dependent_axes, "RAS"):
        with pytest.raises(nnunet_wtext.WtextError, match="invertible 4x4"):
            segmenter.predict(array, affine=affine)
    for invalid_array in (array[:0], array[0, 0], array.astype(complex), array.astype(str)):
        with pytest.raises(nnunet_wtext.WtextError, match="real array"):
            segmenter.predict(invalid_array, affine=np.eye(4))
    assert segmenter.predict(array[::6], spacing=(6, 1, 1)).shape == array[::6].shape


def test_report_equals_row_of_summary(trained, scans, tmp_path):
    image = sitk.ReadImage(scans / SCAN_FILE)
    image.SetSpacing((0.4, 0.4, 0.4))
    sitk.WriteImage(image, tmp_path / "a.nrrd")
    result = nnunet_wtext.predict(trained("BCP"), tmp_path / "a.nrrd", tmp_path / "out")
    mask, report = nnunet_wtext.load(trained("BCP")).predict_with_report(image)
    (row,) = pd.read_csv(tmp_path / "out" / "summary.csv").to_dict("records")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(mask), read_voxels(result.masks["a"]))
    assert {"unusual spacing", SIZE_FLAG} <= set(report.flags)
    assert report.flags == row["flags"].split("; ")
    assert report.measurements == pytest.approx({column: row[column] for column in report.measurements}, abs=1e-3)


@pytest.mark.parametrize("kind, is_older_model", [("BCP", False), ("PatchFree", False), ("BCP", True)])
def test_anatomy_of_another_size_is_flagged(trained, scans, tmp_path, kind, is_older_model):
    model = copy_model_with_format_1_statistics(trained(kind), tmp_path) if is_older_model else trained(kind)
    segmenter = nnunet_wtext.load(model, mirror=False)
    array = read_voxels(scans / SCAN_FILE)
    assert segmenter.predict_with_report(array, spacing=(1, 1, 1))[1].flags == []
    assert SIZE_FLAG in segmenter.predict_with_report(array[::2, ::2, ::2], spacing=(1, 1, 1))[1].flags


def test_body_size_of_a_box_is_its_size_in_any_field_of_view():
    for padding in (1, 20):
        channel = np.pad(np.ones((4, 10, 30), np.float32), padding)
        extent_mm = np.multiply(channel.shape, (5, 2, 1))
        np.testing.assert_allclose(compute_body_size(channel, extent_mm), [20, 20, 30])


def test_size_limits_describe_no_single_case():
    sizes = [[100.0], [200.0], [400.0]]
    np.testing.assert_allclose(compute_size_limits(sizes), [[200 / 2**3.5], [200 * 2**3.5]], rtol=5e-3)
    assert compute_size_limits(sizes[:2]) == []


def test_tiny_volumes_keep_their_range(planned):
    plan = load_phantom_plan(planned)
    image = np.zeros((1, 2, 2, 2))
    properties = {"spacing": [1, 1, 1]}
    statistics = TrainingStatistics.from_measurements(plan, [[1, 1, 1]], [], [[1e-9, 1], [2e-9, 1]])
    assert statistics.find_outlier_flags(plan, image, properties, {"organ": 3e-9, "lesion": 1}) == []
    flags = statistics.find_outlier_flags(plan, image, properties, {"organ": 1e-7, "lesion": 1})
    assert flags == ["unusual volume of organ"]

    rounded_statistics = TrainingStatistics(spacing=[[1, 1], [1, 1]], volumes={"organ": [0.0, 0.0]})
    assert rounded_statistics.find_outlier_flags(plan, image, properties, {"organ": 1e-9}) == []
