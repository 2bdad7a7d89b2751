import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from nnunetv2.run.run_training import get_trainer_from_args
from scipy import stats

from nnunet_wtext.benchmark.compare import compare
from nnunet_wtext.errors import DataError, WtextError
from nnunet_wtext.utils import files
from tests.helpers import (
    CPU,
    FINAL_FILE,
    compute_foreground_dice,
    read_voxels,
    rewrite_nifti,
    run_trainer,
    run_wtext,
    save_nifti,
)


def write_shifted_masks(reference_directory, output_directory, shift):
    """Copy the reference masks, shifted by `shift` voxels, and return each case's mean Dice from 0 to 100."""
    shutil.copytree(reference_directory, output_directory)
    case_dice = []
    for path in sorted(output_directory.iterdir()):
        rewrite_nifti(path, partial(np.roll, shift=shift, axis=0))
        prediction = read_voxels(path)
        reference = read_voxels(reference_directory / path.name)
        label_dice = [compute_foreground_dice(prediction == label, reference == label) for label in (1, 2)]
        case_dice.append(100 * np.mean(label_dice))
    return case_dice


def test_mask_comparison_matches_the_paired_t_interval(task, tmp_path):
    reference_directory = task / "labelsTr"
    output_directory = tmp_path / "out"
    old_dice = write_shifted_masks(reference_directory, tmp_path / "old", shift=2)
    new_dice = write_shifted_masks(reference_directory, tmp_path / "new", shift=1)
    low, high = stats.ttest_rel(new_dice, old_dice).confidence_interval()
    sources = [tmp_path / "old", tmp_path / "new"]
    arguments = ["compare", *sources, "--reference", reference_directory, "-o", output_directory]

    result = run_wtext(*arguments)

    expected = (
        f"new beats old by {(low + high) / 2:.1f} Dice points (95% interval {low:.1f} to {high:.1f}). 9 patients are"
    )
    assert expected in result.stdout.splitlines()[0]
    assert expected in (output_directory / "report.html").read_text()
    assert pd.read_csv(output_directory / "per_class.csv")["class"].tolist() == ["organ", "lesion"] * 2
    for name in ("patients", "worst_cases"):
        assert (output_directory / f"{name}.pdf").read_bytes().startswith(b"%PDF")

    # With --split, only the test cases need a mask, and the earlier report is replaced.
    (tmp_path / "new" / "phantom_000.nii.gz").unlink()
    assert run_wtext(*arguments, "--split", task / "split.json").exit_code == 0
    scored_cases = set(pd.read_csv(output_directory / "scores.csv")["case"])
    assert scored_cases == set(files.read_json(task / "split.json")["test"])


def write_masks(directory, voxel_counts, value=1):
    """Write a mask per entry of `voxel_counts`, with that many voxels of `value`, and return `directory`."""
    directory.mkdir(parents=True)
    for index, voxel_count in enumerate(voxel_counts):
        voxels = np.zeros(8**3, np.uint8)
        voxels[:voxel_count] = value
        save_nifti(directory / f"patient{index}.nii.gz", voxels.reshape(8, 8, 8))
    return directory


@pytest.fixture
def without_figures(monkeypatch):
    monkeypatch.setattr("nnunet_wtext.reporting.report._write_figures", lambda *_: {})


@pytest.mark.usefixtures("without_figures")
def test_false_positives_lose_against_correctly_empty_masks(tmp_path):
    reference = write_masks(tmp_path / "reference", [100, 100, 0, 0, 0])
    sources = [write_masks(tmp_path / "old", [100, 100, 9, 9, 0]), write_masks(tmp_path / "new", [60, 60, 0, 0, 0])]
    compare(sources, tmp_path / "out", reference=reference)
    summary = pd.read_csv(tmp_path / "out" / "summary.csv")
    assert summary["dice"].tolist() == pytest.approx([0.5, 0.875])
    assert summary["difference"][1] == pytest.approx(0.375)
    assert summary["patients"][1] == 4


@pytest.mark.usefixtures("without_figures")
@pytest.mark.parametrize("declaring_index", [0, 1])
def test_labels_of_one_directory_apply_to_all(tmp_path, declaring_index):
    reference = write_masks(tmp_path / "reference", [100, 100], value=2)
    sources = [write_masks(tmp_path / name, [100, 100]) for name in ("old", "new")]
    dataset_json = {"labels": {"background": 0, "whole": [1, 2], "core": [2]}, "regions_class_order": [1, 2]}
    files.write_json(sources[declaring_index] / "dataset.json", dataset_json)
    compare(sources, tmp_path / "out", reference=reference)
    per_class = pd.read_csv(tmp_path / "out" / "per_class.csv")
    assert per_class[["class", "dice"]].to_numpy().tolist() == [["whole", 1], ["core", 0]] * 2


