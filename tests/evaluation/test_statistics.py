import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from nnunet_wtext.evaluation.statistics import average_per_patient, compute_paired_difference, decide_verdicts

SIMULATION_COUNT = 1000


def simulate_dice(rng, seed_count, *, patient_count=40, gain=0.0, run_sd=0.5, patient_sd=1.5, interaction_share=0.5):
    """Return one method's (patients, seeds) table of Dice points.

    `interaction_share` is the share of the patient noise's variance that all runs of the method have in common.
    """
    difficulty = np.linspace(60, 90, patient_count)[:, None]
    interaction = rng.normal(0, patient_sd * math.sqrt(interaction_share), (patient_count, 1))
    residual = rng.normal(0, patient_sd * math.sqrt(1 - interaction_share), (patient_count, seed_count))
    return pd.DataFrame(difficulty + gain + interaction + residual + rng.normal(0, run_sd, seed_count))


def simulate_signs(seed_count, *, gain=0.0, method_count=1, simulation_count=SIMULATION_COUNT, **noise):
    """Return a (simulations, methods) array of the verdicts on methods that exceed the baseline by `gain`."""
    rng = np.random.default_rng(0)
    signs = []
    for _ in range(simulation_count):
        baseline = simulate_dice(rng, seed_count, **noise)
        methods = [simulate_dice(rng, seed_count, gain=gain, **noise) for _ in range(method_count)]
        verdicts = decide_verdicts([compute_paired_difference(method, baseline) for method in methods])
        signs.append([verdict.sign for verdict in verdicts])
    return np.array(signs)


@pytest.mark.parametrize("run_sd", [0, 0.5])
@pytest.mark.parametrize("seed_count", [2, 3, 5])
def test_equal_methods_get_at_most_6_percent_false_verdicts(seed_count, run_sd):
    assert np.mean(simulate_signs(seed_count, run_sd=run_sd) != 0) <= 0.06


def test_five_equal_methods_get_at_most_6_percent_of_reports_with_a_false_verdict():
    assert np.mean(simulate_signs(3, method_count=5, simulation_count=400).any(axis=1)) <= 0.06


def test_gain_of_2_points_is_found_with_3_seeds_and_40_patients():
    assert np.mean(simulate_signs(3, gain=2) == 1) >= 0.8


@pytest.mark.parametrize("baseline_seed_count", [1, 3])
def test_single_run_gives_the_paired_t_test_and_no_verdict_on_methods(baseline_seed_count):
    rng = np.random.default_rng(0)
    method = simulate_dice(rng, 1, patient_count=6, gain=1)
    baseline = simulate_dice(rng, baseline_seed_count, patient_count=6)
    difference = compute_paired_difference(method, baseline)
    t_test = stats.ttest_rel(method[0], baseline.mean(axis=1))
    assert (difference.low, difference.high) == pytest.approx(t_test.confidence_interval())
    assert difference.p_value == pytest.approx(t_test.pvalue)
    assert not difference.compares_methods


def test_run_noise_alone_gives_the_two_sample_t_test_over_runs():
    run_means = np.array([80.0, 81.0, 83.0])
    method = pd.DataFrame(np.arange(5)[:, None] + run_means + 4)
    baseline = pd.DataFrame(np.arange(5)[:, None] + run_means)
    difference = compute_paired_difference(method, baseline)
    t_test = stats.ttest_ind(run_means + 4, run_means)
    assert (difference.low, difference.high) == pytest.approx(t_test.confidence_interval())
    assert difference.p_value == pytest.approx(t_test.pvalue)
    assert difference.compares_methods


def test_holm_correction_multiplies_the_sorted_p_values_and_keeps_their_order():
    rng = np.random.default_rng(0)
    baseline = simulate_dice(rng, 3)
    differences = [compute_paired_difference(simulate_dice(rng, 3, gain=gain), baseline) for gain in (0, -9, 3)]
    largest, smallest, middle = (difference.p_value for difference in differences)
    verdicts = decide_verdicts(differences)
    assert [verdict.adjusted_p_value for verdict in verdicts] == pytest.approx([largest, 3 * smallest, 2 * middle])
    assert [verdict.sign for verdict in verdicts] == [0, -1, 1]


def test_required_sample_sizes_exceed_those_of_an_inconclusive_comparison():
    rng = np.random.default_rng(0)
    inconclusive_count = 0
    for _ in range(100):
        seed_count = int(rng.integers(1, 4))
        patient_count = int(rng.integers(2, 8))
        method, baseline = (simulate_dice(rng, seed_count, patient_count=patient_count, gain=gain) for gain in (3, 0))
        difference = compute_paired_difference(method, baseline)
        assert (difference.p_value >= 0.05) == (difference.low <= 0 <= difference.high)
        if difference.p_value >= 0.05:
            inconclusive_count += 1
            assert difference.estimate_required_patients(0.05) > patient_count
            assert seed_count == 1 or difference.estimate_required_runs(0.05) > seed_count
    assert inconclusive_count > 20


def test_required_patient_count_has_80_percent_power_under_the_noncentral_t_distribution():
    differences = pd.DataFrame([-3.0, -1.0, 0.0, 2.0, 3.0, 5.0])
    count = compute_paired_difference(differences, 0 * differences).estimate_required_patients(0.05)
    noncentrality = differences[0].mean() / differences[0].std() * math.sqrt(count)
    assert stats.nct.sf(stats.t.ppf(0.975, count - 1), count - 1, noncentrality) == pytest.approx(0.8, abs=0.01)


def test_more_patients_cannot_replace_runs():
    baseline = pd.DataFrame(np.arange(5)[:, None] + np.array([80.0, 81.0, 83.0]))
    difference = compute_paired_difference(baseline + 2, baseline)
    assert difference.estimate_required_patients(0.05) == math.inf
    assert difference.estimate_required_runs(0.05) == 11  # the two-sample t test's size for an effect of 2 / 1.53


def test_patient_without_a_score_on_one_side_raises():
    scores = pd.DataFrame({"patient": [1, 2], "case": [1, 2], "seed": 1, "dice": [0.5, 0.6]})
    incomplete_scores = scores.assign(dice=[0.5, math.nan])
    with pytest.raises(ValueError, match="same patients"):
        compute_paired_difference(average_per_patient(scores, "dice"), average_per_patient(incomplete_scores, "dice"))
