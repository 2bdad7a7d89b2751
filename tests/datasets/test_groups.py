import pytest

from nnunet_wtext.datasets.groups import read_groups, write_groups
from nnunet_wtext.datasets.patients import PatientMap
from nnunet_wtext.errors import DataError


@pytest.mark.parametrize(
    "text",
    [
        "case,patient\na,é\nb,é\nc,2\n",
        "\ufeffCase;Patient\r\na;é\r\n;\r\nb;É\r\nc;2\r\n",
        "Cohort\n\nPatient ID\tnote\tCase ID\né\tx, y\ta.nii.gz\né \t\t B\n2\t\tc\n",
        'sep=,\n"case", "patient"\n"a", "é"\nb, é\nc,2',
        "group,case,participant_id\npre,a,é\npost,b,é\npre,c,2\n",
    ],
)
def test_csv_dialects_give_the_same_patient_ids(tmp_path, text):
    table_path = tmp_path / "table.csv"
    table_path.write_bytes(text.encode())
    cases = ["a", "b", "c"]
    patients = PatientMap(cases, [table_path])
    assert [patients.get_patient_id(case) for case in cases] == ["é", "é", "2"]


@pytest.mark.parametrize(
    "text, expected_message",
    [
        ("a,1\nb,1\n", "no columns"),
        ("case,group\na,pre\n", "it has 'case', 'group'"),
        ("case,subject,animal\na,1,2\n", "several columns"),
        ("case,patient\na,1\na,2\n", "line 3"),
        ("case,patient\na,\n", "line 2"),
    ],
)
def test_ambiguous_table_is_rejected(tmp_path, text, expected_message):
    table_path = tmp_path / "table.csv"
    table_path.write_text(text)
    with pytest.raises(DataError, match=expected_message):
        PatientMap(["a", "b"], [table_path])


def test_written_table_escapes_formulas_and_round_trips(tmp_path):
    source_path = tmp_path / "source.csv"
    output_path = tmp_path / "output.csv"
    source_path.write_text("case,patient\n-a,=SUM(1)\n")
    write_groups(output_path, read_groups([source_path]))
    assert output_path.read_text() == "case,patient\n'-a,'=SUM(1)\n"
    patients = PatientMap(["-a"], [output_path])
    assert patients.get_patient_id("-a") == "=sum(1)"
