"""`ReaderGeometry` against nnU-Net's own readers, and the alignment of tilted stacks."""

import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.imageio.reader_writer_registry import recursive_find_reader_writer_by_name

from nnunet_wtext.benchmark.phantoms import generate_phantom
from nnunet_wtext.errors import DataError
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.io.reader_geometry import ReaderGeometry
from nnunet_wtext.preprocessing import planning
from nnunet_wtext.preprocessing.checks import check_dataset
from nnunet_wtext.preprocessing.importer import import_task
from nnunet_wtext.utils import files
from tests.helpers import make_task, read_voxels, requires_nnunet_2_9, run_trainer, save_nifti
from tests.io.helpers import make_oblique_affine, make_random_affine

NNUNET_READERS = ["SimpleITKIO", "SimpleITKIOWithReorient", "NibabelIO", "NibabelIOWithReorient"]


def make_tilted_stack(seed, degrees):
    """Return the image, mask and affine of six thick slices that are tilted around the y axis."""
    image, mask = generate_phantom(np.random.default_rng(seed), (28, 30, 6), 24)
    return image, mask, make_oblique_affine([0, degrees, 0], (1.5, 1.5, 10))


def import_tilted_stacks(directory, angles):
    cases = {f"c{index}": make_tilted_stack(index, degrees) for index, degrees in enumerate(angles)}
    return import_task(make_task(directory / "Task01_Stacks", cases), 1).dataset


def remove_reader_override(dataset):
    path = dataset.raw / "dataset.json"
    dataset_json = files.read_json(path)
    del dataset_json["overwrite_image_reader_writer"]
    files.write_json(path, dataset_json)


@pytest.mark.parametrize("reader", NNUNET_READERS)
@pytest.mark.parametrize("seed", range(6))
def test_converted_scan_matches_nnunet_reader(tmp_path, reader, seed):
    rng = np.random.default_rng(seed)
    affine = make_random_affine(rng)
    path = save_nifti(tmp_path / "a.nii.gz", rng.normal(size=(4, 5, 6)).astype(np.float32), affine)
    expected_image, expected_properties = recursive_find_reader_writer_by_name(reader)().read_images([str(path)])
    image, properties = ReaderGeometry(reader).convert_scans([read_scan(path)])
    np.testing.assert_array_equal(image, expected_image)
    np.testing.assert_allclose(properties["spacing"], expected_properties["spacing"], rtol=1e-5)


@pytest.mark.parametrize("reader", NNUNET_READERS)
def test_oblique_spacing_is_bit_identical_to_nnunet_reader(tmp_path, reader):
    """A ratio of 3 is nnU-Net's anisotropy threshold, so the last bit decides how the scan is resampled."""
    rng = np.random.default_rng(0)
    nnunet_reader = recursive_find_reader_writer_by_name(reader)()
    for _ in range(20):
        affine = make_oblique_affine(rng.uniform(-60, 60, 3), rng.choice([0.5, 0.8, 1]) * np.array([1, -1, 3]))
        nifti_path = save_nifti(tmp_path / "a.nii.gz", rng.normal(size=(4, 5, 6)).astype(np.float32), affine)
        paths = [nifti_path]
        if reader.startswith("SimpleITK"):
            for path in (tmp_path / "a.nrrd", tmp_path / "a.mha"):
                sitk.WriteImage(sitk.ReadImage(nifti_path), path)
                paths.append(path)
        for path in paths:
            _, expected_properties = nnunet_reader.read_images([str(path)])
            _, properties = ReaderGeometry(reader).convert_scans([read_scan(path)])
            assert properties["spacing"] == list(map(float, expected_properties["spacing"]))


@requires_nnunet_2_9
def test_2d_file_is_not_reoriented_for_default_reader(tmp_path):
    pixels = np.arange(20, dtype=np.float32).reshape(4, 5)
    path = save_nifti(tmp_path / "a.nii.gz", pixels, np.diag([-0.5, 0.7, 1, 1]))
    nnunet_reader = recursive_find_reader_writer_by_name("SimpleITKIOWithReorient")()
    expected_image, expected_properties = nnunet_reader.read_images([str(path)])
    geometry = ReaderGeometry("SimpleITKIOWithReorient", trained_spacing=expected_properties["spacing"])

    image, properties = geometry.convert_scans([read_scan(path)])

    np.testing.assert_array_equal(image, expected_image)
    assert properties["spacing"] == pytest.approx(expected_properties["spacing"])
    nnunet_reader.write_seg(image[0], str(tmp_path / "b.nii.gz"), properties)
    np.testing.assert_array_equal(read_voxels(tmp_path / "b.nii.gz"), read_voxels(path))


@pytest.mark.parametrize("has_reader_override, angles", [(True, (38, 42, 48, 52)), (False, (36, 38, 40, 42))])
def test_slice_axis_is_preserved_on_both_sides_of_45_degrees(tmp_path, roots, has_reader_override, angles):
    dataset = import_tilted_stacks(tmp_path, angles)
    if not has_reader_override:
        remove_reader_override(dataset)
    planning.plan_dataset(dataset)
    plans = files.read_json(dataset.get_plans_file("nnUNetPlans"))
    assert plans["configurations"]["2d"]["spacing"] == pytest.approx([1.5, 1.5])
    planning.preprocess_dataset(dataset, "2d")
    fold_directory = run_trainer("Supervised", base="2d", batch_size=2).folder
    for degrees in (44, 46, 70):
        image, _, affine = make_tilted_stack(9, degrees)
        save_nifti(tmp_path / "in" / f"at{degrees}.nii.gz", image, affine)

    result = predict(fold_directory, tmp_path / "in", tmp_path / "out")

    first_mask, *other_masks = map(read_voxels, result.masks.values())
    assert len(np.unique(first_mask)) > 1
    assert all(np.array_equal(first_mask, mask) for mask in other_masks)
    assert files.read_json(fold_directory.parent / "plans.json")["image_reader_writer"].startswith("AlignedReader")


@requires_nnunet_2_9
def test_inconsistent_slice_axes_from_default_reader_are_rejected(tmp_path, roots):
    dataset = import_tilted_stacks(tmp_path, (38, 42, 48, 52))
    remove_reader_override(dataset)
    assert any("AlignedReader" in issue.fix for issue in check_dataset(1))
    planning.plan_dataset(dataset)
    planning.preprocess_dataset(dataset, "2d")
    with pytest.raises(DataError, match=r"(?s)different orientations.*AlignedReader"):
        run_trainer("Supervised", base="2d")
