"""No scan of a validation patient reaches training, as an unlabeled scan or through pretrained weights."""

import shutil

import pytest

from nnunet_wtext.benchmark.distill import distill
from nnunet_wtext.errors import DataError
from nnunet_wtext.preprocessing import planning
from nnunet_wtext.trainers.prepare import prepare
from nnunet_wtext.utils import files
from tests.helpers import FINAL_FILE, get_unlabeled_names, make_trainer, reorient_to_coronal, run_trainer


@pytest.mark.parametrize("empty_subdirectory", ["imagesTs", "imagesUnlabeled", ""])
def test_incomplete_raw_directory_deletes_no_preprocessed_data(dataset, empty_subdirectory):
    (dataset.raw / "groups.csv").write_text("case,patient\nphantom_000,A\nphantom_003,A\n")
    prepare(1, "3d_fullres")
    shutil.rmtree(dataset.raw)
    (dataset.raw / empty_subdirectory).mkdir(parents=True)
    assert get_unlabeled_names(make_trainer("BCP")) == ["phantom_004", "phantom_005", "phantom_006"]
    assert (dataset.preprocessed / "groups.csv").is_file()


def test_copy_of_a_validation_scan_is_never_trained_on(dataset):
    plans_path = dataset.get_plans_file("nnUNetPlans")
    plans = files.read_json(plans_path)
    plans["configurations"]["3d_fullres"]["use_mask_for_norm"] = [True]
    files.write_json(plans_path, plans)
    reorient_to_coronal(
        dataset.raw / "imagesTr" / "phantom_000_0000.nii.gz",
        output_path=dataset.raw / "imagesUnlabeled" / "copy_0000.nii.gz",
    )

    trainer = run_trainer("BCP")
    _, validation_names = trainer.do_split()
    assert validation_names == ["phantom_000"]
    assert "copy" not in get_unlabeled_names(make_trainer("BCP", name="again"))
    assert "copy" in get_unlabeled_names(make_trainer("BCP", fold=1))

    distilled_dataset = distill(trainer.folder, 1, 2)
    assert "copy" not in files.read_json(distilled_dataset.raw / "splits_final.json")[0]["train"]


def test_new_labels_extend_the_folds_and_a_fold_starts_only_from_its_own_model(dataset):
    weights_path = run_trainer("Supervised", name="first").folder / FINAL_FILE
    splits_path = dataset.preprocessed / "splits_final.json"
    old_folds = files.read_json(splits_path)
    for prefix in ("images", "labels"):
        for path in (dataset.raw / f"{prefix}Ts").iterdir():
            path.rename(dataset.raw / f"{prefix}Tr" / path.name)
    planning.preprocess_dataset(dataset, "3d_fullres")

    train_names, _ = run_trainer("Supervised", pretrained=weights_path).do_split()
    new_folds = files.read_json(splits_path)
    assert len(new_folds) == 5
    assert len(train_names) == 4
    for old_fold, new_fold in zip(old_folds, new_folds, strict=False):
        assert set(old_fold["train"]) <= set(new_fold["train"])
        assert set(old_fold["val"]) <= set(new_fold["val"])

    leaked_name = old_folds[1]["val"][0]
    with pytest.raises(DataError, match=f"trained on the patients of {leaked_name}"):
        make_trainer("Supervised", fold=1, pretrained=weights_path)


def test_checkpoint_inherits_the_provenance_of_its_pretrained_weights(dataset):
    first_weights = run_trainer("Supervised", name="first", fold="all").folder / FINAL_FILE

    # The second run starts from the first, and does not see phantom_000 itself.
    backup_directory = dataset.raw.parent
    for path in dataset.raw.glob("*Tr/phantom_000*"):
        path.rename(backup_directory / path.name)
    planning.preprocess_dataset(dataset, "3d_fullres")
    second_weights = run_trainer("Supervised", name="second", fold="all", pretrained=first_weights).folder / FINAL_FILE

    # The case returns under another name, as a validation case.
    for path in backup_directory.glob("phantom_000*"):
        subdirectory = "imagesTr" if "_0000" in path.name else "labelsTr"
        path.rename(dataset.raw / subdirectory / path.name.replace("phantom_000", "other"))
    planning.preprocess_dataset(dataset, "3d_fullres")
    folds = [{"train": ["phantom_001", "phantom_002"], "val": ["other"]}]
    files.write_json(dataset.preprocessed / "splits_final.json", folds)
    with pytest.raises(DataError, match="trained on the patients of other"):
        make_trainer("Supervised", pretrained=second_weights)
