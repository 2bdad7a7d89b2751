"""The set-up of the patch-free trainers: the coarse grid, and compilation."""

import shutil
import sys

import numpy as np
import pytest
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_wtext.errors import WtextError
from nnunet_wtext.preprocessing import planning
from nnunet_wtext.preprocessing.configure import configure
from tests.helpers import make_trainer, read_voxels, rewrite_nifti, run_trainer


def test_coarse_grid_is_logged_preprocessed_and_shared_by_all_folds(dataset, capsys):
    fold_0 = run_trainer("PatchFreeBCP", fold=0, memory_gb=0.004)
    fold_1 = run_trainer("PatchFreeBCP", fold=1, memory_gb=0.004)
    fold_0.perform_actual_validation()
    rebuilt = type(fold_0)(**fold_0.my_init_kwargs)

    plans = fold_0.plans_manager.plans
    assert fold_1.plans_manager.plans == plans
    assert rebuilt.plans_manager.plans == plans
    assert plans["configurations"]["t"]["spacing"][0] > 1
    output = capsys.readouterr().out
    assert "grid is coarser" in output
    assert "Best Dice on this grid: organ 0." in output
    prediction = read_voxels(fold_0.folder / "validation" / "phantom_000.nii.gz")
    reference = read_voxels(dataset.raw / "labelsTr" / "phantom_000.nii.gz")
    assert prediction.shape == reference.shape


def test_plan_that_erases_a_class_is_rejected(dataset):
    def replace_lesion_with_line(mask):
        mask = np.minimum(mask, 1)
        mask[4:18, 2, 2] = 2
        return mask

    shutil.rmtree(dataset.preprocessed / "gt_segmentations")
    for mask_path in (dataset.raw / "labelsTr").iterdir():
        rewrite_nifti(mask_path, replace_lesion_with_line)
    configure(1, "coarse", {"spacing": 2})
    planning.preprocess_dataset(dataset, "coarse")
    with pytest.raises(WtextError, match="erases lesion"):
        run_trainer("PatchFree", base="coarse", downsampling=[1, 1, 1])


def test_3d_network_is_compiled_only_on_request(dataset, monkeypatch):
    monkeypatch.delenv("nnUNet_compile", raising=False)
    trainer_2d = make_trainer("PatchFreeBCP", name="t2d", base="2d")
    trainer_3d = make_trainer("PatchFreeBCP")
    nnunet_module = sys.modules[nnUNetTrainer.__module__]
    monkeypatch.setattr(nnunet_module, "compile_available", lambda device: (True, ""), raising=False)
    trainer_2d.device = torch.device("cuda")
    trainer_3d.device = torch.device("cuda")

    assert trainer_2d._do_i_compile()
    assert not trainer_3d._do_i_compile()
    monkeypatch.setenv("nnUNet_compile", "0")
    assert not trainer_3d._do_i_compile()
    monkeypatch.setenv("nnUNet_compile", "1")
    assert trainer_3d._do_i_compile()
