import numpy as np
import pytest

from nnunet_wtext.training.semi.visualization import save_pseudo_label_montage
from tests.helpers import CPU, start_trainer


@pytest.mark.parametrize("base, patch_size", [("2d", 16), ("2d", 32), ("3d_fullres", 16)])
def test_montage_patches_contain_as_much_of_each_scan_as_fits(dataset, tmp_path, base, patch_size):
    trainer = start_trainer("BCP", base=base, patch_size=patch_size)
    sampler = trainer.unlabeled_sampler
    sampler.foreground_prior = np.full((1, 3), 0.99)
    voxel_counts = []

    def record_voxel_count(module, inputs):
        voxel_counts.append(int(inputs[0][0, 0].count_nonzero()))

    trainer.model.register_forward_pre_hook(record_voxel_count)
    save_pseudo_label_montage(tmp_path / "montage.png", trainer.model, sampler, CPU)
    expected = [np.minimum(sampler.store[case].shape, sampler.size).prod() for case in sampler.cases]
    assert sorted(voxel_counts) == sorted(expected)
