"""Each fold of a distilled dataset is taught by a model that has seen none of its validation patients."""

import shutil

import numpy as np
import pytest

from nnunet_wtext.benchmark.distill import distill
from nnunet_wtext.datasets.case_index import CaseIndex, resolve_folds
from nnunet_wtext.datasets.leakage import find_leaked_cases, infer_runs
from nnunet_wtext.errors import WtextError
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.preprocessing.checks import check_dataset
from nnunet_wtext.utils import files
from tests.helpers import make_trainer, read_voxels
from tests.trainers.test_provenance import save_final_checkpoint

POOL_NAMES = [f"phantom_{index:03d}" for index in range(3, 7)]


def rename_classes(dataset, rename):
    dataset_json = files.read_json(dataset.raw / "dataset.json")
    _, *names = dataset_json["labels"]
    dataset_json["labels"] = {name: label for label, name in enumerate(["background", *rename(names)])}
    files.write_json(dataset.raw / "dataset.json", dataset_json)


def test_fold_without_a_teacher_trains_on_the_original_labels(dataset, trained, caplog):
    distilled = distill(trained("WTBCP"), 1, new_id=2)
    assert len(distilled.list_labeled_cases()) == 7
    assert check_dataset(2) == []
    expected_folds = files.read_json(dataset.raw / "splits_final.json")
    expected_folds[0]["train"] += POOL_NAMES
    assert files.read_json(distilled.raw / "splits_final.json") == expected_folds
    assert "fold(s) 1, 2" in caplog.text


def test_each_fold_trains_on_the_masks_of_its_own_teacher(dataset, tmp_path):
    for fold in (1, 2):
        model = save_final_checkpoint(make_trainer("Supervised", fold=fold)).parents[1]
    distilled = distill(model, 1, new_id=2)

    assert check_dataset(2) == []
    dataset_json = files.read_json(distilled.raw / "dataset.json")
    case_index = CaseIndex.from_dataset(distilled, dataset_json)
    folds = files.read_json(distilled.raw / "splits_final.json")
    names = [case.name for case in distilled.list_labeled_cases()]
    assert resolve_folds([distilled.raw], names, case_index.patients) == (folds, [])
    assert set(folds[0]["train"]).isdisjoint(dataset_json["model_labelled"])
    shutil.copytree(distilled.raw, distilled.preprocessed, dirs_exist_ok=True)
    for fold in (1, 2):
        masks = predict(model, dataset.raw / "imagesUnlabeled", tmp_path / str(fold), folds=[fold]).masks
        taught_names = [name for name in folds[fold]["train"] if name in dataset_json["model_labelled"]]
        for name, source_name in zip(taught_names, POOL_NAMES, strict=True):
            mask = read_voxels(distilled.raw / "labelsTr" / f"{name}.nii.gz")
            np.testing.assert_array_equal(mask, read_voxels(masks[source_name]))
        *teacher_runs, _ = infer_runs(distilled.name, str(fold))
        assert find_leaked_cases(teacher_runs, names[:3], case_index) == sorted(
            set(names[:3]) - set(folds[fold]["val"])
        )


def test_classes_are_matched_by_name(dataset, trained, tmp_path):
    rename_classes(dataset, reversed)
    masks = predict(trained("WTBCP"), dataset.raw / "imagesUnlabeled", tmp_path / "masks", cases=POOL_NAMES[:1]).masks
    model_mask = read_voxels(masks[POOL_NAMES[0]])
    assert model_mask.any()
    distilled = distill(trained("WTBCP"), 1, new_id=2)
    mask = read_voxels(distilled.raw / "labelsTr" / f"{POOL_NAMES[0]}.nii.gz")
    np.testing.assert_array_equal(mask, np.uint8([0, 2, 1])[model_mask])


def test_model_with_other_classes_is_refused(dataset, trained):
    rename_classes(dataset, lambda names: ["kidney", *names[1:]])
    with pytest.raises(WtextError, match="kidney"):
        distill(trained("WTBCP"), 1, new_id=2)
    assert list(dataset.raw.parent.iterdir()) == [dataset.raw]
