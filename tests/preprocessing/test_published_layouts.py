"""The papers' data, imported as it is downloaded."""

import gzip

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_wtext.datasets.cases import Case
from nnunet_wtext.datasets.label_budget import count_labeled_cases
from nnunet_wtext.datasets.layout import Dataset
from nnunet_wtext.datasets.split_file import PAPER_SPLITS, read_split, read_split_names
from nnunet_wtext.errors import WtextError
from nnunet_wtext.io.masks import read_mask
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.preprocessing.importer import add_unlabeled, import_task
from nnunet_wtext.preprocessing.tasks import read_task
from nnunet_wtext.utils import files
from tests.benchmark.paper_data import generate_case, write_acdc_patient, write_hdf5_case
from tests.helpers import run_wtext


def list_file_names(directory):
    return sorted(path.name.removesuffix(".nii.gz") for path in directory.iterdir())


@pytest.mark.parametrize(
    "file_pattern, entry_pattern, source",
    [
        ("set/{}/mri_norm2.h5", "{}", "."),
        ("set/{}/mri_norm2.h5", "{}/mri_norm2.h5", "set"),
        ("data/{}.h5", "data\\{}.h5", "."),
    ],
)
def test_hdf5_import_follows_the_lists_and_keeps_the_arrays(tmp_path, roots, file_pattern, entry_pattern, source):
    directory = tmp_path / "download"
    arrays = {name: write_hdf5_case(directory / file_pattern.format(name)) for name in ("ann", "bob", "cy", "di")}
    write_hdf5_case(directory / file_pattern.format("ed"), has_label=False)
    lines = [entry_pattern.format(name) for name in ("cy", "ann", "bob", "di")]
    (directory / "train.txt").write_bytes("\r\n".join([*lines[:3], "", ""]).encode("utf-8-sig"))
    (directory / "test.list").write_text(lines[3])

    result = run_wtext("import", directory / source, "--id", 5, "--spacing", "3,2,1", "--keep-labels", "70%")

    assert result.exit_code == 0, result.output
    raw = Dataset.find(5).raw
    assert list_file_names(raw / "labelsTr") == ["ann", "cy"]
    assert list_file_names(raw / "imagesUnlabeled") == ["bob_0000", "ed_0000"]
    assert list_file_names(raw / "labelsTs") == ["di"]
    for file_name, expected in zip(("imagesTr/cy_0000", "labelsTr/cy"), arrays["cy"], strict=True):
        image = sitk.ReadImage(raw / f"{file_name}.nii.gz")
        assert image.GetSpacing() == (1, 2, 3)
        np.testing.assert_array_equal(sitk.GetArrayFromImage(image), expected)


def test_hdf5_files_of_another_directory_never_get_a_default_spacing(tmp_path, roots):
    for name in ("labeled/ann.h5", "labeled/bob.h5", "pool/cy.h5", "later/di.h5"):
        write_hdf5_case(tmp_path / name)
    (tmp_path / "labeled" / "cycle").symlink_to(tmp_path / "labeled")
    dataset = import_task(tmp_path / "labeled", 5, unlabeled=tmp_path / "pool", spacing=[3, 2, 1]).dataset
    assert sitk.ReadImage(dataset.raw / "imagesUnlabeled" / "cy_0000.nii.gz").GetSpacing() == (1, 2, 3)
    with pytest.raises(WtextError, match=r"di\.h5.* stores no spacing"):
        add_unlabeled(5, tmp_path / "later")


def test_hdf5_file_alone_is_a_scan_and_a_mask(tmp_path):
    image, mask = write_hdf5_case(tmp_path / "a.h5")
    np.testing.assert_array_equal(read_scan(tmp_path / "a.h5").voxels[0], image)
    np.testing.assert_array_equal(read_mask(tmp_path / "a.h5").voxels[0], mask)


