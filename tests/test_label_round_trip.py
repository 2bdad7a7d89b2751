"""The user's values and colours come back from import, prediction, drafts, `add` and `evaluate`."""

import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
import torch
from PIL import Image

import nnunet_wtext
from nnunet_wtext.datasets.dataset_json import LABEL_KEYS
from nnunet_wtext.evaluation.folders import evaluate
from nnunet_wtext.inference.drafts import write_drafts
from nnunet_wtext.inference.export import export
from nnunet_wtext.inference.model import Model
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.preprocessing.adding import add_labels
from nnunet_wtext.preprocessing.checks import check_dataset
from nnunet_wtext.preprocessing.importer import import_folders
from nnunet_wtext.utils import files
from tests.helpers import make_trainer, read_voxels

FORMATS = [".nii.gz", ".nrrd", ".mha", "gray.png", "rgb.png", "palette.png", "gray.tif", "rgb.tif", "rgb.bmp"]
COLORS = [(255, 0, 0), (0, 128, 0), (0, 0, 255), (255, 255, 255), (128, 128, 128), (224, 224, 192), (255, 255, 0)]
SIZE = 14


class IntensityClassifier(torch.nn.Module):
    """Predicts `labels[k]` for the k-th of equally spaced intensities."""

    def __init__(self, labels):
        super().__init__()
        self.ranks = torch.tensor(np.argsort(labels)).reshape(1, -1, 1, 1, 1)

    def forward(self, image):
        level = (image - image.min()) / (image.max() - image.min()) * self.ranks.max()
        return -10 * (level - self.ranks).abs()


@dataclass
class MaskFormat:
    """Writes and reads a user's files without the package's own code."""

    kind: str
    values: np.ndarray
    """The value or the colour of the background, of each class, and last of the ignored voxels."""

    @property
    def ending(self):
        return self.kind[self.kind.index(".") :]

    @property
    def is_volume(self):
        return self.kind.startswith(".")

    def format_value(self, index):
        return f"#{bytes(self.values[index]).hex()}" if self.values.ndim == 2 else int(self.values[index])

    def write_array(self, path, array):
        path.parent.mkdir(exist_ok=True)
        if self.is_volume:
            sitk.WriteImage(sitk.GetImageFromArray(array), str(path))
        elif self.ending == ".tif":
            tifffile.imwrite(path, array)
        else:
            Image.fromarray(array).save(path)

    def write_mask(self, path, indices, rng):
        if self.kind != "palette.png":
            self.write_array(path, self.values[indices])
            return
        order = rng.permutation(len(self.values))  # an optimizer reorders the palette of each file
        picture = Image.fromarray(np.argsort(order).astype(np.uint8)[indices])
        picture.putpalette(self.values[order].tobytes())
        path.parent.mkdir(exist_ok=True)
        picture.save(path)

    def read_array(self, path):
        return sitk.GetArrayFromImage(sitk.ReadImage(str(path))) if self.is_volume else np.array(Image.open(path))


def draw_format(rng, kind):
    """Draw 1 to 4 classes and an ignore value. Small values are frequent, since they collide with nnU-Net's labels."""
    count = rng.integers(2, 6)
    if kind.startswith(("rgb", "palette")):
        colors = [COLORS[rng.integers(3)]]
        colors += [color for color in map(tuple, rng.permutation(COLORS)) if color != colors[0]][: count - 1]
        return MaskFormat(kind, np.uint8([(0, 0, 0), *colors]))
    candidates = [1, 2, 3, 4, 5, 128, 255] + ([500, 40000, -1] if kind.startswith(".") else [])
    *class_values, ignore_value = sorted(rng.choice(candidates, count, replace=False), reverse=True)
    if ignore_value > 0:
        *class_values, ignore_value = rng.permutation([*class_values, ignore_value])
    return MaskFormat(kind, np.array([0, *class_values, ignore_value], np.int32 if kind.startswith(".") else np.uint8))


def draw_classes(rng, mask_format):
    """Return an array of class indices that has every class."""
    shape = (SIZE,) * (3 if mask_format.is_volume else 2)
    indices = np.zeros(shape, np.uint8)
    for index in range(1, len(mask_format.values) - 1):
        indices[..., rng.integers(1, 4) : rng.integers(8, SIZE), 3 * index - 2 : 3 * index + 1] = index
    return indices


def copy_model(source, destination, dataset_json):
    """Copy a model, and give it the labels of `dataset_json`."""
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("validation", "training_scans.json"))
    entries = {key: dataset_json[key] for key in LABEL_KEYS if key in dataset_json}
    files.write_json(destination / "dataset.json", files.read_json(destination / "dataset.json") | entries)
    return destination


