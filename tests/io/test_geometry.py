"""The geometry of scans that are read and masks that are written, with ITK and nibabel as oracles."""

import itertools

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile

from nnunet_wtext.benchmark.phantoms import generate_phantom
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.io.content_hash import compute_scan_hash
from nnunet_wtext.io.geometry import SIGNED_PERMUTATIONS
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.preprocessing.checks import check_dataset
from nnunet_wtext.preprocessing.importer import import_task
from tests.helpers import read_voxels, save_nifti
from tests.io.helpers import make_oblique_affine, make_random_affine

RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])
UNITS = [("mm", "mm", 1), ("micron", "um", 1e-3), ("meter", "m", 1e3)]
"""The NIfTI name, the symbol and the length in mm."""
QFORM_SFORM_CODES = [(1, 1), (1, 0), (0, 1), (0, 2), (1, 2), (2, 4)]


def permute_with_nibabel(array, affine, permutation):
    """Return an (x, y, z) `array` and its `affine` in another storage order."""
    orientation = np.array([[np.abs(row).argmax(), row.sum()] for row in permutation])
    permuted_affine = affine @ nibabel.orientations.inv_ornt_aff(orientation, array.shape)
    return nibabel.apply_orientation(array, orientation), permuted_affine


def is_nifti(path):
    return ".nii" in path.name.lower()


def save_with_itk(path, array, affine, unit_symbol):
    """Save an NRRD or MetaImage file, and add the unit to its header. `affine` is in RAS."""
    lps_affine = RAS_TO_LPS @ affine
    image = sitk.GetImageFromArray(array.T)
    image.SetSpacing(np.linalg.norm(lps_affine[:3, :3], axis=0).tolist())
    image.SetDirection((lps_affine[:3, :3] / image.GetSpacing()).ravel().tolist())
    image.SetOrigin(lps_affine[:3, 3].tolist())
    sitk.WriteImage(image, path)
    symbol = unit_symbol.encode()
    nrrd_units = b'space units: "%s" "%s" "%s"\n' % (symbol, symbol, symbol)
    content = path.read_bytes().replace(b"space origin:", nrrd_units + b"space origin:", 1)
    path.write_bytes(content.replace(b"ElementType =", b"DistanceUnits = %s\nElementType =" % symbol, 1))


def save_in_random_format(rng, stem, array, affine):
    """Save with a random format, length unit and pair of qform and sform codes. `affine` is in RAS and in mm."""
    file_ending = rng.choice([".nii.gz", ".nii", ".NII.GZ", ".nrrd", ".nhdr", ".mha", ".mhd"])
    unit_name, unit_symbol, unit_mm = UNITS[rng.integers(len(UNITS))]
    path = stem.with_name(stem.name + file_ending)
    affine = np.diag([1 / unit_mm] * 3 + [1]) @ affine
    if not is_nifti(path):
        save_with_itk(path, array, affine, unit_symbol)
        return path

    qform_code, sform_code = QFORM_SFORM_CODES[rng.integers(len(QFORM_SFORM_CODES))]
    shifted_affine = affine.copy()
    shifted_affine[:3, 3] += 31 / unit_mm * rng.integers(2)  # in half of the files, the two affines disagree
    image = nibabel.Nifti1Image(array, affine)
    image.set_qform(shifted_affine if sform_code else affine, qform_code)
    image.set_sform(affine, sform_code)
    image.header.set_xyzt_units(unit_name)
    lowercase_path = stem.with_name("lowercase" + file_ending.lower())
    nibabel.save(image, lowercase_path)
    return lowercase_path.rename(path)


def read_with_itk(path):
    return sitk.ReadImage(path, imageIO="NiftiImageIO" if is_nifti(path) else "")


def read_itk_geometry(path):
    image = read_with_itk(path)
    return np.concatenate((image.GetSize(), image.GetSpacing(), image.GetOrigin(), image.GetDirection()))


