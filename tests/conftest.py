"""Fixtures that several test modules use."""

import os

os.environ |= {"OMP_NUM_THREADS": "1", "nnUNet_n_proc_DA": "0", "nnUNet_def_n_proc": "1"}

import functools
import locale
import shutil
from pathlib import Path

import pytest

from nnunet_wtext.benchmark.phantoms import write_phantom_task
from nnunet_wtext.datasets.layout import Dataset, get_root_variables
from nnunet_wtext.preprocessing import planning
from nnunet_wtext.preprocessing.importer import import_task
from nnunet_wtext.utils import files
from nnunet_wtext.utils.runtime import override_environment
from tests.helpers import run_trainer


@pytest.fixture(autouse=True)
def restore_locale():
    """Restore the locale, which the tests' own uses of ITK's DICOM reader and writer set to C."""
    previous_locale = locale.setlocale(locale.LC_ALL)
    yield
    locale.setlocale(locale.LC_ALL, previous_locale)


@pytest.fixture
def roots(tmp_path):
    """Point nnU-Net's three root variables at empty directories, and return their parent."""
    with override_environment(**get_root_variables(tmp_path / "nnunet")):
        yield tmp_path / "nnunet"


@pytest.fixture
def task(tmp_path):
    """Return a Decathlon task with 7 training and 2 test phantoms."""
    return write_phantom_task(tmp_path / "Task01_Phantoms", num_train=7, num_test=2, size=20)


@pytest.fixture(scope="session")
def planned(tmp_path_factory):
    """Return nnU-Net roots with dataset 1 preprocessed: phantoms 0-2 labeled, 3-6 unlabeled, 7-8 for testing."""
    root = tmp_path_factory.mktemp("planned")
    task = write_phantom_task(tmp_path_factory.mktemp("task") / "Task01_Phantoms", num_train=7, num_test=2, size=24)
    with override_environment(**get_root_variables(root)):
        dataset = import_task(task, 1, split=task / "split.json", keep_labels=3).dataset
        planning.plan_dataset(dataset)
        for configuration in ("3d_fullres", "2d"):
            planning.preprocess_dataset(dataset, configuration)
    return root


@pytest.fixture
def dataset(planned, roots):
    """Return a private copy of the `planned` dataset."""
    shutil.copytree(planned, roots)
    return Dataset.find(1)


@pytest.fixture
def converted(dataset):
    """Return the dataset as nnU-Net's own converter writes it: with a reader that does not reorient."""
    for directory in (dataset.raw, dataset.preprocessed):
        dataset_json = files.read_json(directory / "dataset.json")
        del dataset_json["overwrite_image_reader_writer"]
        files.write_json(directory / "dataset.json", dataset_json)
        (directory / "splits_final.json").unlink()
    path = dataset.get_plans_file("nnUNetPlans")
    files.write_json(path, files.read_json(path) | {"image_reader_writer": "SimpleITKIO"})
    planning.preprocess_dataset(dataset, "3d_fullres")
    return dataset


@pytest.fixture(scope="session")
def trained(planned, tmp_path_factory):
    """Return a function from a trainer kind to the directory of its trained model. The models are shared: read only."""
    root = tmp_path_factory.mktemp("trained") / "nnunet"
    shutil.copytree(planned, root)

    @functools.cache
    def get_model_directory(kind):
        with override_environment(**get_root_variables(root)):
            trainer = run_trainer(kind, steps_per_epoch=60, learning_rate=0.02, base_features=8, mirror_axes=[0])
        return trainer.folder.parent

    return get_model_directory


@pytest.fixture
def scans(planned):
    """Return the directory of the two test scans."""
    return planned / "nnUNet_raw" / "Dataset001_Phantoms" / "imagesTs"


@pytest.fixture
def real_data():
    """Return the directory of real Decathlon tasks, or skip the test."""
    if not os.environ.get("WTEXT_TEST_DATA"):
        pytest.skip("WTEXT_TEST_DATA does not name a directory of Decathlon tasks")
    return Path(os.environ["WTEXT_TEST_DATA"])
