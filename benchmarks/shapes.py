"""Write untrained nnU-Net models of the planned width, and phantoms for them, in typical scan geometries."""

import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Scenario:
    """A scan and a model. Shapes are (z, y, x) voxels, and spacings are in mm."""

    shape: tuple[int, int, int]
    spacing: tuple[float, float, float]
    model_spacing: tuple[float, ...]
    patch_size: tuple[int, ...]
    num_classes: int = 3
    modality: str = "MRI"
    use_mirroring: bool = False
    has_regions: bool = False
    num_folds: int = 1
    file_ending: str = ".nii.gz"


SCENARIOS = {
    "ct": Scenario(
        shape=(300, 512, 512),
        spacing=(1.25, 0.75, 0.75),
        model_spacing=(3, 3, 3),
        patch_size=(112, 112, 128),
        num_classes=20,
        modality="CT",
    ),
    "thick-slices": Scenario(
        shape=(22, 384, 384), spacing=(4, 0.5, 0.5), model_spacing=(3.6, 0.625, 0.625), patch_size=(20, 320, 256)
    ),
    "long-stack": Scenario(
        shape=(160, 256, 256), spacing=(2, 1.3, 1.3), model_spacing=(1.5, 1.5), patch_size=(224, 224)
    ),
    "large-png": Scenario(
        shape=(1, 2048, 2048),
        spacing=(999, 1, 1),
        model_spacing=(1, 1),
        patch_size=(512, 512),
        num_classes=1,
        file_ending=".png",
    ),
    "regions": Scenario(
        shape=(120, 160, 140), spacing=(1, 1, 1), model_spacing=(1, 1, 1), patch_size=(96, 128, 112), has_regions=True
    ),
    "five-folds": Scenario(
        shape=(90, 160, 160),
        spacing=(2, 1, 1),
        model_spacing=(2.5, 2.5, 2.5),
        patch_size=(64, 64, 64),
        use_mirroring=True,
        num_folds=5,
    ),
}


def build_dataset_json(scenario: Scenario) -> dict:
    """Return the dataset.json of `scenario`. Regions are nested: each contains all higher labels."""
    values = list(range(1, scenario.num_classes + 1))
    labels = {"background": 0}
    for value in values:
        labels[f"class{value}"] = values[value - 1 :] if scenario.has_regions else value
    dataset_json = {"channel_names": {"0": scenario.modality}, "labels": labels, "file_ending": scenario.file_ending}
    if scenario.has_regions:
        dataset_json["regions_class_order"] = values
    return dataset_json


def write_model(scenario: Scenario, plans_path: Path, directory: Path) -> None:
    """Write a model directory, adapting the plans of any dataset to `scenario`."""
    import torch

    from nnunet_wtext.checkpoints.names import FINAL
    from nnunet_wtext.checkpoints.paths import get_checkpoint_paths
    from nnunet_wtext.datasets.dataset_json import DATASET_JSON
    from nnunet_wtext.integration import compat
    from nnunet_wtext.plans.plan import Plan
    from nnunet_wtext.plans.topology import fit_architecture
    from nnunet_wtext.utils import files

    plans = files.read_json(plans_path)
    configuration_name = "3d_fullres" if len(scenario.patch_size) == 3 else "2d"
    configuration = plans["configurations"][configuration_name]
    architecture, patch_size = fit_architecture(
        configuration["architecture"], scenario.model_spacing, scenario.patch_size
    )
    configuration |= {
        "architecture": architecture,
        "patch_size": patch_size,
        "spacing": scenario.model_spacing,
        "normalization_schemes": ["CTNormalization" if scenario.modality == "CT" else "ZScoreNormalization"],
        "use_mask_for_norm": [False],
    }
    intensities = {"mean": -100, "std": 400, "percentile_00_5": -980, "percentile_99_5": 900, "min": -1024}
    plans |= {
        "transpose_forward": (0, 1, 2),
        "transpose_backward": (0, 1, 2),
        "image_reader_writer": "NaturalImage2DIO" if scenario.file_ending == ".png" else "SimpleITKIO",
        "original_median_spacing_after_transp": scenario.spacing,
        "foreground_intensity_properties_per_channel": {"0": intensities},
    }
    dataset_json = build_dataset_json(scenario)
    files.write_json(directory / "plans.json", plans)
    files.write_json(directory / DATASET_JSON, dataset_json)
    for fold in range(scenario.num_folds):
        torch.manual_seed(fold)
        checkpoint = {
            "network_weights": Plan.from_plans(plans, configuration_name, dataset_json).build_network().state_dict(),
            "trainer_name": "nnUNetTrainer",
            "init_args": {"configuration": configuration_name},
            "inference_allowed_mirroring_axes": tuple(range(len(patch_size))) if scenario.use_mirroring else None,
        }
        fold_directory = directory / f"fold_{fold}"
        fold_directory.mkdir()
        compat.save_checkpoint_file(checkpoint, get_checkpoint_paths(fold_directory / FINAL)[0])


def write_phantom(scenario: Scenario, directory: Path) -> None:
    """Write one scan: an elliptic body with regions of 8 intensities, plus noise."""
    import numpy as np
    from scipy import ndimage

    from nnunet_wtext.io.scan import Header
    from nnunet_wtext.io.write import write_scan

    rng = np.random.default_rng(0)
    coarse_field = ndimage.gaussian_filter(rng.normal(size=[math.ceil(size / 4) for size in scenario.shape]), 5)
    thresholds = np.quantile(coarse_field, np.linspace(0, 1, 9)[1:-1])
    coarse_image = rng.uniform(0.2, 1, 8)[np.digitize(coarse_field, thresholds)]
    image = coarse_image.astype(np.float32)[np.ix_(*[np.arange(size) // 4 for size in scenario.shape])]
    y, x = np.ogrid[-1 : 1 : scenario.shape[1] * 1j, -1 : 1 : scenario.shape[2] * 1j]
    body_mask = (x / 0.9) ** 2 + (y / 0.65) ** 2 < 1
    image = image * body_mask + 0.02 * np.abs(rng.standard_normal(scenario.shape, np.float32))
    if scenario.file_ending == ".png":
        image = (200 * image).astype(np.uint8)
        header = Header(dimensions=2)
    else:
        air_intensity = -1024 if scenario.modality == "CT" else 0
        image = (1400 * image + air_intensity).astype(np.int16)
        header = Header(dimensions=3)
    directory.mkdir()
    write_scan(directory / f"scan_0000{scenario.file_ending}", image, np.diag([*scenario.spacing[::-1], 1]), header)


def write_scenario(name: str, plans_path: str, directory: str) -> dict:
    """Write `directory`/model and `directory`/scans. As a probe, it returns no costs."""
    write_model(SCENARIOS[name], Path(plans_path), Path(directory, "model"))
    write_phantom(SCENARIOS[name], Path(directory, "scans"))
    return {}


if __name__ == "__main__":
    print("\nRESULT", json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
