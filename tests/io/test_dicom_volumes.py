"""The voxels and positions that DICOM frames give, and the causes for which they are refused."""

import locale

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid
from scipy.spatial.transform import Rotation

from nnunet_wtext.datasets.cases import find_case, find_cases, read_images
from nnunet_wtext.errors import DataError
from nnunet_wtext.io.grid_alignment import align_to_reference_grid
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.io.reader_geometry import ReaderGeometry, write_mask
from nnunet_wtext.io.scan import LPS_TO_RAS
from tests.io.dicom_files import (
    AXIAL,
    CORONAL,
    format_decimals,
    make_item,
    make_volume,
    write_enhanced,
    write_instance,
    write_slices,
)

NAMES = [
    ("ISO_IR 100", "Mu\u00f1oz^Jos\u00e9"),
    ("ISO_IR 144", "\u0418\u0432\u0430\u043d\u043e\u0432"),
    ("GB18030", "\u674e\u534e"),
    ("ISO_IR 192", "\u738b^\u660e"),
    (["", "ISO 2022 IR 87"], "\u5c71\u7530^\u592a\u90ce"),
]
SYNTAXES = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.RLELossless]


def read_single_scan(directory):
    (case,) = find_cases(directory, 1, user_layout=True).cases
    return read_scan(case.images[0])


def write_scan_mask(path, scan):
    """Write a mask for `scan` as prediction does, and return it."""
    image, properties = ReaderGeometry("SimpleITKIOWithReorient").convert_scans([scan])
    write_mask(path, (image[0] > 500).astype(np.uint8), properties)
    return (scan.voxels > 500).astype(np.uint8)


@pytest.mark.parametrize("seed", range(40))
def test_any_encoding_of_a_volume_gives_its_voxels_at_their_positions(tmp_path, seed):
    rng = np.random.default_rng(seed)
    stored = make_volume(seed, rng.integers(5, 10, 3))
    slice_count = len(stored)
    slopes = rng.choice([0.5, 1, 3], slice_count) if rng.random() < 0.5 else np.ones(slice_count)
    intercepts = rng.choice([-1024, 0, 0.25], slice_count if rng.random() < 0.5 else 1) * np.ones(slice_count)
    rotation = Rotation.random(rng=rng).as_matrix()
    spacing = rng.uniform([0.3, 0.3, 0.6], [2, 2, 5]).round(3)
    tilt = np.radians(rng.choice([0, 0, 12, -28]))
    matrix = rotation @ np.array([[1, 0, 0], [0, 1, np.tan(tilt)], [0, 0, 1]]) * spacing
    affine = nibabel.affines.from_matvec(matrix, rng.uniform(-200, 200, 3))
    decimals = rng.choice([1, 2, 5])

    frames = []
    for index, pixels in enumerate(stored):
        frame_tags = {
            "ImagePositionPatient": format_decimals((affine @ [0, 0, index, 1])[:3], decimals),
            "ImageOrientationPatient": format_decimals(rotation[:, :2].T.ravel()),
            "PixelSpacing": format_decimals(spacing[1::-1]),
            "RescaleSlope": slopes[index],
            "RescaleIntercept": intercepts[index],
        }
        frames.append((pixels, frame_tags))
    stray = rng.choice(["", "a duplicate", "a scout", "not a slice of the stack"])
    if stray:
        pixels, frame_tags = frames[rng.integers(slice_count)]
        if stray != "a duplicate":
            frame_tags = frame_tags | {"ImageOrientationPatient": CORONAL}
        frames.append((pixels, frame_tags | ({"FrameType": ["LOCALIZER"]} if stray == "a scout" else {})))
    frames = [frames[index] for index in rng.permutation(len(frames))]

    character_set, name = NAMES[seed % len(NAMES)]
    directory = tmp_path / "in" / name.replace("^", "")
    tags = {"SpecificCharacterSet": character_set, "PatientName": name, "syntax": SYNTAXES[rng.integers(4)]}
    enhanced_file_count = seed % 3
    for part in range(enhanced_file_count):
        planes, frame_tags = zip(*frames[part::enhanced_file_count], strict=True)
        write_enhanced(directory / f"{part}.dcm", np.stack(planes), frame_tags, **tags)
    for index, (pixels, frame_tags) in enumerate([] if enhanced_file_count else frames):
        image_type = frame_tags.get("FrameType", ["ORIGINAL"])
        write_instance(directory / f"IM{index}", pixels, ImageType=image_type, **frame_tags, **tags)

    (case,), warnings = find_cases(tmp_path / "in", 1, user_layout=True)
    scan = read_scan(case.images[0])
    expected_mask = write_scan_mask(tmp_path / "mask.nii.gz", scan)

    np.testing.assert_array_equal(scan.voxels[0], stored * slopes[:, None, None] + intercepts[:, None, None])
    mask = nibabel.load(tmp_path / "mask.nii.gz")
    np.testing.assert_array_equal(mask.get_fdata().T, expected_mask[0])
    tolerance = 1e-3 + 3 * 10.0**-decimals
    np.testing.assert_allclose(LPS_TO_RAS @ mask.affine @ scan.corners, affine @ scan.corners, rtol=0, atol=tolerance)
    assert case.name.isascii() and case.name.startswith("anon")
    assert [f"({stray})" in warning.problem for warning in warnings] == ([True] if stray else [])


