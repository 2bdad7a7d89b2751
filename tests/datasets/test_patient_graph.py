import json
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

from nnunet_wtext.datasets.case_index import CaseIndex
from nnunet_wtext.datasets.cases import Case, find_cases, read_images
from nnunet_wtext.datasets.groups import write_groups
from nnunet_wtext.datasets.patient_links import Link, Source
from nnunet_wtext.datasets.patients import PatientMap, find_patients
from nnunet_wtext.datasets.split_file import PAPER_SPLITS, read_split_names
from nnunet_wtext.errors import DataError
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.io.write import compute_mask_checksum, write_scan
from nnunet_wtext.preprocessing.checks import check_dataset
from nnunet_wtext.preprocessing.importer import add_unlabeled, import_folders
from tests.helpers import save_nifti, write_dicom_series

SURNAMES = ["adams", "baker", "chen", "diaz", "evans", "fox"]


def write_table(directory, rows, **options):
    write_groups(directory / "groups.csv", rows, **options)
    return directory / "groups.csv"


def make_cases(relative_paths):
    return [Case(path.replace("/", "_"), (Path("/scans", f"{path}.png"),)) for path in relative_paths]


def make_volume(seed):
    return np.random.default_rng(seed).integers(0, 200, (6, 8, 8)).astype(np.int16)


def import_series(directory, patient_ids):
    """Import one labeled DICOM series per entry of `patient_ids`, by path, and return the patients of training."""
    for index, (path, patient_id) in enumerate(patient_ids.items()):
        volume = make_volume(index)
        write_dicom_series(directory / "scans" / path, volume, series_number=index + 1, id=patient_id, name="ANONYMOUS")
        write_mask_for_series(directory, path)
    dataset = import_folders(directory / "scans", directory / "masks", 9, modality=["MRI"]).dataset
    return CaseIndex.from_dataset(dataset, json.loads((dataset.raw / "dataset.json").read_text())).patients


def write_mask_for_series(directory, path):
    (case,) = find_cases(directory / "scans" / path, 1, user_layout=True).cases
    (scan,) = read_images(case, 1)
    mask_path = directory / "masks" / f"{path}.nii.gz"
    mask_path.parent.mkdir(parents=True, exist_ok=True)
    write_scan(mask_path, (scan.voxels[0] > 100).astype(np.uint8), scan.affine, scan.header, for_itk=True)


@pytest.mark.parametrize("seed", range(40))
def test_patients_equal_the_transitive_closure_of_all_evidence(tmp_path, seed):
    rng = np.random.default_rng(seed)
    numbers = {f"patient{number}_visit{index}": number for index, number in enumerate(rng.integers(0, 40, 20))}
    names = list(numbers)
    rows, hashes, headers, directories = (
        {name: f"{prefix}{rng.integers(12)}" for name in names if rng.random() < 0.3} for prefix in "tvhd"
    )
    links = [Link(name, Source.HEADER, value) for name, value in headers.items()]
    links += [Link(name, Source.DIRECTORY, value) for name, value in directories.items()]
    patients = PatientMap(rng.permutation(names).tolist(), [write_table(tmp_path, rows.items())], hashes, links)

    sources = (numbers, rows, hashes, headers, directories)
    adjacency = np.array(
        [[any(a in source and source[a] == source.get(b) for source in sources) for b in names] for a in names]
    )
    closure = np.linalg.matrix_power(adjacency, len(names))
    for first, second in combinations(range(len(names)), 2):
        assert (patients.count_patients([names[first], names[second]]) == 1) == closure[first, second]


@pytest.mark.parametrize(
    "pattern",
    [
        "{name}/{scan:03d}",
        "{name}_{scan:03d}",
        "{name}/IMG_{index}",
        "train/{name}/IMG_{index}",
        "export_of_may/{name}/{scan}/image",
        "site{site}/{name}/IMG_{index}",
        "visit{scan}/{name}",
        "s{patient:02d}_p{scan}",
        "s{scan}_p{patient:02d}",
        "case{index}_patient{patient}",
        "case{index}_p{patient}",
    ],
)
def test_directories_and_names_give_the_patients(pattern):
    paths_by_patient = [
        [
            pattern.format(name=name, patient=patient + 1, site=patient % 2, scan=scan, index=100 + 6 * patient + scan)
            for scan in range(1, 7)
        ]
        for patient, name in enumerate(SURNAMES)
    ]
    patients = find_patients(make_cases(path for paths in paths_by_patient for path in paths))
    assert patients.count_patients(patients.cases) == 6
    assert all(patients.count_patients(case.name for case in make_cases(paths)) == 1 for paths in paths_by_patient)


@pytest.mark.parametrize(
    "directories",
    [["train"], ["my_study"], ["train", "test"], ["site1", "site2"], ["benign", "normal"], ["2020", "2021"]],
)
def test_subset_and_cohort_directories_are_not_patients(directories):
    cases = make_cases(f"{directories[index % len(directories)]}/liver_{index:03d}" for index in range(12))
    patients = find_patients(cases)
    assert patients.count_patients(patients.cases) == 12


@pytest.mark.parametrize("split", ["brats-paper", "la-paper"])
def test_each_name_of_a_public_dataset_is_a_patient(split):
    names = [name for subset in read_split_names(PAPER_SPLITS[split]) for name in subset]
    assert PatientMap(names).count_patients(names) == len(names)


def test_sessions_of_one_bids_subject_are_one_patient_without_an_issue(tmp_path):
    names = ["sub-01_ses-1", "sub-01_ses-2"]
    patients = PatientMap(names)
    assert patients.count_patients(names) == 1
    assert patients.find_issues(names, tmp_path) == []


