"""Compare the masks of `wtext predict` with those of nnU-Net's own command, for a trained model.

    python benchmarks/agreement.py MODEL SCANS WORK_DIRECTORY [flags of wtext predict]

SCANS must follow nnU-Net's file naming. Its masks are kept in WORK_DIRECTORY, so a second call runs only `wtext`.
"""

import sys
from pathlib import Path

import pandas as pd
from measurement import run_command

from nnunet_wtext.datasets.dataset_json import DATASET_JSON
from nnunet_wtext.evaluation.folders import evaluate


def build_report(model: Path, scans: Path, work_directory: Path, *flags: str) -> str:
    """Return the mean and minimum Dice of each label, and the quality flags that `wtext predict` raised."""
    nnunet_masks = work_directory / "nnunet"
    wtext_masks = work_directory / "wtext"
    if not nnunet_masks.exists():
        folds = [directory.name.removeprefix("fold_") for directory in model.glob("fold_*")]
        nnunet_flags = ("-f", *folds, "-device", "cpu", "-npp", 1, "-nps", 1)
        run_command("nnUNetv2_predict_from_modelfolder", "-m", model, "-i", scans, "-o", nnunet_masks, *nnunet_flags)
    run_command("wtext", "predict", "-m", model, "-i", scans, "-o", wtext_masks, "--device", "cpu", *flags)
    scores = evaluate(nnunet_masks, wtext_masks, dataset_json=model / DATASET_JSON)
    dice = scores.groupby("label")["dice"].agg(["mean", "min"])
    quality_flags = pd.read_csv(wtext_masks / "summary.csv")["flags"]
    return (
        f"{dice.round(4).to_string()}\n"
        f"{quality_flags.count()} of {len(quality_flags)} scans are flagged: {list(quality_flags.dropna())}"
    )


if __name__ == "__main__":
    print(build_report(*map(Path, sys.argv[1:4]), *sys.argv[4:]))