@pytest.mark.parametrize("mask_name", ["predicted.nii.gz", "predicted.nrrd", "drawn.nii.gz"])
def test_mask_of_tilted_series_aligns_with_its_slices(tmp_path, mask_name):
    orientation = format_decimals([1, 0, 0, 0, np.cos(0.4), -np.sin(0.4)])
    paths = write_slices(tmp_path / "a", make_volume(shape=(12, 5, 7)), ImageOrientationPatient=orientation)
    scan = read_single_scan(tmp_path)
    expected = write_scan_mask(tmp_path / mask_name, scan)
    if mask_name == "drawn.nii.gz":
        sitk.WriteImage(sitk.ReadImage(paths) > 500, tmp_path / mask_name)

    mask = read_scan(tmp_path / mask_name)

    np.testing.assert_array_equal(align_to_reference_grid(mask, scan).voxels, expected)
    np.testing.assert_allclose(scan.spacing, [2 * np.cos(0.4), 1, 1], atol=1e-5)
    if mask_name == "predicted.nrrd":
        np.testing.assert_allclose(mask.affine @ [0, 0, 11, 1], [0, 0, 22, 1], atol=1e-5)


@pytest.mark.parametrize(
    "tags, expected_step",
    [
        ({"SliceThickness": 0.3}, 0.3),
        ({"SliceThickness": 1, "SpacingBetweenSlices": 0.4}, 0.4),
        ({"SliceLocationVector": [5, 7, 9, 11, 13, 15]}, 2),
        ({"SpacingBetweenSlices": -4, "Modality": "NM", "ImageType": ["ORIGINAL", "PRIMARY", "RECON TOMO"]}, -4),
        (
            {
                "PerFrameFunctionalGroupsSequence": [
                    make_item(ImagePositionPatient=[0, 0, -0.5 * index], ImageOrientationPatient=AXIAL)
                    for index in range(6)
                ]
            },
            -0.5,
        ),
    ],
)
def test_legacy_multiframe_file_has_its_stated_slice_spacing(tmp_path, tags, expected_step):
    write_instance(tmp_path / "a.dcm", make_volume(), PixelSpacing=[0.2, 0.1], **tags)

    scan = read_scan(tmp_path / "a.dcm")

    np.testing.assert_allclose(scan.spacing, [abs(expected_step), 0.2, 0.1])
    np.testing.assert_array_equal(scan.voxels[0], make_volume()[:: int(np.sign(expected_step))])


@pytest.mark.parametrize(
    "tags, message",
    [
        ({}, "neither positions nor a slice spacing for its 6 frames"),
        ({"Modality": "US", "FrameTime": 33}, "is a time series of 6 frames"),
        ({"Modality": "NM", "SliceThickness": 4, "ImageType": ["ORIGINAL", "PRIMARY", "TOMO"]}, "6 projections"),
    ],
)
def test_legacy_multiframe_file_that_is_no_volume_is_refused(tmp_path, tags, message):
    write_instance(tmp_path / "a.dcm", make_volume(), **tags)
    with pytest.raises(DataError, match=message):
        read_scan(tmp_path / "a.dcm")


