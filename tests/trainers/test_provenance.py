"""What a model has seen survives resuming, exporting, `add` and `distill`."""

import shlex
import shutil

import pytest
import torch

from nnunet_wtext.checkpoints.loading import load_checkpoint
from nnunet_wtext.checkpoints.model_directory import resolve_provenance
from nnunet_wtext.checkpoints.schema import get_provenance
from nnunet_wtext.datasets.case_index import CaseIndex
from nnunet_wtext.datasets.layout import Dataset
from nnunet_wtext.datasets.leakage import find_leaked_cases
from nnunet_wtext.errors import DataError
from nnunet_wtext.inference.export import export
from nnunet_wtext.preprocessing.adding import add_labels
from nnunet_wtext.preprocessing.retraining import get_retraining_commands
from nnunet_wtext.utils import files
from tests.helpers import FINAL_FILE, have_equal_weights, make_trainer, train_until_step
from tests.preprocessing.test_adding import write_masks


def save_final_checkpoint(trainer):
    """Write the model of `trainer` with random weights that depend on its fold, and return the checkpoint's path."""
    trainer.on_train_start()
    torch.manual_seed(trainer.fold)
    for parameter in trainer.model.parameters():
        torch.nn.init.normal_(parameter)
    trainer.save_checkpoint(trainer.folder / FINAL_FILE)
    return trainer.folder / FINAL_FILE


def index_dataset(dataset):
    return CaseIndex.from_dataset(dataset, files.read_json(dataset.raw / "dataset.json"))


def test_interrupted_run_resumes_bit_for_bit_after_add(dataset, tmp_path):
    expected = train_until_step(make_trainer("BCP", name="whole", warmup=0), 3)
    interrupted = train_until_step(make_trainer("BCP", warmup=0), 1)
    add_labels(1, write_masks(dataset, tmp_path / "masks", [3, 5]))

    resumed = train_until_step(make_trainer("BCP", resume=True), 3)

    assert resumed.do_split() == interrupted.do_split()
    assert have_equal_weights(resumed.model.state_dict(), expected.model.state_dict())
    assert resumed.state()["seen"] == expected.state()["seen"]


@pytest.mark.parametrize("validate", [False, True])
def test_next_round_starts_from_the_earlier_model_unless_that_saw_a_validation_scan(dataset, tmp_path, validate):
    weights_path = save_final_checkpoint(make_trainer("BCP", name="first"))
    add_labels(1, write_masks(dataset, tmp_path / "masks", [3, 4, 5]), validate=validate)
    added_names = {"phantom_003", "phantom_004", "phantom_005"}
    folds = files.read_json(dataset.raw / "splits_final.json")
    _, train_command = get_retraining_commands(dataset)

    if validate:
        (leaked_name,) = added_names.intersection(folds[0]["val"])
        assert "-pretrained_weights" not in train_command
        with pytest.raises(DataError, match=f"patients of {leaked_name}, labelled or not"):
            make_trainer("BCP", pretrained=weights_path)
    else:
        assert all(added_names <= set(fold["train"]) for fold in folds)
        assert shlex.split(train_command)[-2:] == ["-pretrained_weights", str(weights_path)]
        assert make_trainer("BCP", pretrained=weights_path).do_split()[0] == sorted(folds[0]["train"])


def test_export_recognizes_renamed_scans_and_holds_no_name_or_plain_hash(dataset, trained, tmp_path):
    checkpoint_path = export(trained("WTBCP"), tmp_path / "export") / "fold_0" / FINAL_FILE
    content = b"".join(path.read_bytes() for path in (tmp_path / "export").rglob("*") if path.is_file())
    assert b"phantom_" not in content
    assert not any(value.encode() in content for value in index_dataset(dataset).content_hashes.values())

    other = Dataset("Dataset002_Other")
    shutil.copytree(dataset.raw, other.raw)
    for path in list(other.raw.rglob("phantom_*")):
        path.rename(path.with_name(path.name.replace("phantom_00", "scan")))
    names = [f"scan{index}" for index in range(9)]
    runs = get_provenance(load_checkpoint(checkpoint_path))
    assert find_leaked_cases(runs, names, index_dataset(other)) == names[1:7]  # 0 validates, 7 and 8 are test scans
    with pytest.raises(DataError, match="trained on the patients of"):
        make_trainer("WTBCP", fold=1, pretrained=checkpoint_path, base_features=8)


@pytest.mark.parametrize(("fold", "expected_indices"), [(0, [1, 2]), ("all", [0, 1, 2])])
def test_checkpoint_without_a_record_has_seen_the_training_cases_of_its_fold(dataset, tmp_path, fold, expected_indices):
    checkpoint = {"init_args": {"plans": {"dataset_name": dataset.name}, "fold": fold}}
    runs = resolve_provenance(checkpoint, tmp_path / FINAL_FILE)
    names = [f"phantom_{index:03d}" for index in range(9)]
    assert find_leaked_cases(runs, names, index_dataset(dataset)) == [names[index] for index in expected_indices]
