import nibabel
import numpy as np
import pytest
from scipy import ndimage

from nnunet_wtext.benchmark.phantoms import generate_phantom
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.plans.dataset_analysis import resolve_mirror_axes
from nnunet_wtext.plans.plan import load_plan
from nnunet_wtext.plans.symmetry import find_symmetric_axes, make_thumbnail
from tests.helpers import make_trainer, rewrite_nifti, save_nifti


def generate_scans(seed, symmetric_axes, count=24):
    """Return noisy copies of one smooth random image, which is symmetric along `symmetric_axes`."""
    rng = np.random.default_rng(seed)
    template = ndimage.gaussian_filter(rng.normal(size=(16, 20, 24)), 1.5)
    for axis in symmetric_axes:
        template = template + np.flip(template, axis)
    noises = ndimage.gaussian_filter(rng.normal(size=(count, *template.shape)), (0, 1.5, 1.5, 1.5))
    return list(template / template.std() + 0.7 * noises / noises.std())


def find_axes(scans):
    return find_symmetric_axes([make_thumbnail(scan) for scan in scans])


@pytest.mark.parametrize("axes", [[], [0], [2], [1, 2], [0, 1, 2]])
def test_exactly_the_symmetric_axes_are_found(axes):
    for seed in range(5):
        assert find_axes(generate_scans(seed, axes)) == axes


def test_a_minority_of_flipped_scans_enables_their_axis():
    scans = generate_scans(0, [])
    scans[:2] = [np.flip(scan, 1) for scan in scans[:2]]
    assert find_axes(scans) == [1]


def test_too_few_or_unrelated_scans_keep_every_axis():
    assert find_axes(generate_scans(0, [], count=11)) == [0, 1, 2]
    assert find_axes([generate_scans(seed, [], count=1)[0] for seed in range(16)]) == [0, 1, 2]


def test_thumbnail_ignores_zero_padding_and_repeats_a_single_slice():
    image = np.random.default_rng(0).uniform(1, 2, (1, 32, 48))
    expected = image.reshape(16, 2, 16, 3).mean((1, 3))
    np.testing.assert_allclose(make_thumbnail(np.pad(image, 3)), np.broadcast_to(expected, (16, 16, 16)))


@pytest.mark.parametrize(
    "task_name, expected", [("Task04_Hippocampus", []), ("Task50_LGG", [2]), ("Task27_ACDC", [0, 1, 2])]
)
def test_real_datasets_get_their_known_axes(real_data, task_name, expected):
    paths = sorted((real_data / task_name / "imagesTr").glob("[!.]*"))
    scans = [read_scan(path).voxels[0] for path in paths[:: len(paths) // 24]]
    assert find_axes(scans) == expected


def test_trainers_follow_the_unlabeled_scans_and_a_started_model_keeps_its_axes(dataset):
    def add_gradient(image):
        return image + np.linspace(0, 150, image.shape[1], dtype=np.float32)[:, None]

    unlabeled_directory = dataset.raw / "imagesUnlabeled"
    started = make_trainer("Supervised", name="started")
    started.run_training()
    for path in [*unlabeled_directory.iterdir(), *(dataset.raw / "imagesTr").iterdir()]:
        rewrite_nifti(path, add_gradient)
    for seed in range(5):
        image, _ = generate_phantom(np.random.default_rng(seed), (24, 24, 24), 24)
        save_nifti(unlabeled_directory / f"extra{seed}_0000.nii.gz", add_gradient(image), nibabel.load(path).affine)

    plan = load_plan(dataset, "3d_fullres")
    asymmetric_axis = plan.transpose_forward.index(1)
    trainer = make_trainer("Supervised")
    assert trainer.options.mirror_axes == tuple(axis for axis in range(3) if axis != asymmetric_axis)
    assert resolve_mirror_axes(plan.with_options(match_orientation=False)).options.mirror_axes == (0, 1, 2)
    assert make_trainer("Supervised", name="started", resume=True).options.mirror_axes == (0, 1, 2)


def test_rotation_limit_reaches_the_augmentation(dataset):
    trainer = make_trainer("Supervised", base="2d", max_rotation=30)
    rotation, *_ = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    np.testing.assert_allclose(np.degrees(rotation), [-30, 30])
