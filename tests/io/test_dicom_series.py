"""Which files form a DICOM series, what it is named, and which patient it belongs to."""

import hashlib
import unicodedata

import numpy as np
import pytest
from pydicom import uid

from nnunet_wtext.datasets.cases import find_case, find_cases
from nnunet_wtext.datasets.pairing import match_masks_to_cases
from nnunet_wtext.errors import DataError
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.io.write import compute_mask_checksum, write_scan
from tests.io.dicom_files import CORONAL, make_volume, write_enhanced, write_instance, write_slices

EMPTY_UIDS = {"SeriesInstanceUID": "", "StudyInstanceUID": "", "SOPInstanceUID": "0"}


def read_volumes(directory):
    cases = find_cases(directory, 1, user_layout=True).cases
    return {case.name: read_scan(case.images[0]).voxels[0].tolist() for case in cases}


def find_single_series(directory):
    (case,) = find_cases(directory, 1, user_layout=True).cases
    return case.images[0]


def make_code(text):
    return "anon" + str(int(hashlib.sha256(text.encode()).hexdigest(), 16))[-9:]


@pytest.mark.parametrize(
    "shared_tags, second_directory, second_tags",
    [
        (EMPTY_UIDS, "b", {}),
        (EMPTY_UIDS, "a", {"SeriesNumber": 3}),
        (EMPTY_UIDS, "a", {"SeriesDescription": "venous"}),
        (EMPTY_UIDS, "a", {"ImageOrientationPatient": [0, 1, 0, -1, 0, 0]}),
        ({"SeriesInstanceUID": "0"}, "b", {}),
        ({"SOPInstanceUID": "1.2.3.4.5"}, "b", {"PatientID": "P2"}),
    ],
)
def test_series_without_distinct_uids_are_kept_apart(tmp_path, shared_tags, second_directory, second_tags):
    write_slices(tmp_path / "a", make_volume(0), **shared_tags)
    write_slices(tmp_path / second_directory, make_volume(1), name="X{}", **shared_tags, **second_tags)
    assert list(read_volumes(tmp_path).values()) == [make_volume(0).tolist(), make_volume(1).tolist()]


def test_copy_of_a_series_and_screen_captures_are_skipped_and_named(tmp_path):
    write_slices(tmp_path / "a", make_volume())
    write_slices(tmp_path / "copy", make_volume())
    capture_tags = {"SOPClassUID": uid.SecondaryCaptureImageStorage}
    write_instance(tmp_path / "a" / "dose", make_volume(1)[0], **capture_tags)
    capture_tags |= {"SeriesInstanceUID": "1.2.3.9", "SeriesNumber": 401}
    write_slices(tmp_path / "summary", make_volume(2), offsets=[0] * 6, ImageOrientationPatient=CORONAL, **capture_tags)
    write_instance(tmp_path / "summary" / "text", make_volume(3)[0], **capture_tags)

    (warning,) = find_cases(tmp_path, 1, user_layout=True).warnings

    assert read_volumes(tmp_path) == {"a": make_volume().tolist()}
    for phrase in ("a/dose (a screen capture)", "copy/IM000", "3 more (a duplicate)", "series 401 (a screen capture)"):
        assert phrase in warning.problem


def test_scans_in_one_file_each_are_named_and_paired_by_file(tmp_path):
    for index in range(3):
        tags = {"PatientID": f"P{index}", "SeriesInstanceUID": f"1.2.3.{index}"}
        write_enhanced(tmp_path / f"case{index}.dcm", make_volume(index), **tags)
    (tmp_path / "case3.dcm").touch()

    cases = match_masks_to_cases(
        find_cases(tmp_path, 1, user_layout=True).cases, [tmp_path / "case1_seg.nii"], tmp_path
    )

    assert [(case.name, bool(case.mask)) for case in cases] == [(f"case{index}", index == 1) for index in range(4)]
    np.testing.assert_array_equal(read_scan(find_case(tmp_path / "case2.dcm", 1).images[0]).voxels[0], make_volume(2))
    with pytest.raises(DataError, match=r"empty or damaged file: case3\.dcm"):
        read_scan(cases[3].images[0])


@pytest.mark.parametrize("mask_name", ["study_series5.nii", "study/IM5.nii"])
def test_files_of_one_study_are_named_by_series_number_and_paired_by_either_name(tmp_path, mask_name):
    for number in (4, 5):
        tags = {"SeriesNumber": number, "SeriesInstanceUID": f"1.2.3.{number}"}
        write_enhanced(tmp_path / "study" / f"IM{number}", make_volume(number), **tags)
    cases = match_masks_to_cases(find_cases(tmp_path, 1, user_layout=True).cases, [tmp_path / mask_name], tmp_path)
    assert [(case.name, bool(case.mask)) for case in cases] == [("study_series4", False), ("study_series5", True)]


