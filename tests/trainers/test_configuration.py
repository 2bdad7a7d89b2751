"""How a trainer resolves its configuration: presets, mirroring, the stem, and invalid settings."""

import pytest
from nnunetv2.run.run_training import get_trainer_from_args

from nnunet_wtext.errors import WtextError
from nnunet_wtext.inference.export import export
from nnunet_wtext.inference.model import Model
from nnunet_wtext.preprocessing.configure import configure
from nnunet_wtext.utils import files
from tests.helpers import CPU, TRAINER_KINDS, have_equal_weights, make_trainer, run_trainer


def test_nnunet_preset_matches_the_default_nnunet_trainer(dataset):
    configure(1, "preset", presets=["nnunet"])
    actual = get_trainer_from_args("1", "preset", 0, "nnUNetTrainerSupervised", device=CPU)
    expected = get_trainer_from_args("1", "preset", 0, "nnUNetTrainer", device=CPU)
    for trainer in (actual, expected):
        trainer.on_train_start()
        trainer.current_epoch = 300
        trainer.step = 300 * 250
    actual.lr_scheduler.set_progress(actual.progress())
    expected.lr_scheduler.step(300)

    for name in ("num_epochs", "num_iterations_per_epoch", "batch_size", "inference_allowed_mirroring_axes"):
        assert getattr(actual, name) == getattr(expected, name)
    for name in ("lr", "momentum", "nesterov", "weight_decay"):
        assert actual.optimizer.param_groups[0][name] == pytest.approx(expected.optimizer.param_groups[0][name])
    assert not expected.network.load_state_dict(actual.model.state_dict()).missing_keys


def test_lateral_labels_disable_mirroring_unless_mirror_axes_is_set(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("nnunet_wtext.plans.dataset_analysis.find_dataset_lateral_labels", lambda plan: [1, 2])
    trainer = run_trainer("BCP")
    assert Model.from_path(trainer.folder).mirror_axes is None
    assert trainer.options.mirror_axes == ()
    unmirrored = run_trainer("BCP", name="unmirrored", mirror_axes=[])
    assert have_equal_weights(trainer.model.state_dict(), unmirrored.model.state_dict())
    assert "Mirror" not in str(trainer.data_loader.batch_generator.unlabeled_sampler.pipeline.transforms)

    mirrored = run_trainer("BCP", name="mirrored", mirror_axes=[1])
    assert Model.from_path(export(trainer.folder, tmp_path / "default")).mirror_axes is None
    assert Model.from_path(export(mirrored.folder, tmp_path / "mirrored")).mirror_axes == (1,)


def test_cascade_and_misspelled_option_are_rejected(dataset):
    plans_path = dataset.get_plans_file("nnUNetPlans")
    plans = files.read_json(plans_path)
    plans["configurations"]["cascade"] = {"inherits_from": "3d_fullres", "previous_stage": "2d"}
    plans["configurations"]["typo"] = {"inherits_from": "3d_fullres", "wtext": {"warm_up": 0.1}}
    files.write_json(plans_path, plans)
    for kind in TRAINER_KINDS:
        with pytest.raises(WtextError, match="is a cascade"):
            make_trainer(kind, name="cascade", resume=True)
        with pytest.raises(WtextError, match="Did you mean 'warmup'"):
            make_trainer(kind, name="typo", resume=True)


def test_default_stem_depends_on_the_patch_size(dataset):
    assert make_trainer("WTBCP").options.stem == "plain"
    for kind, expected_class in {"Supervised": "HaarUNet", "BCP": "PlainConvUNet", "WTBCP": "HaarUNet"}.items():
        plan = make_trainer(kind, base="2d", patch_size=128).plan
        assert plan.architecture["network_class_name"].endswith(f".{expected_class}")
