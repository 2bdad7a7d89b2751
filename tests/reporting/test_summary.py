"""The summary of a report, and the tables and verdicts that are derived from it."""

import numpy as np
import pandas as pd

from nnunet_wtext.evaluation.metrics import METRICS
from nnunet_wtext.reporting.alignment import align_scores
from nnunet_wtext.reporting.report_data import COST_COLUMNS
from nnunet_wtext.reporting.summary import summarize_scores
from nnunet_wtext.reporting.tables import format_paper_table, format_summary_tables, render_latex, render_markdown
from nnunet_wtext.reporting.verdicts import format_verdicts

MEAN_DICE = {"supervised": 0.6, "bcp": 0.5, "wtbcp-lf": 0.61, "wtbcp": 0.75, "all-labels": 0.8}
DICE_NOISE = {"bcp": 0.001, "wtbcp-lf": 0.3, "wtbcp": 0.001}


def make_score_row(method, patient_id, case, value):
    """Return a row in which every metric has `value`."""
    return {
        "method": method,
        "labels": 9 if method == "all-labels" else 3,
        "seed": 1,
        "patient": patient_id,
        "case": case,
        "label": "organ",
        "miss": False,
        **dict.fromkeys(METRICS, value),
    }


def make_scores(methods, seeds=(1,)):
    """Return the scores of 6 patients, who alternate above and below each method's `MEAN_DICE`."""
    rows = []
    for method in methods:
        for index in range(6):
            dice = MEAN_DICE[method] + DICE_NOISE.get(method, 0) * (-1) ** index
            rows.append(make_score_row(method, patient_id=index, case=index, value=dice))
    return align_scores(pd.concat([pd.DataFrame(rows).assign(seed=seed) for seed in seeds], ignore_index=True))


def make_summary(scores):
    runs = scores.drop_duplicates(["method", "seed"]).assign(**dict.fromkeys(COST_COLUMNS, 1))
    return summarize_scores(runs, scores, methods=list(MEAN_DICE), baseline="supervised", ceiling="all-labels")


def test_gap_closed_is_relative_to_baseline_and_ceiling():
    summary = make_summary(make_scores(MEAN_DICE))
    np.testing.assert_allclose(summary["gap_closed"], [np.nan, -0.5, 0.05, 0.75, np.nan])


def test_verdicts_distinguish_worse_inconclusive_and_better():
    worse, inconclusive, better = format_verdicts(make_summary(make_scores(MEAN_DICE, (1, 2))), "supervised")
    assert "the baseline wins" in worse
    assert "inconclusive" in inconclusive
    assert "6 patients and 2 seeds cannot tell that from chance among 3 comparisons" in inconclusive
    assert better == (
        "With 3 labelled cases, wtbcp beats supervised by 15.0 Dice points (95% interval 14.9 to 15.1). "
        "6 patients and 2 seeds are enough to tell."
    )


def test_one_seed_gives_a_statement_about_two_models_only():
    summary = make_summary(make_scores(["supervised", "wtbcp"]))
    (verdict,) = format_verdicts(summary, "supervised")
    assert summary["scope"][1] == "models"
    assert "the model of wtbcp scores higher than that of supervised by 15.0 Dice points" in verdict
    assert verdict.endswith("these two models only: a verdict on their methods needs at least two runs of each.")


def test_gain_within_the_variation_between_runs_is_inconclusive_and_needs_more_seeds():
    scores = make_scores(["supervised", "wtbcp"], seeds=(1, 2, 3))
    scores["dice"] += 0.1 * (scores["seed"] - 2)
    (verdict,) = format_verdicts(make_summary(scores), "supervised")
    assert "inconclusive" in verdict
    assert verdict.endswith("a difference of this size needs about 9 seeds.")


def test_paper_table_has_both_units_and_the_budget_as_a_percentage():
    scores = make_scores(["supervised", "all-labels"], seeds=(1, 2)).assign(jaccard=0.5, hd95=7.0, asd=2.0)
    scores["dice"] += 0.02 * (scores["seed"] - 1)
    scores.loc[scores["method"] == "supervised", ["hd95_voxels", "asd_voxels"]] = [11.2, 3.2]
    table = format_paper_table(make_summary(scores), scores, training_case_count=9)
    assert render_markdown(table).splitlines()[::2] == [
        "| Labels | Method | Dice | Jaccard | HD95 (mm) | ASD (mm) | HD95 (voxels) | ASD (voxels) |",
        "| 3 (33.3%) | supervised | 61.00 ± 1.41 | 50.00 ± 0.00 | 7.00 ± 0.00 | 2.00 ± 0.00 | 11.20 ± 0.00 "
        "| 3.20 ± 0.00 |",
    ]
    assert table[2][-2:] == ["n/a", "n/a"]
    assert r"9 (100\%) & all-labels & 81.00 $\pm$ 1.41 &" in render_latex(table)


def test_inconclusive_verdict_gives_the_required_patient_count():
    scores = make_scores(["supervised", "wtbcp-lf"])
    scores.loc[scores["method"] == "wtbcp-lf", "dice"] += 0.09
    (verdict,) = format_verdicts(make_summary(scores), "supervised")
    assert "6 patients cannot tell that from chance: a difference of this size needs about 87 patients." in verdict


def test_verdict_without_baseline_gives_the_dice():
    verdict, remark = format_verdicts(make_summary(make_scores(["wtbcp"])), "supervised")
    assert verdict == "With 3 labelled cases, wtbcp has a Dice of 75.00. This rests on one seed."
    assert remark.startswith("Nothing is compared")


def test_tables_weight_patients_equally_whatever_their_scan_count():
    cases = [("a", "a1", 0.9), ("a", "a2", 0.9), ("a", "a3", 0.9), ("b", "b1", 0.5)]
    scores = align_scores(pd.DataFrame([make_score_row("supervised", *case) for case in cases]))
    tables = format_summary_tables(make_summary(scores), scores)
    assert tables["Accuracy"][1][2] == "70.0"
    assert tables["Dice per label"][1][2] == "70.0"