def test_enhanced_files_that_each_hold_the_volume_are_separate_scans(tmp_path):
    for index in range(2):
        write_enhanced(tmp_path / "a" / f"{index}.dcm", make_volume(index))
    assert read_volumes(tmp_path) == {"a_0": make_volume(0).tolist(), "a_1": make_volume(1).tolist()}


def test_radiographs_of_one_series_are_separate_scans(tmp_path):
    for view, pixels in zip(("lateral", "pa"), make_volume(), strict=False):
        write_instance(tmp_path / f"{view}.dcm", pixels, Modality="DX", ImagerPixelSpacing=[0.1, 0.1])
    assert read_volumes(tmp_path) == {"lateral": make_volume()[:1].tolist(), "pa": make_volume()[1:2].tolist()}


def test_file_given_directly_selects_its_series(tmp_path):
    write_slices(tmp_path, make_volume())
    (tmp_path / "copy").write_bytes((tmp_path / "IM002").read_bytes())
    write_slices(tmp_path, make_volume(1)[:2], name="short{}", SeriesInstanceUID="1.2.3.5", SeriesNumber=5)
    write_slices(tmp_path, make_volume(2)[:1], name="scout", ImageType=["LOCALIZER"])

    assert read_scan(find_case(tmp_path / "copy", 1).images[0]).voxels[0].tolist() == make_volume().tolist()
    assert read_scan(find_case(tmp_path / "short1", 1).images[0]).voxels[0].tolist() == make_volume(1)[:2].tolist()
    with pytest.raises(DataError, match="is not a slice of a scan"):
        find_case(tmp_path / "scout", 1)


@pytest.mark.parametrize(
    "patient_id, hashed_text, is_evidence",
    [
        ("4711", "4711", True),
        ("M\u00fc1", "M?1", True),  # the Latin-1 byte is not UTF-8
        ("JSMITH", "1.2.3", True),
        ("ANONYMOUS", "1.2.3", False),
        ("", "1.2.3", False),
        ("000000", "000000", False),
    ],
)
def test_patient_code_is_stable_and_placeholders_are_no_evidence(tmp_path, patient_id, hashed_text, is_evidence):
    tags = {"SpecificCharacterSet": "ISO_IR 100", "PatientID": patient_id, "PatientName": "Smith^Anna"}
    write_slices(tmp_path / "Smith_Anna", make_volume(), **tags)

    series = find_single_series(tmp_path)

    assert series.patient_id == make_code(hashed_text)
    assert series.name == f"{make_code(hashed_text)}-{make_code('Smith_Anna')[4:8]}.dcm"
    assert bool(series.patient_evidence.patient_id) == is_evidence
    assert series.patient_evidence.study == make_code("1.2.3")


@pytest.mark.parametrize(
    "directory_name",
    [
        "M\u00fcller",
        unicodedata.normalize("NFD", "M\u00fcller"),
        "MUELLER_CT",
        "muller2021",
        "M\udcfcller",
        "BoM\u00fcller",
    ],
)
def test_each_spelling_of_a_name_is_pseudonymized(tmp_path, directory_name):
    write_slices(
        tmp_path / directory_name, make_volume(), SpecificCharacterSet="ISO_IR 100", PatientName="M\u00fcller^Bo"
    )
    assert find_single_series(tmp_path).name.startswith(make_code("P1"))


def test_predicted_masks_are_not_scans_unless_they_are_a_further_channel(tmp_path):
    mask = (make_volume() > 500).astype(np.uint8)
    write_scan(tmp_path / "a_0000.nii.gz", make_volume(), np.eye(4))
    for name in ("a.nii.gz", "a_0001.nii.gz", "b.nii.gz"):
        write_scan(tmp_path / name, mask, np.eye(4), checksum=compute_mask_checksum(mask))

    for num_channels in (1, 2):
        (case,), (warning,) = find_cases(tmp_path, num_channels, user_layout=True)
        assert [path.name for path in case.images] == ["a_0000.nii.gz", "a_0001.nii.gz"][:num_channels]
        assert "b.nii.gz" in warning.problem
        assert find_case(tmp_path / "a_0000.nii.gz", num_channels) == case
    with pytest.raises(DataError, match="is a mask that wtext predicted"):
        find_case(tmp_path / "b.nii.gz", 1)