def test_prediction_is_invariant_to_format_unit_and_axis_order(trained, tmp_path):
    rng = np.random.default_rng(0)
    image, _ = generate_phantom(np.random.default_rng(1), (22, 24, 26), 24)
    original_path = save_nifti(tmp_path / "in" / "original.nii.gz", image, np.diag([0.9, 1, 1.1, 1]))
    variants = {}
    for index in range(48):
        name = f"variant{index}"
        permutation = SIGNED_PERMUTATIONS[rng.integers(len(SIGNED_PERMUTATIONS))]
        affine = make_oblique_affine(rng.uniform(-20, 20, 3), (0.9, 1, 1.1))
        path = save_in_random_format(rng, tmp_path / "in" / name, *permute_with_nibabel(image, affine, permutation))
        variants[name] = (path, permutation)

    result = predict(trained("BCP"), tmp_path / "in", tmp_path / "out", mirror=False)

    original_mask = np.asanyarray(nibabel.load(result.masks["original"]).dataobj)
    assert not result.findings
    assert set(np.unique(original_mask)) >= {0, 1}
    for name, (scan_path, permutation) in variants.items():
        mask_path = result.masks[name]
        expected, _ = permute_with_nibabel(original_mask, np.eye(4), permutation)
        assert np.mean(expected != sitk.GetArrayFromImage(read_with_itk(mask_path)).T) < 1e-4, scan_path
        np.testing.assert_allclose(read_itk_geometry(mask_path), read_itk_geometry(scan_path), rtol=1e-6, atol=1e-7)
        np.testing.assert_allclose(read_scan(mask_path).affine, read_scan(scan_path).affine, atol=1e-5)
        assert compute_scan_hash([read_scan(scan_path)]) == compute_scan_hash([read_scan(original_path)])
        if is_nifti(scan_path):
            mask_image = nibabel.load(mask_path)
            scan_image = nibabel.load(scan_path)
            assert np.mean(np.asanyarray(mask_image.dataobj) != expected) < 1e-4
            assert np.array_equal(mask_image.affine, scan_image.affine)
            assert mask_image.header.get_xyzt_units() == scan_image.header.get_xyzt_units()


@pytest.mark.parametrize("seed", range(30))
def test_scan_affine_matches_itk(tmp_path, seed):
    rng = np.random.default_rng(seed)
    affine = make_random_affine(rng)
    path = save_in_random_format(rng, tmp_path / "a", rng.normal(size=(4, 5, 6)).astype(np.float32), affine)
    scan = read_scan(path)
    unit = 1 if is_nifti(path) else scan.header.unit  # ITK converts only NIfTI's units
    expected_point = read_with_itk(path).TransformIndexToPhysicalPoint((3, 4, 5))
    np.testing.assert_allclose((scan.affine @ [3, 4, 5, 1])[:3] / unit, expected_point, rtol=1e-4, atol=1e-3 / unit)
    np.testing.assert_allclose(scan.spacing[::-1], np.linalg.norm(affine[:3, :3], axis=0), rtol=1e-5)


@pytest.mark.parametrize("rotation", [[0, 0, 0], [12, -7, 20]])
@pytest.mark.parametrize("spacing", [(1, 1, 1), (-1, 1.5, 2), (0.8, 0.8, 3)])
def test_direction_matches_itk_when_sform_and_qform_disagree(tmp_path, rotation, spacing):
    path = tmp_path / "a.nii"
    image = nibabel.Nifti1Image(np.zeros((4, 5, 6), np.float32), None)
    qform = make_oblique_affine(rotation, spacing)
    for signs in itertools.product((1, -1), repeat=3):
        image.header.set_qform(qform, code=1)
        image.header.set_sform(qform @ np.diag([*signs, 1]), code=2)
        nibabel.save(image, path)
        np.testing.assert_allclose(read_scan(path).direction.ravel(), read_with_itk(path).GetDirection(), atol=1e-5)


def test_tiff_spacing_is_converted_to_mm(tmp_path):
    path = tmp_path / "a.tif"
    metadata = {"axes": "ZYX", "spacing": 2, "unit": "um"}
    tifffile.imwrite(path, np.zeros((5, 6, 7), np.uint16), imagej=True, resolution=(2, 4), metadata=metadata)
    np.testing.assert_allclose(read_scan(path).spacing, [2e-3, 2.5e-4, 5e-4])


def test_affine_rounded_to_three_decimals_is_accepted(task, roots):
    for path in task.glob("*Tr/*"):
        save_nifti(path, read_voxels(path).T, make_oblique_affine([20, 10, 5]).round(3))
    import_task(task, 1)
    assert check_dataset(1) == []