def test_paper_split_supplies_spacing_and_classes_and_slices_are_ignored(tmp_path):
    for name in ("data/a.h5", "data/b.h5", "data/slices/a_slice_1.h5"):
        write_hdf5_case(tmp_path / name)
    task = read_task(tmp_path, split="la-paper")
    assert [case.name for case in task.training] == ["a", "b"]
    assert task.dataset_json["labels"] == {"background": 0, "left atrium": 1}
    assert read_scan(task.training[0].images[0]).spacing.tolist() == [0.625] * 3


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "store no spacing"),
        ({"spacing": [1, 2]}, "has 3 axes, but --spacing has 2 values"),
        ({"spacing": [0]}, "must be positive"),
        ({"split": "la-paper"}, "06SR5RBREL16DQ6M8LWS.* which the task lacks"),
    ],
)
def test_invalid_hdf5_import_raises(tmp_path, roots, options, message):
    write_hdf5_case(tmp_path / "download" / "a.h5")
    with pytest.raises(WtextError, match=message):
        import_task(tmp_path / "download", 5, **options)


def test_spacing_is_refused_for_files_that_store_one(task):
    with pytest.raises(WtextError, match="only for HDF5"):
        read_task(task, spacing=[1])


def test_acdc_import_has_the_labeled_frames_at_their_true_spacing(tmp_path, roots):
    directory = tmp_path / "database"
    for name in ("training/patient001", "training/patient002", "testing/patient101"):
        write_acdc_patient(directory / name, frames=(4, 11))
    compressed = directory / "training" / "patient001" / "patient001_frame04.nii.gz"
    compressed.with_suffix("").write_bytes(gzip.decompress(compressed.read_bytes()))

    result = run_wtext("import", "--images", directory, "--masks", directory, "--id", 27)

    assert result.exit_code == 0, result.output
    assert "4 labelled, 0 unlabelled and 2 test cases" in result.output
    raw = Dataset.find(27).raw
    assert files.read_json(raw / "dataset.json")["labels"]["myocardium"] == 2
    assert sorted(fold["val"] for fold in files.read_json(raw / "splits_final.json")) == [
        [f"{patient}_frame04", f"{patient}_frame11"] for patient in ("patient001", "patient002")
    ]
    expected_arrays = generate_case("patient00211", size=6, num_classes=3)
    for pattern, expected in zip(("imagesTr/{}_0000", "labelsTr/{}"), expected_arrays, strict=True):
        image = sitk.ReadImage(raw / f"{pattern.format('patient002_frame11')}.nii.gz")
        assert image.GetSpacing() == (1.5, 1.5, 10)
        np.testing.assert_array_equal(sitk.GetArrayFromImage(image).T, expected)


@pytest.mark.parametrize(
    "name, sizes", [("la-paper", [80, 0, 20]), ("acdc-paper", [70, 10, 20]), ("brats-paper", [250, 25, 60])]
)
def test_paper_split_matches_whole_ids_in_its_order(name, sizes):
    subsets = read_split_names(PAPER_SPLITS[name])
    assert [len(patient_ids) for patient_ids in subsets] == sizes
    cases = [
        Case(f"x_{patient_id}{suffix}", ()) for ids in subsets for patient_id in ids for suffix in ("_b", "_a", "9")
    ]
    for patient_ids, selected in zip(subsets, read_split(name, cases)[:3], strict=True):
        expected_names = [f"x_{patient_id}_{suffix}" for patient_id in patient_ids for suffix in "ab"]
        assert [case.name for case in selected] == expected_names


@pytest.mark.parametrize(
    "num_patients, cases_per_patient, budget, expected",
    [(80, 1, "5%", 4), (70, 2, "5%", 6), (70, 2, "10%", 14), (70, 2, "1%", 2), (100, 1, "29%", 29), (9, 2, 3, 3)],
)
def test_percentage_rounds_down_to_whole_patients(num_patients, cases_per_patient, budget, expected):
    patient_ids = [str(index) for index in range(num_patients) for _ in range(cases_per_patient)]
    assert count_labeled_cases(budget, patient_ids) == expected
