import itertools

import numpy as np
import pandas as pd
import pytest

from nnunet_wtext.errors import WtextError
from nnunet_wtext.evaluation.metrics import METRICS, Scores, score
from nnunet_wtext.evaluation.statistics import average_per_patient, compute_overall_mean, compute_paired_difference
from nnunet_wtext.reporting.alignment import align_scores

HIT = Scores(dice=0.8, jaccard=0.6, hd95=3.0, asd=1.0, assd=1.0, nsd=0.9)
MISS = Scores(dice=0.0, jaccard=0.0, hd95=50.0, asd=50.0, assd=50.0, nsd=0.0, miss=True)


def make_row(method, case, scores, *, label="lesion", seed=1, **columns):
    keys = {"method": method, "labels": 3, "seed": seed, "patient": case // 2, "case": case, "label": label}
    return keys | scores._asdict() | columns


def test_correctly_empty_prediction_is_perfect_only_where_another_run_has_a_false_positive():
    scores_by_method = {"baseline": [HIT, MISS, Scores()], "method": [HIT, Scores(), Scores()]}
    rows = [make_row(method, *item) for method, scores in scores_by_method.items() for item in enumerate(scores)]
    aligned = align_scores(pd.DataFrame(rows))
    np.testing.assert_array_equal(aligned["dice"], [0.8, 0, np.nan, 0.8, 1, np.nan])
    np.testing.assert_array_equal(aligned["hd95"], [3, 50, np.nan, 3, 0, np.nan])
    assert aligned["both_empty"].tolist() == [False, False, True, False, True, True]


def test_paired_difference_equals_the_difference_of_the_means_for_every_metric():
    rng = np.random.default_rng(0)

    def draw_mask():
        return (rng.random((4, 4)) < 0.5) & (rng.random() < 0.5)

    rows = []
    for case, label in itertools.product(range(7), ("organ", "lesion")):
        reference = draw_mask()
        for method, seed in (("baseline", 1), ("baseline", 2), ("baseline", 3), ("method", 2), ("method", 7)):
            rows.append(make_row(method, case, score(reference, draw_mask(), (1, 2)), label=label, seed=seed))
    rows.append(make_row("method", 0, MISS, label="undeclared", seed=7))
    rows.append(make_row("method", 99, HIT, seed=7))

    (_, baseline), (_, method) = align_scores(pd.DataFrame(rows)).groupby("method")

    assert set(method["case"]) == set(range(7))
    for metric in METRICS:
        tables = [average_per_patient(scores, metric) for scores in (method, baseline)]
        expected = compute_overall_mean(method, metric) - compute_overall_mean(baseline, metric)
        assert compute_paired_difference(*tables).mean == pytest.approx(expected)


def test_metric_that_one_run_did_not_store_has_no_mean():
    rows = [make_row("method", 0, HIT, hd95_voxels=2.0), make_row("method", 1, MISS, hd95_voxels=9.0)]
    rows += [make_row("method", 0, HIT, seed=2), make_row("method", 1, Scores(), seed=2)]
    aligned = align_scores(pd.DataFrame(rows))
    np.testing.assert_array_equal(aligned["hd95_voxels"], [2, 9, np.nan, np.nan])
    assert np.isnan(compute_overall_mean(aligned, "hd95_voxels"))


def test_only_empty_masks_raise():
    with pytest.raises(WtextError, match="every reference and prediction is empty"):
        align_scores(pd.DataFrame([make_row("method", 0, Scores())]))
