import pytest

from nnunet_wtext.datasets.patients import PatientMap


@pytest.mark.parametrize(
    "pattern, scans_per_patient",
    [
        ("patient{patient:03d}_frame{scan:02d}", 2),
        ("sub-A{patient}_ses-{scan}_T1w", 2),
        ("liver_{patient}_visit{scan}", 3),
        ("BraTS-GLI-{patient:05d}-{scan:03d}", 2),
        ("OAS2_{patient:04d}_MR{scan}", 2),
        ("{patient:04d}_2020010{scan}", 2),
        ("hippocampus_{patient:03d}", 1),
        ("case_{patient:05d}", 1),
        ("case_2021_{patient:03d}", 1),
        ("ADNI_baseline_{patient:03d}", 1),
    ],
)
def test_patients_are_inferred_from_case_names(pattern, scans_per_patient):
    names_per_patient = []
    for patient in range(1, 12):
        scans = range(1, scans_per_patient + 1)
        names_per_patient.append([pattern.format(patient=patient, scan=scan) for scan in scans])
    patients = PatientMap(name for names in names_per_patient for name in names)
    assert patients.count_patients(patients.cases) == 11
    assert all(patients.count_patients(names) == 1 for names in names_per_patient)
    assert patients.format_summary(names_per_patient[0]).startswith("11 patient(s), 1 with labels: ")


def test_ambiguous_names_with_too_few_patients_require_a_groups_table(tmp_path):
    names = [f"scan_{first}_{second}" for first in (1, 2) for second in range(5)]
    (issue,) = PatientMap(names).find_issues(names[:5], tmp_path)
    assert issue.fatal
    assert "groups.csv" in issue.fix
