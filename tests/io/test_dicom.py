"""Reading DICOM series: geometry, validation and pseudonymization."""

import gzip
import re

import nibabel
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from nnunet_wtext.benchmark.phantoms import generate_phantom
from nnunet_wtext.datasets.cases import find_cases
from nnunet_wtext.datasets.layout import Dataset
from nnunet_wtext.errors import DataError
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.io.write import write_scan
from tests.helpers import compute_foreground_dice, read_voxels, run_wtext, write_dicom_series

ROTATION = Rotation.from_euler("xz", [9, -14], degrees=True).as_matrix()


def make_phantom(seed=0):
    return generate_phantom(np.random.default_rng(seed), (20, 22, 24), 24)


def read_single_scan(directory):
    (case,) = find_cases(directory, 1, user_layout=True).cases
    return read_scan(case.images[0])


def read_decompressed_bytes(path):
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


@pytest.mark.parametrize("slice_step", [1.2, -1.2])
def test_predicted_mask_has_series_geometry_in_simpleitk_and_nibabel(trained, tmp_path, slice_step):
    image, reference = make_phantom()
    directory = tmp_path / "in" / "a"
    positions = write_dicom_series(directory, image, rotation=ROTATION, slice_offsets=slice_step * np.arange(20))
    if slice_step < 0:  # the reader sorts the slices along their normal
        reference = reference[::-1]
        positions = positions[::-1]
    series = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(directory))

    inputs = {"parent": directory.parent, "series": directory, "file": next(directory.iterdir())}
    for name, input_path in inputs.items():
        assert run_wtext("predict", "-m", trained("BCP"), "-i", input_path, "-o", tmp_path / name).exit_code == 0
        mask = sitk.ReadImage(tmp_path / name / "a.nii.gz")
        assert mask.IsSameImageGeometryAs(series, 1e-3, 1e-3)
        assert compute_foreground_dice(sitk.GetArrayFromImage(mask), reference) > 0.7

    corner_lps = nibabel.load(tmp_path / "parent" / "a.nii.gz").affine @ [23, 21, 19, 1] * [-1, -1, 1, 1]
    np.testing.assert_allclose(corner_lps[:3], positions[-1] + ROTATION @ [23 * 0.9, 21 * 1.1, 0], atol=1e-2)
    assert pd.read_csv(tmp_path / "parent" / "summary.csv")["series_uid"][0].startswith("1.2.826")


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"slice_offsets": np.delete(np.arange(21.0), 7)}, r"missing 1 slice\(s\), after its slice 7"),
        (
            {"slice_offsets": np.r_[np.arange(10.0), 9 + 2.5 * np.arange(1, 11)]},
            "uneven slice spacing, from 1 to 2.5 mm",
        ),
        ({"slice_offsets": np.arange(20) // 2}, "several slices at one position"),
    ],
)
def test_irregular_series_is_rejected_with_its_cause(tmp_path, arguments, message):
    write_dicom_series(tmp_path / "a", make_phantom()[0], **arguments)
    with pytest.raises(DataError, match=message):
        read_single_scan(tmp_path)


def test_pacs_import_omits_scouts_reports_and_patient_names(roots, tmp_path):
    export_directory = tmp_path / "export"
    mask_directory = tmp_path / "masks"
    mask_directory.mkdir()
    patient_names = {"QUILLFEATHER_ODALYS": "Quillfeather^Odalys", "p2": "Zzyzx^Bo", "p3": "Zzyzx^Bo"}
    for index, (directory_name, patient_name) in enumerate(patient_names.items()):
        study_directory = export_directory / directory_name / "study"
        image, mask = make_phantom(index)
        tags = {"name": patient_name, "id": f"id{len(patient_name)}", "modality": "CT"}
        write_dicom_series(study_directory, np.where(image < 100, image - 1100, image), **tags)
        scan = read_single_scan(export_directory / directory_name)
        write_dicom_series(study_directory, image[:2], series_number=1, type="ORIGINAL\\PRIMARY\\LOCALIZER", **tags)
        (study_directory / "report").write_bytes(bytes(128) + b"DICM" + patient_name.encode())
        if index < 2:
            write_scan(mask_directory / f"{directory_name}_seg.nii.gz", mask, scan.affine)
    write_dicom_series(export_directory / "p3" / "mri", make_phantom(5)[0], name="Zzyzx^Bo", id="id8")

    result = run_wtext(
        "import", "--images", export_directory, "--masks", mask_directory, "--id", 1, "--labels", "organ,lesion"
    )

    assert result.exit_code == 0, result.output
    assert "2 labelled, 1 unlabelled" in result.output
    for phrase in ("(a scout)", "report", "it is MR", "CT (from the DICOM headers)", "2 patient(s)"):
        assert phrase in result.output
    raw_directory = Dataset.find(1).raw
    np.testing.assert_array_equal(read_voxels(raw_directory / "labelsTr" / "p2_study.nii.gz"), make_phantom(1)[1])
    stored_texts = [f"{path} {read_decompressed_bytes(path)}" for path in raw_directory.rglob("*") if path.is_file()]
    name_pattern = re.compile("quillfeather|odalys|zzyzx", re.IGNORECASE)
    assert not [text[:200] for text in (result.output, *stored_texts) if name_pattern.search(text)]
