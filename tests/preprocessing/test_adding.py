"""Adding masks to unlabeled scans."""

import numpy as np
import pytest

from nnunet_wtext.datasets import transaction
from nnunet_wtext.datasets.layout import Dataset
from nnunet_wtext.errors import WtextError
from nnunet_wtext.inference.drafts import write_drafts
from nnunet_wtext.preprocessing.adding import add_labels
from nnunet_wtext.preprocessing.checks import check_dataset
from nnunet_wtext.utils import files
from tests.helpers import (
    get_unlabeled_names,
    make_trainer,
    read_voxels,
    reorient_to_coronal,
    rewrite_nifti,
    truncate_file,
)


def write_masks(dataset, directory, indices):
    """Write a thresholded mask for each of the unlabeled phantoms with `indices`."""
    directory.mkdir()
    for index in indices:
        rewrite_nifti(
            dataset.raw / "imagesUnlabeled" / f"phantom_{index:03d}_0000.nii.gz",
            lambda voxels: np.digitize(voxels, [140, 205]).astype(np.uint8),
            output_path=directory / f"phantom_{index:03d}_seg.nii.gz",
        )
    return directory


def read_dataset_files(dataset):
    """Return the content of each raw and preprocessed file, except locks and the hash cache."""
    paths = [*dataset.raw.rglob("*"), *dataset.preprocessed.rglob("*")]
    return {
        path: path.read_bytes()
        for path in paths
        if path.is_file() and path.suffix != ".lock" and path.name != "wtext_scans.json"
    }


@pytest.mark.parametrize("has_custom_folds", [False, True])
def test_existing_cases_and_patients_keep_their_fold_assignment(dataset, tmp_path, has_custom_folds):
    (dataset.raw / "groups.csv").write_text("case,patient\nphantom_001,a\nphantom_004,a\n")
    raw_splits_path = dataset.raw / "splits_final.json"
    preprocessed_splits_path = dataset.preprocessed / "splits_final.json"
    if has_custom_folds:
        for path in (raw_splits_path, preprocessed_splits_path):
            files.write_json(path, [{"train": ["phantom_000"], "val": ["phantom_002", "phantom_001"]}])
    old_folds = files.read_json(raw_splits_path)

    result = add_labels(1, write_masks(dataset, tmp_path / "masks", [3, 4]))

    assert result.labelled == 5
    new_folds = files.read_json(raw_splits_path)
    assert new_folds == files.read_json(preprocessed_splits_path)
    assert not [issue for issue in check_dataset(1) if issue.fatal]
    for old_fold, new_fold in zip(old_folds, new_folds, strict=False):
        for key in ("train", "val"):
            assert set(old_fold[key]) <= set(new_fold[key])
            assert ("phantom_004" in new_fold[key]) == ("phantom_001" in old_fold[key])
        assert "phantom_003" in new_fold["train"] + new_fold["val"]
        assert set(new_fold["train"]).isdisjoint(new_fold["val"])
    for base in ("2d", "3d_fullres"):
        trainer = make_trainer("WTBCP", base=base, name=f"t{base}")
        assert get_unlabeled_names(trainer) == ["phantom_005", "phantom_006"]
        assert trainer.do_split()[0] == sorted(new_folds[0]["train"])


def test_corrupt_mask_leaves_dataset_unchanged(dataset, tmp_path):
    mask_directory = write_masks(dataset, tmp_path / "masks", [3, 4])
    expected_files = read_dataset_files(dataset)
    truncate_file(mask_directory / "phantom_004_seg.nii.gz")
    with pytest.raises(WtextError, match="phantom_004_seg"):
        add_labels(1, mask_directory)
    assert read_dataset_files(dataset) == expected_files


@pytest.mark.parametrize("num_completed_moves", [0, 1, 4, 9])
def test_next_command_recovers_interrupted_transaction(dataset, tmp_path, monkeypatch, num_completed_moves):
    mask_directory = write_masks(dataset, tmp_path / "masks", [3])
    original_move = transaction._move
    completed_moves = []

    def move_or_interrupt(*paths):
        if len(completed_moves) == num_completed_moves:
            raise KeyboardInterrupt
        original_move(*paths)
        completed_moves.append(paths)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(transaction, "_move", move_or_interrupt)
        add_labels(1, mask_directory)

    assert check_dataset(1) == []
    assert len(Dataset.find(1).list_labeled_cases()) == 4
    assert len(list((dataset.preprocessed / "nnUNetPlans_2d").glob("phantom_003*"))) == 3
    assert not add_labels(1, mask_directory).cases
    assert not list(dataset.raw.parents[1].rglob(transaction.STAGING_DIRECTORY))


def test_scan_is_reoriented_for_a_reader_that_does_not_reorient(converted, tmp_path):
    reorient_to_coronal(converted.raw / "imagesUnlabeled" / "phantom_003_0000.nii.gz")
    add_labels(1, write_masks(converted, tmp_path / "masks", [3]))
    assert check_dataset(1) == []
    assert (converted.raw / "originals" / "phantom_003_0000.nii.gz").is_file()


def test_unchanged_draft_is_added_only_on_request(dataset, trained, tmp_path):
    draft_directory = tmp_path / "drafts"
    drafts, _ = write_drafts(trained("WTBCP"), ["phantom_003", "phantom_005"], draft_directory)
    assert [scan.name for scan in drafts.values()] == ["phantom_003_0000.nii.gz", "phantom_005_0000.nii.gz"]
    resaved_draft, corrected_draft = drafts
    rewrite_nifti(resaved_draft)
    rewrite_nifti(
        corrected_draft,
        lambda voxels: np.roll(voxels, 1, axis=0),
        output_path=corrected_draft.with_name("phantom_005_seg.nii.gz"),
    )

    result = add_labels(1, draft_directory)

    assert result.cases == ["phantom_005"]
    assert "unchanged" in result.warnings[0].problem
    assert (read_voxels(dataset.raw / "labelsTr" / corrected_draft.name) != read_voxels(corrected_draft)).any()
    assert add_labels(1, draft_directory, unchanged=True).cases == ["phantom_003"]
    assert files.read_json(dataset.raw / "dataset.json")["model_labelled"] == ["phantom_003"]
    folds = files.read_json(dataset.raw / "splits_final.json")
    assert [fold["train"][-2:] for fold in folds] == [["phantom_003", "phantom_005"]] * 3
    assert [len(fold["val"]) for fold in folds] == [1] * 3


def test_new_patients_are_validated_on_if_the_folds_had_only_one(dataset, tmp_path):
    (dataset.raw / "groups.csv").write_text("case,patient\nphantom_000,a\nphantom_001,a\nphantom_002,a\n")
    for directory in (dataset.raw, dataset.preprocessed):
        (directory / "splits_final.json").unlink()
    add_labels(1, write_masks(dataset, tmp_path / "masks", [3]))
    validation_sets = sorted(fold["val"] for fold in files.read_json(dataset.raw / "splits_final.json"))
    assert validation_sets == [["phantom_000", "phantom_001", "phantom_002"], ["phantom_003"]]
