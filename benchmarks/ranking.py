"""Measure how well `wtext rank` finds the scans that a model segments badly.

    python benchmarks/ranking.py MODEL SCANS MASKS

The model must not have trained on SCANS. MASKS holds their reference masks, and may hold others too.
"""

import sys
import tempfile
from pathlib import Path

from nnunet_wtext.evaluation.folders import evaluate
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.inference.rank import rank


def build_report(model: Path, scans: Path, masks: Path) -> str:
    """Return the rank correlation of disagreement with error, and the mean Dice of the ten top-ranked scans."""
    table = rank(model, scans)[0].set_index("case")
    with tempfile.TemporaryDirectory() as output_directory:
        predict(model, scans, output_directory)
        scores = evaluate(masks, Path(output_directory), cases=list(table.index))
    table["dice"] = scores.groupby("case")["dice"].mean()
    spearman = -table["disagreement"].corr(table["dice"], method="spearman")
    duplicate_count = (table["twin_of"] != "").sum()
    dice = 100 * table["dice"]
    return (
        f"Spearman with 1 - Dice: {spearman:.2f} over {len(table)} scans, {duplicate_count} of them near-duplicates. "
        f"Mean Dice of the first ten: {dice[:10].mean():.1f}; of all: {dice.mean():.1f}."
    )


if __name__ == "__main__":
    print(build_report(*map(Path, sys.argv[1:])))
