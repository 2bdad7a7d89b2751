"""Masks, pictures and DICOM series in the conventions of common tools are read as their users mean them."""

import io

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from scipy import ndimage

from nnunet_wtext.datasets.cases import Case, find_cases
from nnunet_wtext.datasets.dataset_json import get_declared_labels
from nnunet_wtext.datasets.label_table import write_labels_sidecar
from nnunet_wtext.datasets.layout import IMAGES_TR, IMAGES_UNLABELED
from nnunet_wtext.errors import DataError, WtextError
from nnunet_wtext.inference.array_geometry import convert_to_scan
from nnunet_wtext.inference.directory_labels import check_directory_labels
from nnunet_wtext.inference.outputs import REPLACED_DIRECTORY, CaseOutput
from nnunet_wtext.io.mask_source import SOURCE_KEY
from nnunet_wtext.io.masks import read_mask
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.io.write import compute_mask_checksum, write_scan
from nnunet_wtext.preprocessing.inspection import collect_issues, group_by_patient, inspect_case
from nnunet_wtext.preprocessing.label_inference import infer_labels
from tests.io.dicom_files import make_volume, write_slices

RADII = np.hypot(*(np.indices((96, 96)) - 44.0))
LABELS = np.uint8(RADII < 30) + np.uint8(RADII < 14)
BINARY = np.uint8(LABELS > 0)
RED = (255, 0, 0, 255)
GREEN = (0, 255, 0, 255)
BLACK = (0, 0, 0, 255)
TRANSPARENT = (0, 0, 0, 0)


def import_picture(directory, picture, names=(), ignore_value=None):
    """Return the labels that import reads from `picture`, and the label table."""
    picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    picture.save(path := directory / "mask.png")
    table = get_declared_labels(infer_labels([path], names, ignore_value))
    return read_mask(path, labels=table).voxels.squeeze(), table


def make_paletted(indices, colors):
    picture = Image.fromarray(indices)
    picture.putpalette(np.uint8(colors).tobytes())
    return picture


def write_prediction(path, labels, source_id):
    write_scan(path, labels[None], np.eye(4), checksum=compute_mask_checksum(labels), source_id=source_id)
    return path


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([255, 0, 0], [0, 1, 1]),
        ([255, 128, 0], [0, 2, 1]),
        ([255, 128, 128], [0, 1, 1]),
        ([(255, 255, 255), (0, 0, 0), (255, 0, 0)], [0, 1, 2]),
    ],
)
def test_white_background_round_trips(tmp_path, values, expected):
    pixels = np.uint8(values)[LABELS]
    labels, table = import_picture(tmp_path, pixels)
    np.testing.assert_array_equal(labels, np.uint8(expected)[LABELS])
    encoded = table.encode_mask(labels)
    np.testing.assert_array_equal(np.moveaxis(encoded, 0, -1) if pixels.ndim == 3 else encoded, pixels)
    write_scan(tmp_path / "labels.png", labels[None], np.eye(4))
    np.testing.assert_array_equal(read_mask(tmp_path / "labels.png", labels=table).voxels.squeeze(), labels)


def test_white_cells_between_black_membranes_are_foreground(tmp_path):
    cells = (np.indices((96, 96)) % 12 != 5).all(axis=0)
    np.testing.assert_array_equal(import_picture(tmp_path, 255 * np.uint8(cells))[0], cells)


def test_blurred_black_on_white_is_thresholded(tmp_path):
    pixels = ndimage.gaussian_filter(np.uint8([255, 0])[BINARY], 0.7)
    np.testing.assert_array_equal(import_picture(tmp_path, pixels)[0], pixels < 128)


@pytest.mark.parametrize("quality", [92, 95, 100])
@pytest.mark.parametrize(("values", "expected"), [([0, 255, 255], BINARY), ([0, 128, 255], LABELS)])
def test_jpeg_noise_is_no_class(tmp_path, quality, values, expected):
    buffer = io.BytesIO()
    Image.fromarray(np.uint8(values)[LABELS]).save(buffer, "JPEG", quality=quality)
    np.testing.assert_array_equal(import_picture(tmp_path, Image.open(buffer))[0], expected)


@pytest.mark.parametrize(
    ("colors", "expected"),
    [
        ([TRANSPARENT, BLACK, BLACK], BINARY),
        ([(255, 255, 255, 0), BLACK, BLACK], BINARY),
        ([TRANSPARENT, BLACK, RED], LABELS),
        ([BLACK, (0, 255, 0, 100), RED], LABELS),
        ([TRANSPARENT, GREEN, (255, 0, 0, 60)], LABELS),
    ],
)
def test_black_and_translucent_classes_are_kept(tmp_path, colors, expected):
    np.testing.assert_array_equal(import_picture(tmp_path, np.uint8(colors)[LABELS])[0], expected)


def test_transparent_palette_entry_is_background(tmp_path):
    picture = make_paletted(BINARY, [RED[:3]] * 2)
    picture.info["transparency"] = 0
    np.testing.assert_array_equal(import_picture(tmp_path, picture)[0], BINARY)


