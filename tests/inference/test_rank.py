import shutil

import nibabel
import numpy as np
import pytest
import torch

from nnunet_wtext.inference.rank import rank
from nnunet_wtext.inference.uncertainty import compute_mask_disagreement
from tests.helpers import rewrite_nifti
from tests.inference.helpers import SCAN_FILE


def test_disagreement_is_one_minus_dice():
    mask = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0]]).bool()
    shifted = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0]]).bool()
    empty = torch.zeros_like(mask)
    assert compute_mask_disagreement(mask, [mask]) == 0
    assert compute_mask_disagreement(mask, [mask, shifted]) == 0.25
    assert compute_mask_disagreement(empty, [empty]) == 1


@pytest.mark.parametrize("kind", ["WTBCP", "BCP"])
def test_noisy_scan_ranks_first_and_its_near_duplicate_last(trained, scans, tmp_path, kind):
    directory = shutil.copytree(scans, tmp_path / "in")
    noise = np.random.default_rng(0).normal(0, 150, nibabel.load(scans / SCAN_FILE).shape).astype("f4")
    noisy_path = directory / "noisy.nii.gz"
    rewrite_nifti(scans / SCAN_FILE, lambda voxels: voxels + noise, output_path=noisy_path)
    rewrite_nifti(noisy_path, lambda voxels: voxels + 0.05 * noise[::-1], output_path=directory / "duplicate.nii.gz")
    table, issues = rank(trained(kind), directory)
    assert {table["case"][0], table["case"][3]} == {"noisy", "duplicate"}
    assert table["twin_of"][3] == table["case"][0]
    assert list(table["rank"]) == [1, 2, 3, 4]
    assert not issues
