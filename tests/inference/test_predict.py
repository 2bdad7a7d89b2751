import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from scipy.spatial.transform import Rotation

from nnunet_wtext.benchmark.phantoms import generate_phantom
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.io.write import write_scan
from tests.helpers import (
    CPU,
    TRAINER_KINDS,
    compute_agreement,
    compute_foreground_dice,
    have_same_grid,
    read_voxels,
    reorient_to_coronal,
    rewrite_nifti,
    run_trainer,
)
from tests.inference.helpers import MASK_FILE, SCAN_FILE


def build_nnunet_predictor(model, folds=(0,)):
    predictor = nnUNetPredictor(device=CPU, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), folds)
    return predictor


def predict_with_nnunet(predictor, scan_path, output_directory, save_probabilities=False):
    """Write nnunet.nii.gz, and with `save_probabilities` nnunet.npz. Return the mask's path."""
    predictor.predict_from_files_sequential([[str(scan_path)]], [str(output_directory / "nnunet")], save_probabilities)
    return output_directory / "nnunet.nii.gz"


@pytest.mark.parametrize("kind", TRAINER_KINDS)
def test_prediction_matches_nnunet_and_reference(trained, scans, tmp_path, kind):
    nnunet_predictor = build_nnunet_predictor(trained(kind))
    forward_calls = []
    nnunet_predictor.network.register_forward_hook(lambda *_: forward_calls.append(1))
    scan_path = tmp_path / SCAN_FILE
    scaling = np.diag([0.9, 1, 0.95, 1])
    rewrite_nifti(scans / SCAN_FILE, edit_affine=lambda affine: affine @ scaling, output_path=scan_path)
    nnunet_mask = read_voxels(predict_with_nnunet(nnunet_predictor, scan_path, tmp_path))

    float32_mask = read_voxels(predict(trained(kind), scan_path, tmp_path / "out", half=False).masks["phantom_007"])
    default_mask = read_voxels(predict(trained(kind), scan_path, tmp_path / "out").masks["phantom_007"])

    assert compute_agreement(float32_mask, nnunet_mask) >= 0.999
    assert compute_foreground_dice(default_mask, nnunet_mask) >= 0.995
    assert compute_foreground_dice(float32_mask, read_voxels(scans.with_name("labelsTs") / MASK_FILE)) > 0.8
    assert len(forward_calls) == (1 if kind.startswith("PatchFree") else 2)


@pytest.mark.parametrize("shape, exceeds_patch", [((44, 30, 40), True), ((12, 16, 16), False)])
def test_patch_free_model_segments_larger_and_smaller_scans(trained, tmp_path, shape, exceeds_patch):
    image, reference = generate_phantom(np.random.default_rng(1), shape, 24)
    scan_path = tmp_path / "scan.nii.gz"
    write_scan(scan_path, image, np.eye(4))
    result = predict(trained("PatchFree"), scan_path, tmp_path / "out", half=False)
    mask = read_voxels(result.masks["scan"])
    assert mask.shape == shape
    assert compute_foreground_dice(mask, reference) > 0.7
    if exceeds_patch:
        (warning,) = result.findings
        assert "overlapping windows" in warning.problem
    else:
        assert not result.findings

    nnunet_predictor = build_nnunet_predictor(trained("PatchFree"))
    # On a single window the Gaussian only rounds the logits again, which can break a near tie.
    nnunet_predictor.use_gaussian = exceeds_patch
    assert compute_agreement(mask, read_voxels(predict_with_nnunet(nnunet_predictor, scan_path, tmp_path))) >= 0.999


def test_prediction_is_invariant_to_orientation_and_format(trained, scans, tmp_path):
    scan_path = scans / SCAN_FILE
    input_directory = tmp_path / "in"
    input_directory.mkdir()
    rotation = np.eye(4)
    rotation[:3, :3] = Rotation.from_euler("xy", [12, 7], degrees=True).as_matrix()
    shutil.copy(scan_path, input_directory / "axial.nii.gz")
    reorient_to_coronal(scan_path, output_path=input_directory / "coronal.nii.gz")
    rewrite_nifti(
        scan_path, edit_affine=lambda affine: rotation @ affine, output_path=input_directory / "oblique.nii.gz"
    )
    rewrite_nifti(scan_path, output_path=input_directory / "two.nii", image_class=nibabel.Nifti2Image)
    for name in ("a.b c.nrrd", "Zoë.mha"):
        sitk.WriteImage(sitk.ReadImage(scan_path), input_directory / name)

    mask_paths = predict(trained("WTBCP"), input_directory, tmp_path / "out").masks

    assert sorted(path.name for path in mask_paths.values()) == sorted(path.name for path in input_directory.iterdir())
    expected = read_scan(mask_paths["axial"]).reorient_to_ras().voxels
    for path in mask_paths.values():
        mask = read_scan(path)
        assert have_same_grid(mask, read_scan(input_directory / path.name))
        assert compute_agreement(mask.reorient_to_ras().voxels, expected) == 1


def test_nnunet_predictor_reorients_for_dataset_from_nnunet_converter(converted, tmp_path):
    nnunet_predictor = build_nnunet_predictor(run_trainer("Supervised", test_mirroring=False).folder.parent)
    axial_path = converted.raw / "imagesTs" / SCAN_FILE
    coronal_path = tmp_path / SCAN_FILE
    reorient_to_coronal(axial_path, output_path=coronal_path)
    axial_mask = read_scan(predict_with_nnunet(nnunet_predictor, axial_path, tmp_path))
    coronal_mask = read_scan(predict_with_nnunet(nnunet_predictor, coronal_path, tmp_path))
    assert have_same_grid(coronal_mask, read_scan(coronal_path))
    assert compute_agreement(coronal_mask.reorient_to_ras().voxels, axial_mask.reorient_to_ras().voxels) == 1


def test_fold_ensemble_matches_nnunet(dataset, tmp_path):
    for fold in (0, 1):
        model = run_trainer("Supervised", fold=fold, base="2d", batch_size=2).folder.parent
    scan_path = dataset.raw / "imagesTs" / SCAN_FILE
    predict_with_nnunet(build_nnunet_predictor(model, folds=None), scan_path, tmp_path, save_probabilities=True)
    predict(model, scan_path, tmp_path / "wtext.nii.gz", probabilities=True)
    actual = np.load(tmp_path / "wtext.npz")["probabilities"]
    expected = np.load(tmp_path / "nnunet.npz")["probabilities"]
    np.testing.assert_allclose(actual, expected, atol=0.02)