def test_repeated_positions_are_refused_with_their_dimension(tmp_path):
    frame_tags = [
        {"ImagePositionPatient": [0, 0, index % 2], "TemporalPositionIndex": index // 2} for index in range(6)
    ]
    write_enhanced(tmp_path / "cine" / "a.dcm", make_volume(), frame_tags)
    for echo in (1, 2):
        write_slices(tmp_path / "echoes", make_volume(echo), name=f"{echo}_{{}}.dcm", EchoTime=echo)

    for name, cause in {"cine": "3 time frames", "echoes": "2 echoes"}.items():
        with pytest.raises(DataError, match=f"several slices at one position: {cause}\n"):
            read_single_scan(tmp_path / name)
    (case,) = find_cases(tmp_path / "cine", 1, user_layout=True).cases
    assert len(case.images[0].frames) == 6


def test_mosaic_is_refused_by_name(tmp_path):
    write_slices(tmp_path, make_volume()[:1], ImageType=["ORIGINAL", "PRIMARY", "M", "MOSAIC"])
    with pytest.raises(DataError, match="is a mosaic"):
        read_single_scan(tmp_path)


@pytest.mark.parametrize("step", [0.1, 0.2, 0.625, 3])
@pytest.mark.parametrize("missing_index", [1, 5, 10])
def test_rounded_positions_do_not_hide_a_missing_slice(tmp_path, step, missing_index):
    offsets = np.delete((step * np.arange(12)).round(1), missing_index)
    write_slices(tmp_path, make_volume(shape=(11, 2, 2)), offsets=offsets)
    with pytest.raises(DataError, match=rf"missing 1 slice\(s\), after its slice {missing_index}\n"):
        read_single_scan(tmp_path)


@pytest.mark.parametrize("name", ["IM{:03d}", "{}.dcm", "1.2.840.{}"])
@pytest.mark.parametrize("length", [0, 100, 200, 400, -10])
def test_empty_or_truncated_last_slice_is_an_error(tmp_path, name, length):
    paths = write_slices(tmp_path / "a", make_volume(), name=name)
    paths[-1].write_bytes(paths[-1].read_bytes()[:length])
    with pytest.raises(DataError, match=rf"damaged file: {paths[-1].name}|{paths[-1].name}, that is truncated"):
        read_single_scan(tmp_path)


def test_ultrasound_has_the_spacing_of_its_image_region(tmp_path):
    def make_region(units, delta, width):
        return make_item(
            PhysicalUnitsXDirection=units,
            PhysicalUnitsYDirection=3,
            PhysicalDeltaX=delta,
            PhysicalDeltaY=2 * delta,
            RegionLocationMaxX1=width,
            RegionLocationMaxY1=4,
        )

    regions = [make_region(4, 0.5, 6), make_region(3, 0.1, 1), make_region(3, 0.026, 5)]
    gray = (make_volume()[0] // 4).astype(np.uint8)
    tags = {"SOPClassUID": uid.UltrasoundImageStorage, "Modality": "US", "SequenceOfUltrasoundRegions": regions}
    write_instance(tmp_path / "a.dcm", np.stack([gray] * 3, -1), photometric="RGB", **tags)
    sitk.WriteImage(sitk.GetImageFromArray(gray[None] // 200), tmp_path / "mask.nii.gz")

    (scan,) = read_images(find_case(tmp_path / "a.dcm", 1), 1)

    np.testing.assert_allclose(scan.spacing[1:], [0.52, 0.26])
    np.testing.assert_array_equal(scan.voxels[0, 0], gray)
    mask = align_to_reference_grid(read_scan(tmp_path / "mask.nii.gz"), scan)
    np.testing.assert_array_equal(mask.affine, scan.affine)


@pytest.mark.parametrize("compressor", ["JPEG", "JPEG2000"])
def test_compressed_slices_are_decoded_and_rescaled_once_and_keep_the_locale(tmp_path, compressor):
    expected_locale = locale.setlocale(locale.LC_ALL)
    volume = make_volume(shape=(4, 40, 40))
    for path, pixels in zip(
        write_slices(tmp_path / "a", volume, RescaleSlope=2, RescaleIntercept=-9), volume, strict=True
    ):
        sitk.WriteImage(sitk.GetImageFromArray(pixels), tmp_path / "compressed.dcm", True, compressor=compressor)
        compressed = pydicom.dcmread(tmp_path / "compressed.dcm")
        assert compressed.file_meta.TransferSyntaxUID.is_compressed
        dataset = pydicom.dcmread(path)
        dataset.file_meta = compressed.file_meta
        dataset["PixelData"] = compressed["PixelData"]
        dataset.save_as(path)
    (tmp_path / "compressed.dcm").unlink()

    np.testing.assert_array_equal(read_single_scan(tmp_path).voxels[0], 2 * volume.astype(int) - 9)
    assert locale.setlocale(locale.LC_ALL) == expected_locale


def test_monochrome1_is_inverted_as_in_simpleitk(tmp_path):
    tags = {"RescaleSlope": 2, "RescaleIntercept": -5}
    write_instance(tmp_path / "a.dcm", make_volume()[0], photometric="MONOCHROME1", bits=12, **tags)
    expected = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "a.dcm"))
    np.testing.assert_array_equal(read_scan(tmp_path / "a.dcm").voxels[0], expected)
