import pandas as pd
import pytest

from nnunet_wtext.reporting.methods_text import build_methods_text
from nnunet_wtext.reporting.report_data import ReportData
from tests.reporting.test_summary import make_scores, make_summary

OPTIONS = {
    "optimizer": "adamw",
    "learning_rate": 0.001,
    "warmup": 0.1,
    "ema_decay": 0.99,
    "confidence": 0.95,
    "pseudo_weight": 1,
    "paste_share": 0.5,
}


def describe_report(trainer="nnUNetTrainerBCP", options=OPTIONS, methods=("supervised", "bcp"), seeds=(1,)):
    """Return the methods text, followed by its references."""
    settings = {
        "trainer": trainer,
        "network": "PlainConvUNet",
        "features": [8, 16],
        "patch_size": [16, 16],
        "spacing": [1, 1],
        "batch_size": 2,
        "steps": 100,
        "epochs": 1,
        "mirrored": False,
        "teacher": bool(options),
        "options": options,
    }
    scores = make_scores(methods, seeds)
    data = ReportData(
        title="",
        runs=pd.DataFrame(),
        scores=scores,
        methods=methods,
        baseline="supervised",
        design="",
        reference_paths={},
        image_paths={},
        prediction_paths={},
        tolerance=2,
        training_settings={"supervised": settings},
    )
    text, references = build_methods_text(data, make_summary(scores))
    return " ".join([text, *references])


@pytest.mark.parametrize(
    "trainer, options, expected, unexpected",
    [
        ("nnUNetTrainerMeanTeacher", OPTIONS, ["squared error", "decay of 0.99", "NeurIPS 2017"], "copy-paste"),
        ("nnUNetTrainerCPS", OPTIONS, ["two differently initialised networks", "CVPR 2021"], "teacher"),
        ("nnUNetTrainerUniMatch", OPTIONS | {"ema_decay": 0}, ["at least 0.95", "weak-to-strong"], "teacher"),
        ("nnUNetTrainerMyBCP", OPTIONS, ["the step that nnUNetTrainerMyBCP defines"], "copy-paste"),
        ("nnUNetTrainer_PGPS", {}, ["ran the trainer nnUNetTrainer_PGPS for 100 steps"], "we trained"),
    ],
)
def test_each_trainer_is_described_by_its_own_method(trainer, options, expected, unexpected):
    text = describe_report(trainer, options)
    assert [phrase for phrase in expected if phrase not in text] == []
    assert unexpected not in text


def test_statistics_are_described_as_they_were_computed():
    single_run = describe_report()
    assert "describes the trained models, not their methods" in single_run
    assert "random factors" not in single_run
    assert "Holm" not in single_run
    several_runs = describe_report(methods=("supervised", "bcp", "wtbcp"), seeds=(1, 2, 3))
    assert "3 random seeds" in several_runs
    assert "patients and runs as random factors" in several_runs
    assert "Holm" in several_runs
    assert "single run" not in several_runs
