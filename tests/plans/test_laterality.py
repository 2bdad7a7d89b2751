import numpy as np
import pytest

from nnunet_wtext.preprocessing import planning
from nnunet_wtext.preprocessing.importer import import_task
from nnunet_wtext.utils import files
from tests.helpers import make_task, make_trainer


def resolve_task_mirror_axes(task_directory, configuration):
    """Import, plan and preprocess a task, and return the mirror axes that a trainer resolves for it."""
    dataset = import_task(task_directory, 1).dataset
    planning.plan_dataset(dataset)
    planning.preprocess_dataset(dataset, configuration)
    return make_trainer("BCP", base=configuration).options.mirror_axes


def make_sphere_mask(rng, center_x):
    coordinates = np.indices((32, 20, 20)).T
    offsets = coordinates - [center_x, 10, 10] + rng.uniform(-1, 1, 3)
    return np.linalg.norm(offsets, axis=-1).T < 4


def make_paired_organ_case(seed):
    """Return an image with two equal spheres, and a mask that gives them different labels."""
    rng = np.random.default_rng(seed)
    left = make_sphere_mask(rng, center_x=8)
    right = make_sphere_mask(rng, center_x=23)
    image = 100 + 80 * (left | right) + rng.normal(0, 10, left.shape)
    mask = left + 2 * right
    return image.astype(np.float32), mask.astype(np.uint8)


@pytest.mark.parametrize("label_names", [("LK", "RK"), ("c1", "c2")])
def test_paired_organs_disable_mirroring_regardless_of_label_names(tmp_path, roots, label_names):
    cases = {f"c{seed}": make_paired_organ_case(seed) for seed in range(3)}
    task_directory = make_task(tmp_path / "Task01_Pair", cases, label_names)
    assert resolve_task_mirror_axes(task_directory, "3d_fullres") == ()


@pytest.mark.parametrize("task_name, num_labeled, expected_axes", [("Task38_CHAOS", 3, ()), ("Task27_ACDC", 6, (0, 1))])
def test_mirroring_is_disabled_for_real_kidneys_but_not_for_the_heart(
    real_data, roots, tmp_path, task_name, num_labeled, expected_axes
):
    source_directory = real_data / task_name
    dataset_json = files.read_json(source_directory / "dataset.json")
    names = files.read_json(source_directory / "split.json")["train"][:num_labeled]
    dataset_json["training"] = [
        {
            "image": str(source_directory / "imagesTr" / f"{name}.nii.gz"),
            "label": str(source_directory / "labelsTr" / f"{name}.nii.gz"),
        }
        for name in names
    ]
    if "CHAOS" in task_name:
        dataset_json["labels"] = {value: f"c{value}" for value in dataset_json["labels"]}
    task_directory = tmp_path / task_name
    files.write_json(task_directory / "dataset.json", dataset_json)
    assert resolve_task_mirror_axes(task_directory, "2d") == expected_axes
