"""Training from `-pretrained_weights`."""

import pytest
import torch
from nnunetv2.run.run_training import run_training

from nnunet_wtext.inference.model import Model
from nnunet_wtext.preprocessing.configure import configure
from tests.helpers import CPU, FINAL_FILE, TINY_OPTIONS, run_trainer


@pytest.mark.parametrize("source_kind", ["Supervised", "WTBCP"])
def test_pretrained_weights_initialize_student_and_teacher(dataset, source_kind):
    source = run_trainer(source_kind, name="source", branches="lf")
    trainer = run_trainer(
        "WTBCP", pretrained=source.folder / FINAL_FILE, branches="lf", seed=2, warmup=0, learning_rate=1e-12
    )
    expected = {key: value for key, value in source.model.state_dict().items() if ".seg_layers." not in key}
    for network in (trainer.model, trainer.teacher.network):
        weights = network.state_dict()
        torch.testing.assert_close({key: weights[key] for key in expected}, expected)
    assert any(key.startswith("sides.") for key in Model.from_path(trainer.folder).weights["0"])


def test_unset_stem_is_inferred_from_the_pretrained_weights(dataset):
    source = run_trainer("WTBCP", name="source", stem="haar")
    configure(1, "finetuned", TINY_OPTIONS)
    weights_path = str(source.folder / FINAL_FILE)
    run_training("1", "finetuned", 0, "nnUNetTrainerWTBCP", pretrained_weights=weights_path, device=CPU)
    (model_directory,) = source.folder.parents[1].glob("*__finetuned")
    assert Model.from_path(model_directory).plan.architecture == source.plan.architecture
