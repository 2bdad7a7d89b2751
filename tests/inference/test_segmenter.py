import os

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

import nnunet_wtext
from nnunet_wtext.inference.predict import predict
from tests.helpers import read_voxels, rewrite_nifti, run_command
from tests.inference.helpers import SCAN_FILE


@pytest.mark.parametrize("kind, orientation", [("WTBCP", "RAS"), ("WTBCP", "PIL"), ("PatchFree", "SRA")])
def test_in_memory_prediction_equals_file_prediction(trained, scans, tmp_path, kind, orientation):
    segmenter = nnunet_wtext.load(str(trained(kind)), device="cpu")
    path = tmp_path / "scan.nii.gz"
    rewrite_nifti(scans / SCAN_FILE, edit_affine=lambda affine: affine @ np.diag([0.9, 1.2, 1, 1]), output_path=path)
    sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(path), orientation), path)
    (mask_path,) = predict(trained(kind), path, tmp_path / "out").masks.values()
    expected = read_voxels(mask_path)
    assert len(np.unique(expected)) == 3
    assert segmenter.labels["lesion"] == 2

    itk_image = sitk.ReadImage(path)
    itk_mask = segmenter.predict(itk_image)
    assert itk_mask.IsSameImageGeometryAs(itk_image)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(itk_mask), expected)

    nifti_image = nibabel.load(path)
    original_array = nifti_image.get_fdata(dtype=np.float32).copy()
    nifti_mask = segmenter.predict([nifti_image])
    assert np.allclose(nifti_mask.affine, nifti_image.affine)
    np.testing.assert_array_equal(np.asarray(nifti_mask.dataobj).T, expected)

    array = original_array.copy()
    np.testing.assert_array_equal(segmenter.predict(array, affine=nifti_image.affine).T, expected)
    np.testing.assert_array_equal(array, original_array)

    itk_image.SetDirection(sitk.ReadImage(scans / SCAN_FILE).GetDirection())
    array_mask = segmenter.predict(sitk.GetArrayFromImage(itk_image), spacing=itk_image.GetSpacing()[::-1])
    np.testing.assert_array_equal(array_mask, sitk.GetArrayFromImage(segmenter.predict(itk_image)))


def test_invalid_image_raises_error_with_cause(trained):
    segmenter = nnunet_wtext.load(trained("BCP"))
    array = np.random.default_rng(0).normal(size=(9, 9, 9))
    for image, geometry, message in (
        (array, {}, "needs either"),
        ([array, array], {"spacing": (1, 1, 1)}, "2 channel"),
        (array * np.nan, {"affine": np.eye(4)}, "NaN"),
        ("scan.nii.gz", {}, "not a str"),
    ):
        with pytest.raises(nnunet_wtext.WtextError, match=message):
            segmenter.predict(image, **geometry)


def test_prediction_needs_no_environment_variable_and_has_no_side_effects(trained, scans, tmp_path, monkeypatch):
    model = trained("WTBCP")
    for name in list(os.environ):
        if name.startswith("nnUNet"):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    script = (
        "import sys, nnunet_wtext; assert 'numpy' not in sys.modules; import nibabel;"
        f"nnunet_wtext.load({str(model)!r}).predict(nibabel.load({str(scans / SCAN_FILE)!r}));"
        "assert not {'torch._dynamo', 'pandas', 'matplotlib'} & sys.modules.keys()"
    )
    process = run_command("python", "-c", script, HOME=str(tmp_path), TMPDIR=str(tmp_path))
    assert not process.stdout
    assert not process.stderr
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