@pytest.mark.parametrize("last_row", [("liver_5_1", "P5x"), ("livr_5_1", "P5"), ("liver_5_1", "unknown")])
def test_misspelt_row_does_not_split_a_patient(tmp_path, last_row):
    rows = [(f"liver_{patient}_{scan}", f"P{patient}") for patient in range(6) for scan in range(2)]
    names = [name for name, _ in rows]
    assert PatientMap(names, [write_table(tmp_path, [*rows[:-1], last_row])]).count_patients(names) == 6


def test_complete_table_shows_that_ambiguous_names_are_sites(tmp_path):
    names = [f"siteA_{site:02d}_{patient:03d}" for site in range(6) for patient in range(4)]
    assert PatientMap(names).count_patients(names) == 6
    assert PatientMap(names, [write_table(tmp_path, zip(names, names, strict=True))]).count_patients(names) == 24


def test_verified_rows_separate_names_but_not_identical_voxels(tmp_path):
    names = ["patient1_a", "patient1_b", "patient1_c"]
    rows = list(zip(names, "xyz", strict=True))
    patients = PatientMap(names, [write_table(tmp_path, rows)])
    assert patients.count_patients(names) == 1
    assert "verified" in patients.find_issues(names, tmp_path)[0].fix
    table = write_table(tmp_path, rows, is_verified=True)
    assert PatientMap(names, [table]).count_patients(names) == 3
    assert PatientMap(names, [table], dict.fromkeys(names[:2], "hash")).count_patients(names) == 2


def test_further_table_joins_patients_and_must_match_a_case(tmp_path):
    patients = PatientMap("abcd", content_hashes={"a": "hash", "b": "hash"})
    assert patients.with_table(write_table(tmp_path, [("b", "1"), ("c", "1")])).count_patients("abcd") == 2
    with pytest.raises(DataError, match="has no row for any"):
        patients.with_table(write_table(tmp_path, [("e", "1")]))


@pytest.mark.parametrize("patient_id", ["ANONYMOUS", "12345"])
def test_one_patient_id_for_all_series_is_a_placeholder(tmp_path, roots, patient_id):
    paths = [f"{name}/visit{visit}" for name in SURNAMES[:3] for visit in (1, 2)]
    patients = import_series(tmp_path, dict.fromkeys(paths, patient_id))
    assert patients.count_patients(patients.cases) == 3
    assert patients.count_patients(["adams_visit1", "adams_visit2"]) == 1


def test_dicom_patient_ids_hold_after_the_import(tmp_path, roots):
    patients = import_series(tmp_path, {f"accession{100 + index}": f"MRN{index % 2}" for index in range(4)})
    assert patients.count_patients(patients.cases) == 2
    leaking_fold = {"train": ["accession100", "accession101"], "val": ["accession102", "accession103"]}
    (splits_path,) = tmp_path.rglob("splits_final.json")
    splits_path.write_text(json.dumps([leaking_fold]))
    assert any("also trains on the patient" in issue.problem for issue in check_dataset(9))


def test_concurrent_pool_imports_do_not_overwrite_each_other(tmp_path, roots):
    for seed, directory in enumerate(["scans", "masks", "first", "second"]):
        (tmp_path / directory).mkdir()
        volume = make_volume(seed)
        name = "labeled" if seed < 2 else "exam"
        save_nifti(tmp_path / directory / f"{name}.nii.gz", volume // 100 if directory == "masks" else volume)
    import_folders(tmp_path / "scans", tmp_path / "masks", 9, modality=["MRI"])
    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(add_unlabeled, 9, tmp_path / directory) for directory in ("first", "second")]
    (error,) = (future.exception() for future in futures if future.exception())
    assert "already has a case 'exam'" in str(error)


def test_unreadable_unlabeled_series_is_skipped(tmp_path, roots):
    import_series(tmp_path, {"first": "MRN1", "second": "MRN2"})
    write_dicom_series(tmp_path / "pool/whole", make_volume(7), id="MRN7")
    write_dicom_series(tmp_path / "pool/gapped", make_volume(8), id="MRN8", slice_offsets=[0, 1, 2, 4, 5, 6])
    result = add_unlabeled(9, tmp_path / "pool")
    assert [path.name for path in result.dataset.raw.glob("imagesUnlabeled/*")] == ["whole_0000.nii.gz"]
    assert result.unlabelled == 1
    assert any("gapped" in str(issue) and "skipped" in issue.problem for issue in result.warnings)


def test_unchanged_prediction_is_imported_for_training_only(tmp_path, roots):
    (tmp_path / "scans").mkdir()
    (tmp_path / "masks").mkdir()
    for index, name in enumerate("abc"):
        save_nifti(tmp_path / f"scans/{name}.nii.gz", make_volume(index))
        scan = read_scan(tmp_path / f"scans/{name}.nii.gz")
        mask = (scan.voxels[0] > 100).astype(np.uint8)
        checksum = compute_mask_checksum(mask) if name == "c" else ""
        write_scan(tmp_path / f"masks/{name}.nii.gz", mask, scan.affine, scan.header, checksum=checksum)
    raw = import_folders(tmp_path / "scans", tmp_path / "masks", 9, modality=["MRI"]).dataset.raw
    folds = json.loads((raw / "splits_final.json").read_text())
    assert sorted((fold["val"], fold["train"]) for fold in folds) == [(["a"], ["b", "c"]), (["b"], ["a", "c"])]
