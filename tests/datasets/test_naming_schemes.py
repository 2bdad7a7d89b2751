from pathlib import Path

import pytest

from nnunet_wtext.datasets.cases import Case
from nnunet_wtext.datasets.patients import find_patients
from nnunet_wtext.datasets.split_file import select_case_names

SURNAMES = ["adams", "baker", "chen", "diaz", "evans", "fox", "garcia", "huang", "ito", "jones", "kim", "lopez"]


def format_paths(pattern, scans, patient_count=12):
    """Return each patient's paths. `index` runs over all scans, and `mrn` is a sparse seven-digit ID."""
    return [
        [
            pattern.format(
                patient=patient + 1,
                name=SURNAMES[patient],
                initial=SURNAMES[patient][0],
                mrn=4_000_000 + 7919 * patient,
                city=("boston", "london")[patient % 2],
                site=patient % 2 + 1,
                scan=scan,
                index=len(scans) * patient + scan_index,
            )
            for scan_index, scan in enumerate(scans)
        ]
        for patient in range(patient_count)
    ]


def make_cases(paths, file_ending):
    return [Case(path.replace("/", "_"), (Path("/scans", path + file_ending),)) for path in paths]


def assert_patients_equal(paths_by_patient, file_ending=".nii.gz"):
    cases_by_patient = [make_cases(paths, file_ending) for paths in paths_by_patient]
    patients = find_patients([case for cases in cases_by_patient for case in cases])
    assert all(patients.count_patients(case.name for case in cases) == 1 for cases in cases_by_patient)
    assert patients.count_patients(patients.cases) == len(paths_by_patient)


@pytest.mark.parametrize(
    "pattern, scans",
    [
        ("{city}/liver_{patient:03d}", [1]),
        ("{city}/{mrn}/ct", [1]),
        ("{city}/{name}/{scan}", [1, 2]),
        ("TCGA-{site}8-{patient:04d}-01Z-00-DX{scan}", [1, 2]),
        ("ADNI_{site:03d}_S_{patient:04d}_{scan}", ["bl", "m06"]),
        ("{name}_ann_{scan}", range(8)),
        ("{name}_knee_{scan}", "LR"),
        ("{name}_series{index}", [1, 2]),
        ("{name}_0{scan}-15-2021", [1, 2]),
        ("{initial}x{patient:02d}_{scan}", [1, 2]),
        ("{index:03d}_{mrn}", [1, 2]),
        ("202101151015{index:02d}_{mrn}", [1, 2]),
        ("scan{scan}_{mrn}", [1, 2]),
        ("{scan}/{mrn}", [2019, 2020]),
        ("{scan}/{patient:03d}", ["native", "contrast"]),
        ("{scan}/{patient:03d}", ["2CH", "4CH"]),
        ("{scan}_{patient:03d}", ["6mo", "12mo"]),
        ("{scan}_{patient:03d}", "LR"),
        ("{scan}{patient:03d}", ["", "aug_"]),
        ("V{patient:03d}_{scan}", [1, 2]),
        ("3T_{patient}", [1]),
        ("{patient:02d}{scan}", "abcd"),
        ("{patient:02d}_{scan}", range(100_001, 100_020)),
        ("{patient:02d}_{index}551234", [1, 2]),
    ],
)
def test_naming_scheme_gives_the_patients(pattern, scans):
    assert_patients_equal(format_paths(pattern, scans))


@pytest.mark.parametrize(
    "pattern, file_ending",
    [
        ("{name}/{scan:03d}", ".nii.gz"),
        ("{name}/{name}_{scan}", ".nii.gz"),
        ("{name}/series{index}", ".nii.gz"),
        ("{name}/frame{index}", ".nii.gz"),
        ("{name}/DSC_{index}", ".jpg"),
    ],
)
def test_few_directories_with_many_scans_are_patients(pattern, file_ending):
    assert_patients_equal(format_paths(pattern, range(8), patient_count=3), file_ending)


def test_directories_and_names_that_join_all_cases_require_a_groups_table():
    cases = make_cases([f"{name}/p{number}" for name in SURNAMES for number in range(6)], ".png")
    patients = find_patients(cases)
    (issue,) = patients.find_issues(patients.cases, Path("/scans"))
    assert issue.fatal


def test_split_entry_may_be_a_path_or_a_first_channel(tmp_path):
    path = tmp_path / "split.json"
    path.touch()
    names = ["boston_a", "b", "c", "c_0000"]
    assert select_case_names(path, ["boston/a", "b_0000", "c_0000"], names) == ["boston_a", "b", "c_0000"]