@pytest.mark.parametrize("seed", range(12))
def test_user_values_survive_import_prediction_add_and_evaluate(roots, tmp_path, trained, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    mask_format = draw_format(rng, FORMATS[seed % len(FORMATS)])
    ignore_index = len(mask_format.values) - 1
    has_ignore = seed % 4 > 0
    truths = {name: draw_classes(rng, mask_format) for name in ("ant", "bee", "cat", "dog")}
    annotations = {name: truth.copy() for name, truth in truths.items()}
    for offset, (name, truth) in enumerate(truths.items()):
        annotations[name][..., 5, :] = ignore_index if has_ignore else truth[..., 5, :]
        mask_format.write_array(tmp_path / "scans" / f"{name}{mask_format.ending}", 40 * truth + 10 + offset)
        for directory in ["references"] + ["masks"] * (name in ("ant", "bee")):
            mask_format.write_mask(tmp_path / directory / f"{name}{mask_format.ending}", annotations[name], rng)

    ignore_value = mask_format.format_value(ignore_index) if has_ignore else None
    dataset = import_folders(tmp_path / "scans", tmp_path / "masks", 1, ignore_value=ignore_value).dataset
    dataset_json = files.read_json(dataset.raw / "dataset.json")

    def read_stored_labels(name):
        stored = sitk.ReadImage(str(dataset.raw / "labelsTr" / f"{name}{dataset_json['file_ending']}"))
        return sitk.GetArrayFromImage(stored).reshape(truths[name].shape)

    present_indices = np.unique(annotations["ant"])
    labels = np.array([read_stored_labels("ant")[annotations["ant"] == index][0] for index in present_indices])
    assert sorted(labels) == list(range(len(present_indices)))
    assert labels[0] == 0
    assert dataset_json["labels"].get("ignore") == (labels[-1] if has_ignore else None)
    np.testing.assert_array_equal(read_stored_labels("bee"), labels[annotations["bee"]])

    model = copy_model(trained("Supervised"), tmp_path / "model", dataset_json)
    monkeypatch.setattr(Model, "build_network", lambda *_: IntensityClassifier(labels[:ignore_index]))
    result = predict(model, tmp_path / "scans", tmp_path / "predicted", mirror=False)
    assert list(result.masks) == list(truths), result.findings
    for name, truth in truths.items():
        np.testing.assert_array_equal(mask_format.read_array(result.masks[name]), mask_format.values[truth])
    segmenter = nnunet_wtext.load(model, mirror=False)
    array = segmenter.predict(40 * truths["cat"] + 10, spacing=[1] * truths["cat"].ndim)
    np.testing.assert_array_equal(array, mask_format.values[truths["cat"]])
    class_values = {mask_format.format_value(index) for index in range(1, ignore_index)}
    assert class_values < set(segmenter.labels.values())

    user_scores = evaluate(tmp_path / "references", tmp_path / "predicted")
    stored_scores = evaluate(dataset.raw / "labelsTr", tmp_path / "predicted", cases=["ant", "bee"])
    for scores in (user_scores, stored_scores):
        assert set(scores["label"]) == class_values
        assert (scores["dice"] == 1).all()

    drafts, _ = write_drafts(model, ["cat", "dog"], tmp_path / "drafts", source=tmp_path / "scans")
    corrected_path, unchanged_path = drafts
    np.testing.assert_array_equal(mask_format.read_array(unchanged_path), mask_format.values[truths["dog"]])
    annotations["cat"][..., -1, :] = 1
    mask_format.write_mask(corrected_path, annotations["cat"], rng)
    assert add_labels(1, tmp_path / "drafts").cases == ["cat"]
    np.testing.assert_array_equal(read_stored_labels("cat"), labels[annotations["cat"]])
    assert not [issue for issue in check_dataset(1) if issue.fatal]


@pytest.mark.parametrize(("key", "expected_values"), [("label_table", [0, 3, 2]), ("renumbered", [0, 1, 2])])
def test_export_restores_values_only_with_a_label_table(tmp_path, trained, scans, key, expected_values):
    model = copy_model(trained("Supervised"), tmp_path / "model", {key: {"3": 1}})
    scan_path = min(scans.iterdir())
    predict(trained("Supervised"), scan_path, tmp_path / "labels.nii.gz", mirror=False)
    predict(export(model, tmp_path / "export"), scan_path, tmp_path / "values.nii.gz", mirror=False)
    labels = read_voxels(tmp_path / "labels.nii.gz")
    assert (labels == 1).any()
    np.testing.assert_array_equal(read_voxels(tmp_path / "values.nii.gz"), np.array(expected_values)[labels])


def test_validation_directory_has_nnunet_labels(dataset, monkeypatch):
    for path in (dataset.raw / "dataset.json", dataset.preprocessed / "dataset.json"):
        files.write_json(path, files.read_json(path) | {"label_table": {"100": 1, "200": 2}})
    trainer = make_trainer("Supervised")
    trainer.initialize()
    monkeypatch.setattr(trainer.model, "forward", IntensityClassifier([0, 1, 2]).forward)
    trainer.perform_actual_validation(False)
    mask_path = min((trainer.folder / "validation").glob("*.nii.gz"))
    assert np.unique(read_voxels(mask_path)).tolist() == [0, 1, 2]
    scores = evaluate(dataset.preprocessed / "gt_segmentations", mask_path.parent, cases=[mask_path.name[:-7]])
    summary = files.read_json(mask_path.with_name("summary.json"))["metric_per_case"][0]["metrics"]
    assert list(scores["label"]) == [100, 200]
    assert list(scores["dice"]) == pytest.approx([summary[label]["Dice"] for label in "12"])
