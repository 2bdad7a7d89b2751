"""Synthetic scans: a noisy body with an organ, and a lesion in that organ."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from nnunet_wtext.datasets.dataset_json import DATASET_JSON
from nnunet_wtext.io.write import write_scan
from nnunet_wtext.utils.files import write_json


def generate_phantom(
    rng: np.random.Generator, shape: tuple[int, ...], size: float = 30
) -> tuple[np.ndarray, np.ndarray]:
    """Return a 3D image and its mask, with the organ as 1 and the lesion as 2.

    The organ's diameter is about half of `size` voxels.
    """
    axes = [np.arange(length) - length / 2 for length in shape]
    coordinates = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1) / size

    def draw_ellipsoid(center: np.ndarray, mean_radius: float) -> np.ndarray:
        radii = mean_radius * rng.uniform(0.8, 1.2, 3)
        return np.linalg.norm((coordinates - center) / radii, axis=-1) < 1

    organ_center = rng.uniform(-0.12, 0.12, 3)
    organ = draw_ellipsoid(organ_center, mean_radius=0.28)
    lesion_center = organ_center + rng.uniform(-0.08, 0.08, 3)
    lesion = organ & draw_ellipsoid(lesion_center, mean_radius=0.14)
    mask = organ.astype(np.uint8) + lesion
    intensity_by_label = np.array([100, rng.uniform(150, 180), rng.uniform(215, 255)])
    bias_field = 1 + coordinates @ rng.uniform(-0.2, 0.2, 3)
    image = ndimage.gaussian_filter(intensity_by_label[mask], sigma=0.6) * bias_field + rng.normal(0, 14, shape)
    return image.astype(np.float32), mask


def write_phantom_task(directory: Path, *, num_train: int, num_test: int, size: int = 30, seed: int = 0) -> Path:
    """Write a Decathlon task of phantoms, up to `size` voxels per side, with a split.json. Return `directory`."""
    rng = np.random.default_rng(seed)
    names = [f"phantom_{index:03d}" for index in range(num_train + num_test)]
    (directory / "imagesTr").mkdir(parents=True)
    (directory / "labelsTr").mkdir()
    for name in names:
        shape = tuple(rng.integers(size - 3, size + 1, 3).tolist())
        image, mask = generate_phantom(rng, shape, size)
        write_scan(directory / "imagesTr" / f"{name}.nii.gz", image, np.eye(4))
        write_scan(directory / "labelsTr" / f"{name}.nii.gz", mask, np.eye(4))
    dataset_json = {
        "name": "Phantoms",
        "description": "Synthetic",
        "modality": {"0": "MRI"},
        "labels": {"0": "background", "1": "organ", "2": "lesion"},
        "training": [{"image": f"imagesTr/{name}.nii.gz", "label": f"labelsTr/{name}.nii.gz"} for name in names],
    }
    write_json(directory / DATASET_JSON, dataset_json)
    write_json(directory / "split.json", {"train": names[:num_train], "test": names[num_train:]})
    return directory
