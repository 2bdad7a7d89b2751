import shutil

import nibabel
import numpy as np
import pytest
from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation

import nnunet_wtext
from nnunet_wtext.inference.export import export
from nnunet_wtext.inference.postprocessing import keep_largest_component
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.utils import files
from tests.helpers import read_voxels, rewrite_nifti
from tests.inference.helpers import SCAN_FILE, count_components


@pytest.fixture
def random_mask():
    return np.random.default_rng(0).choice(4, (12, 13, 14), p=[0.82, 0.06, 0.06, 0.06]).astype(np.uint8)


@pytest.mark.parametrize("label_values", [[1], [2, 3]])
def test_largest_component_matches_nnunet(random_mask, label_values):
    expected = remove_all_but_largest_component_from_segmentation(random_mask, label_values)
    keep_largest_component(random_mask, label_values)
    np.testing.assert_array_equal(random_mask, expected)


def test_absent_label_leaves_mask_unchanged(random_mask):
    expected = random_mask.copy()
    keep_largest_component(random_mask, [7])
    np.testing.assert_array_equal(random_mask, expected)


def test_nnunet_postprocessing_is_applied_and_exported(trained, scans, tmp_path):
    model = shutil.copytree(trained("BCP"), tmp_path / "model")
    scan_path = tmp_path / "two_organs.nii.gz"
    rewrite_nifti(scans / SCAN_FILE, lambda voxels: np.concatenate((voxels, voxels[::-1])), output_path=scan_path)
    postprocessing = {
        "postprocessing_fns": ["remove_all_but_largest_component_from_segmentation"],
        "postprocessing_kwargs": [{"labels_or_regions": [1, 2]}],
    }
    files.write_json(model / "crossval_results_folds_0_1" / "postprocessing.json", postprocessing)
    archive_path = export(model, tmp_path / "model.zip")
    for model_path, postprocess in ((model, True), (archive_path, True), (model, False)):
        (mask_path,) = predict(model_path, scan_path, tmp_path / "out", postprocess=postprocess).masks.values()
        has_one_component = count_components(read_voxels(mask_path)) == 1
        assert has_one_component == postprocess
    mask = nnunet_wtext.load(archive_path).predict(nibabel.load(scan_path))
    assert count_components(mask.get_fdata()) == 1
