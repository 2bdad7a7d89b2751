import pytest
import torch

from tests.helpers import make_trainer
from tests.training.helpers import convert_labels_to_regions


@pytest.mark.parametrize("kind", ["Supervised", "WTBCP", "PatchFree"])
@pytest.mark.parametrize("use_regions", [False, True])
def test_background_logit_suppresses_the_initial_foreground(dataset, kind, use_regions):
    if use_regions:
        convert_labels_to_regions(dataset)
    trainer = make_trainer(kind, background_logit=12)
    trainer.initialize()
    trainer.set_deep_supervision_enabled(False)
    logits = trainer.model(torch.randn(1, 1, 24, 24, 24))
    probabilities = trainer.criterion.to_probabilities(logits)
    assert trainer.criterion.select_foreground(probabilities).mean() < 0.01