@pytest.mark.usefixtures("without_figures")
def test_model_labelled_references_are_not_scored(tmp_path):
    reference = write_masks(tmp_path / "task" / "labelsTr", [100, 100, 100])
    dataset_json = {"labels": {"background": 0, "organ": 1}, "model_labelled": ["patient1"]}
    files.write_json(tmp_path / "task" / "dataset.json", dataset_json)
    sources = [write_masks(tmp_path / name, [100, 100, 100]) for name in ("old", "new")]
    compare(sources, tmp_path / "out", reference=reference)
    assert set(pd.read_csv(tmp_path / "out" / "scores.csv")["case"]) == {"patient0", "patient2"}


def test_groups_table_without_a_matching_case_raises(tmp_path):
    reference, *sources = (write_masks(tmp_path / name, [100, 100]) for name in ("reference", "old", "new"))
    files.write_text(tmp_path / "table.csv", "case,patient\nscan_a,P1\nscan_b,P1\n")
    with pytest.raises(DataError, match=r"table\.csv"):
        compare(sources, tmp_path / "out", reference=reference, groups=tmp_path / "table.csv")


def test_output_directory_with_other_files_raises(task, tmp_path):
    sources = [shutil.copytree(task / "labelsTr", tmp_path / name) for name in ("old", "new")]
    with pytest.raises(WtextError, match="did not write"):
        compare(sources, task, reference=task / "labelsTr")


def test_default_nnunet_model_is_comparable_on_the_shared_validation_cases(dataset, tmp_path):
    wtbcp_trainer = run_trainer("WTBCP")
    wtbcp_trainer.perform_actual_validation()
    default_trainer = get_trainer_from_args("1", "3d_fullres", 0, "nnUNetTrainer", device=CPU)
    default_trainer.on_train_start()
    default_directory = Path(default_trainer.output_folder)
    default_trainer.save_checkpoint(str(default_directory / FINAL_FILE))
    shutil.copytree(wtbcp_trainer.folder / "validation", default_directory / "validation")
    models = [default_trainer.output_folder_base, wtbcp_trainer.folder.parent]

    (verdict,) = compare(models, tmp_path / "out").verdicts

    assert "WTBCP t is 0.0 Dice points above nnUNetTrainer 3d_fullres. 1 patient cannot tell" in verdict
    methods_text = (tmp_path / "out" / "methods.txt").read_text()
    assert "for 4 steps" in methods_text
    assert "AdamW" in methods_text
    assert "CVPR 2023" in methods_text
    assert "Muon" not in methods_text

    # A later round has more labeled cases, and validates on more of them.
    summary_path = default_directory / "validation" / "summary.json"
    (shared_entry,) = files.read_json(summary_path)["metric_per_case"]
    added_entry = {"prediction_file": "/elsewhere/phantom_009.nii.gz"}
    files.write_json(summary_path, {"metric_per_case": [added_entry, shared_entry]})
    dataset_json_path = default_directory.parent / "dataset.json"
    dataset_json = files.read_json(dataset_json_path)
    files.write_json(dataset_json_path, dataset_json | {"numTraining": 8})
    (verdict,) = compare(models, tmp_path / "out").verdicts
    assert "is 0.0 Dice points above" in verdict
    assert "3d_fullres on 8 labelled cases (folds: 0) and WTBCP t on 3" in (
        tmp_path / "out" / "tables.md"
    ).read_text().replace("\\", "")
    (shared_case,) = set(pd.read_csv(tmp_path / "out" / "scores.csv")["case"])
    assert shared_case in shared_entry["prediction_file"]

    files.write_json(dataset_json_path, dataset_json | {"model_labelled": [shared_case]})
    with pytest.raises(WtextError, match="share no validation case"):
        compare(models, tmp_path / "out")

    files.write_json(dataset_json_path, dataset_json)
    files.write_json(summary_path, {"metric_per_case": [added_entry]})
    with pytest.raises(WtextError, match="the folds differ"):
        compare(models, tmp_path / "out")