def test_shared_palette_gives_class_order_and_ignore_index(tmp_path):
    indices = LABELS.copy()
    indices[:4] = 255
    picture = make_paletted(indices, [(0, 0, 0), (128, 0, 0), (0, 128, 0), *[(224, 224, 192)] * 253])
    labels, table = import_picture(tmp_path, picture, ["disc", "cup"], ignore_value=255)
    np.testing.assert_array_equal(labels, np.minimum(indices, 3))
    assert table.by_name == {"background": 0, "disc": 1, "cup": 2, "ignore": 3}


def test_volumes_saved_as_1_and_as_255_are_one_class(tmp_path):
    paths = [tmp_path / f"{value}.nii" for value in (1, 255)]
    for path in paths:
        write_scan(path, int(path.stem) * np.stack([BINARY] * 2), np.eye(4))
    table = get_declared_labels(infer_labels(paths, []))
    for path in paths:
        np.testing.assert_array_equal(read_mask(path, labels=table).voxels[0, 0], BINARY)


def test_cmyk_jpeg_is_read_as_rgb(tmp_path):
    Image.new("RGB", (8, 8), (200, 30, 0)).convert("CMYK").save(tmp_path / "scan.jpg")
    np.testing.assert_allclose(read_scan(tmp_path / "scan.jpg").voxels[:, 0, 0, 0], [200, 30, 0], atol=2)


@pytest.mark.parametrize(("patient_ids", "shift"), [("AB", 1), ("AB", 101), ("AA", 0)])
def test_series_with_constant_uid_are_kept_apart(tmp_path, patient_ids, shift):
    for index, patient_id in enumerate(patient_ids):
        offsets = 2 * np.arange(6) + index * shift
        write_slices(tmp_path / f"p{index}", make_volume(index), offsets=offsets, PatientID=patient_id)
    volumes = [read_scan(case.images[0]).voxels[0] for case in find_cases(tmp_path, 1, user_layout=True).cases]
    np.testing.assert_array_equal(volumes, [make_volume(0), make_volume(1)])


def test_slices_with_one_series_uid_each_are_one_volume(tmp_path):
    for index, plane in enumerate(make_volume()):
        write_slices(tmp_path, plane[None], offsets=[2 * index], name=f"{index}.dcm", SeriesInstanceUID=f"1.2.{index}")
    (case,) = find_cases(tmp_path, 1, user_layout=True).cases
    np.testing.assert_array_equal(read_scan(case.images[0]).voxels[0], make_volume())


@pytest.mark.parametrize("labeled_minimum", [-1000, 0])
def test_new_unlabeled_scan_of_other_modality_is_refused(tmp_path, labeled_minimum):
    dataset_json = {"channel_names": {"0": "image"}, "labels": {"background": 0, "organ": 1}}
    minima = {"labeled": labeled_minimum, "same": labeled_minimum, "other": -1000 - labeled_minimum}
    inspections = []
    for seed, (name, minimum) in enumerate(minima.items()):
        write_scan(path := tmp_path / f"{name}.nii", make_volume(seed).astype(np.int16) + minimum, np.eye(4))
        subset = IMAGES_TR if name == "labeled" else IMAGES_UNLABELED
        inspections.append(inspect_case(subset, Case(name, (path,)), dataset_json, lambda *_: None))
    issues = collect_issues(inspections, group_by_patient(inspections, []), dataset_json, tmp_path / "dataset.json")
    assert [issue.path.stem for issue in issues if issue.fatal and "Hounsfield" in issue.problem] == ["other"]


def test_mask_of_earlier_scan_at_same_path_is_archived(tmp_path):
    path = write_prediction(tmp_path / "a.png", LABELS, "0123-aaaa")
    output = CaseOutput(path, overwrite=False, source_id="0123")
    output.mark_stale()
    output.claim_files({SOURCE_KEY: "0123-bbbb"})
    output.write_files(lambda stem, ending: write_prediction(stem.with_suffix(ending), BINARY, "0123-bbbb"))
    np.testing.assert_array_equal(read_scan(path).voxels.squeeze(), BINARY)
    np.testing.assert_array_equal(read_scan(tmp_path / REPLACED_DIRECTORY / "aaaa/a.png").voxels.squeeze(), LABELS)


def test_directory_refuses_model_with_other_classes_while_masks_remain(tmp_path):
    liver_json, spleen_json = ({"labels": {"background": 0, name: 1}} for name in ("liver", "spleen"))
    write_labels_sidecar(tmp_path, liver_json)
    paths = [write_prediction(tmp_path / name, BINARY, "0123-aaaa") for name in ("a.png", "b.png")]
    check_directory_labels(tmp_path, liver_json, [])
    check_directory_labels(tmp_path, spleen_json, paths)
    with pytest.raises(DataError, match=r"liver.*spleen.*: b\.png"):
        check_directory_labels(tmp_path, spleen_json, paths[:1])


def test_image_without_affine_has_header_spacing_and_empty_image_is_refused(tmp_path):
    image = nibabel.Nifti1Image(make_volume(), None)
    image.header.set_zooms((1, 2, 3))
    np.testing.assert_array_equal(convert_to_scan(tmp_path, image, None, None, np.eye(3)).spacing, [3, 2, 1])
    with pytest.raises(WtextError, match="non-empty"):
        convert_to_scan(tmp_path, sitk.Image(), None, None, np.eye(3))
