"""Shared by the inference tests."""

import numpy as np
from scipy import ndimage

from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.utils import files

SCAN_FILE = "phantom_007_0000.nii.gz"
MASK_FILE = "phantom_007.nii.gz"


def load_phantom_plan(nnunet_root, configuration="3d_fullres", transpose_forward=(0, 1, 2), **overrides):
    """Load a plan from the `planned` fixture, with `overrides` applied to its configuration."""
    directory = nnunet_root / "nnUNet_preprocessed" / "Dataset001_Phantoms"
    plans = files.read_json(directory / "nnUNetPlans.json")
    plans["transpose_forward"] = list(transpose_forward)
    plans["transpose_backward"] = np.argsort(transpose_forward).tolist()
    plans["configurations"][configuration] |= overrides
    return Plan.from_plans(plans, configuration, files.read_json(directory / "dataset.json"))


def count_components(mask):
    """Count the 26-connected components of the non-zero voxels."""
    return ndimage.label(mask, np.ones((3, 3, 3)))[1]
