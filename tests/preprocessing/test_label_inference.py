"""Classes are decided over the whole set of masks, and matched between datasets and models."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from nnunet_wtext.datasets.dataset_json import get_declared_labels, read_dataset_json
from nnunet_wtext.datasets.label_table import get_class_names, match_model_labels, translate_prediction
from nnunet_wtext.errors import DataError, WtextError
from nnunet_wtext.evaluation.folders import evaluate, evaluate_directories
from nnunet_wtext.io.masks import read_mask
from nnunet_wtext.preprocessing.importer import import_folders, import_task
from nnunet_wtext.preprocessing.label_inference import infer_labels
from nnunet_wtext.utils import files
from tests.helpers import make_task, read_voxels, save_nifti


def save_pictures(directory, arrays, ending=".png"):
    directory.mkdir(exist_ok=True)
    paths = [directory / f"case{index}{ending}" for index in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        Image.fromarray(np.uint8(array)).save(path)
    return paths


def read_labels(path, entries):
    return read_mask(path, labels=get_declared_labels(entries)).voxels[0].squeeze()


def make_discs(size=96):
    """Return labels with the discs 1 and 2, which touch each other."""
    rows, columns = np.indices((size, size)) / size
    labels = np.uint8(np.hypot(rows - 0.4, columns - 0.35) < 0.25)
    labels[np.hypot(rows - 0.55, columns - 0.65) < 0.2] = 2
    return labels


def resize_picture(array, size, method):
    return np.array(Image.fromarray(np.uint8(array)).resize((size, size), method))


def test_mask_with_only_255_keeps_its_class(tmp_path):
    labels = make_discs()
    paths = save_pictures(tmp_path / "masks", [np.array([0, 0, 255])[labels], np.array([0, 128, 255])[labels]])
    entries = infer_labels(paths, ["disc", "cup"])
    assert entries == {"labels": {"background": 0, "disc": 1, "cup": 2}, "label_table": {"128": 1, "255": 2}}
    assert get_class_names(entries) == {128: "disc", 255: "cup", 1: "disc", 2: "cup"}
    np.testing.assert_array_equal(read_labels(paths[0], entries), 2 * (labels == 2))
    save_pictures(tmp_path / "predicted", [np.array([0, 128, 255])[labels]] * 2)
    scores = evaluate(tmp_path / "masks", tmp_path / "predicted")
    assert list(zip(scores["label"], scores["dice"], strict=True)) == [(128, 0), (255, 1), (128, 1), (255, 1)]


def test_binary_pictures_saved_as_1_and_as_255_are_one_class(tmp_path):
    foreground = make_discs() > 0
    paths = save_pictures(tmp_path, [foreground, 255 * foreground])
    entries = infer_labels(paths, [])
    assert entries["labels"] == {"background": 0, "foreground": 1}
    for path in paths:
        np.testing.assert_array_equal(read_labels(path, entries), foreground)


@pytest.mark.parametrize(("method", "size"), [("BILINEAR", 61), ("BOX", 48), ("LANCZOS", 70), ("BICUBIC", 250)])
@pytest.mark.parametrize("values", [[0, 255, 255], [0, 128, 255], [(0, 0, 0), (255, 0, 0), (0, 255, 0)]])
def test_interpolated_masks_have_their_original_classes(tmp_path, method, size, values):
    values = np.array(values)
    paths = save_pictures(tmp_path, [resize_picture(values[make_discs()], size, Image.Resampling[method])])
    entries = infer_labels(paths, [])
    assert len(entries["labels"]) == len(np.unique(values, axis=0))
    expected = values[resize_picture(make_discs(), size, Image.Resampling.NEAREST)]
    actual = get_declared_labels(entries).encode_mask(read_labels(paths[0], entries))
    actual = np.moveaxis(actual, 0, -1) if values.ndim == 2 else actual
    assert np.mean(actual == expected) > 0.975


def test_interpolated_vessels_and_volumes_are_thresholded_at_half(tmp_path):
    vessels = 255 * (np.random.default_rng(0).random((96, 1)) + np.eye(96) > 0.85)
    picture = resize_picture(vessels, 110, Image.Resampling.BILINEAR)
    picture[0, 0] = 255
    volume = ndimage.gaussian_filter(255.0 * np.pad(np.ones((12, 12, 12)), 4), 0.8).round().astype(np.uint8)
    save_nifti(tmp_path / "volume.nii.gz", volume)
    for path, array in ((save_pictures(tmp_path, [picture])[0], picture), (tmp_path / "volume.nii.gz", volume)):
        np.testing.assert_array_equal(read_labels(path, infer_labels([path], [])), array > 127)


@pytest.mark.parametrize("spacing", [1, 2])
def test_thin_classes_are_not_taken_for_interpolation(tmp_path, spacing):
    values = [1, 2, 3, 4, 5, 6] if spacing == 1 else [50, 100, 150, 200]
    mask = np.zeros((32, 32))
    mask[20:, :] = 255
    mask[2 : 2 + spacing * len(values) : spacing] = np.array(values)[:, None]
    assert len(infer_labels(save_pictures(tmp_path, [mask]), [])["labels"]) == len(values) + 2


def test_white_and_transparent_backgrounds_are_no_class(tmp_path):
    for index, background in enumerate([(255, 255, 255, 255), (255, 255, 255, 0)]):
        colors = np.array([background, (0, 0, 255, 255), (255, 0, 0, 255)])
        paths = save_pictures(tmp_path / str(index), [colors[make_discs()]])
        np.testing.assert_array_equal(read_labels(paths[0], infer_labels(paths, [])), make_discs())


@pytest.mark.parametrize(
    ("grays", "expected"), [([2, 0, 1], [2, 0, 1]), ([255, 0, 0], [0, 1, 1]), ([0] * 3, [0, 1, 2])]
)
def test_palette_counts_by_its_colors_unless_it_is_blank(tmp_path, grays, expected):
    picture = Image.fromarray(make_discs())
    picture.putpalette(np.repeat(grays, 3).tolist())
    picture.save(path := tmp_path / "mask.png")
    np.testing.assert_array_equal(read_labels(path, infer_labels([path], [])), np.array(expected)[make_discs()])


def test_atlas_of_thin_parcels_keeps_its_classes(tmp_path):
    atlas = np.zeros((100, 8, 8), np.uint8)
    atlas[:96] = np.arange(1, 97)[:, None, None]
    atlas[96:] = 200
    assert len(infer_labels([save_nifti(tmp_path / "atlas.nii.gz", atlas)], [])["labels"]) == 98


def test_jpeg_error_names_the_jpeg(tmp_path):
    mask = 255 * (make_discs() > 0)
    paths = save_pictures(tmp_path / "a", [mask]) + save_pictures(tmp_path / "b", [mask], ".jpg")
    with pytest.raises(DataError, match="is a JPEG") as error:
        infer_labels(paths, [])
    assert [issue.path for issue in error.value.findings] == paths[1:]


@pytest.mark.parametrize(("ignore_value", "message"), [(0, "background"), ("red", "integer"), (7, "#ff0000")])
def test_invalid_ignore_value_is_refused(tmp_path, ignore_value, message):
    paths = save_pictures(tmp_path, [np.array([(0, 0, 0), (255, 0, 0), (0, 0, 255)])[make_discs()]])
    with pytest.raises(WtextError, match=message):
        infer_labels(paths, [], ignore_value)


def test_ignore_label_that_equals_a_class_value_is_read_by_directory(roots, tmp_path):
    labels = make_discs(24)
    save_pictures(tmp_path / "scans", [labels * 40, labels * 50])
    save_pictures(tmp_path / "masks", [np.array([0, 2, 3])[labels], np.array([0, 2, 255])[labels]])
    dataset = import_folders(tmp_path / "scans", tmp_path / "masks", 1, ignore_value=255).dataset
    entries = read_dataset_json(dataset.raw / "dataset.json")
    for name, expected in (("case0.png", [0, 2, 1]), ("case1.png", [0, 2, 3])):
        for directory in (tmp_path / "masks", dataset.raw / "labelsTr"):
            np.testing.assert_array_equal(read_labels(directory / name, entries), np.array(expected)[labels])


def test_decathlon_task_may_have_any_label_values(roots, tmp_path):
    labels = np.repeat(make_discs(12)[None], 6, axis=0)
    task = make_task(tmp_path / "Task", {"a": (labels * np.float32(9), np.uint16([0, 500, 9])[labels])})
    content = files.read_json(task / "dataset.json")
    files.write_json(task / "dataset.json", content | {"labels": {"0": "background", "500": "organ"}})
    dataset = import_task(task, 1, ignore_value=9).dataset
    assert files.read_json(dataset.raw / "dataset.json")["labels"] == {"background": 0, "organ": 1, "ignore": 2}
    np.testing.assert_array_equal(read_voxels(dataset.raw / "labelsTr/a.nii.gz"), labels.T)


@pytest.mark.parametrize("table", [{"1": 2}, {"500": 7}, {"red": 1}, [1]])
def test_invalid_label_table_is_refused(tmp_path, table):
    content = {"channel_names": {"0": "CT"}, "numTraining": 1, "file_ending": ".png", "label_table": table}
    files.write_json(tmp_path / "dataset.json", content | {"labels": {"background": 0, "a": 1, "b": 2}})
    with pytest.raises(DataError, match=r"label_table|misread"):
        read_dataset_json(tmp_path / "dataset.json")


def test_classes_of_another_order_are_matched_by_name(tmp_path):
    model_json = {"labels": {"background": 0, "Cup": 1, "Disc": 2}}
    dataset_json = {"labels": {"background": 0, "disc": 1, "cup": 2}, "label_table": {"128": 1, "255": 2}}
    values = np.array([0, 128, 255])[make_discs()]
    save_pictures(tmp_path / "masks", [values])
    files.write_json(tmp_path / "dataset.json", dataset_json)
    save_pictures(tmp_path / "same", [values])
    [path] = save_pictures(tmp_path / "swapped", [np.array([0, 2, 1])[make_discs()]])
    files.write_json(path.with_name(".labels.json"), model_json)
    for scores in evaluate_directories(tmp_path / "masks", [tmp_path / "same", tmp_path / "swapped"]):
        assert list(zip(scores["label"], scores["dice"], strict=True)) == [(128, 1), (255, 1)]
    translate_prediction(path, model_json, dataset_json)
    np.testing.assert_array_equal(Image.open(path), values)
    with pytest.raises(WtextError, match=r"Cup.*liver"):
        match_model_labels(model_json, {"labels": {"background": 0, "liver": 1, "cup": 2}})


def test_new_value_that_equals_another_class_label_is_refused(tmp_path):
    [path] = save_pictures(tmp_path, [np.array([0, 1, 3])[make_discs()]])
    with pytest.raises(DataError, match=r"undeclared label\(s\) \[1\]"):
        read_labels(path, {"labels": {"background": 0, "a": 1, "b": 2}, "label_table": {"3": 1}})


def test_references_may_have_classes_that_the_model_lacks(tmp_path):
    save_pictures(tmp_path / "masks", [make_discs()])
    save_pictures(tmp_path / "predicted", [make_discs() == 1])
    files.write_json(tmp_path / "predicted" / ".labels.json", {"labels": {"background": 0, "disc": 1}})
    scores = evaluate(tmp_path / "masks", tmp_path / "predicted")
    assert list(zip(scores["label"], scores["dice"], strict=True)) == [(1, 1), (2, 0)]


def test_undeclared_predictions_with_other_values_are_refused(tmp_path):
    save_pictures(tmp_path / "masks", [np.array([0, 1, 200])[make_discs()]])
    save_pictures(tmp_path / "predicted", [make_discs()])
    with pytest.raises(DataError, match=r"\[2\].*\[200\].*\n?.*--dataset-json"):
        evaluate(tmp_path / "masks", tmp_path / "predicted")
    with pytest.raises(WtextError, match="no cases"):
        evaluate(tmp_path / "masks", tmp_path / "masks", cases=[])


def test_modality_of_every_labeled_scan_is_inspected(roots, tmp_path):
    labels = np.repeat(make_discs(12)[None], 4, axis=0)
    for index in range(7):
        save_nifti(tmp_path / "scans" / f"s{index}.nii.gz", np.int16(labels) * (index + 9) - 1000 * (index < 6))
        save_nifti(tmp_path / "masks" / f"s{index}.nii.gz", labels)
    with pytest.raises(DataError, match=r"mixes CT.*\(s6\)"):
        import_folders(tmp_path / "scans", tmp_path / "masks", 1)
