"""Compare methods over patients and runs. A `scores` table has the columns patient, case, seed and the metrics."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import stdtrit

SIGNIFICANCE_LEVEL = 0.05
POWER = 0.8
"""The probability with which a required sample size detects the difference."""
_MIN_P_VALUE = 1e-12
_MAX_SAMPLE_SIZE = 10**6


def average_per_patient(scores: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return a (patients, seeds) table of `metric`, averaged over each case's labels, then over the patient's cases."""
    case_means = scores.groupby(["patient", "seed", "case"])[metric].mean()
    return case_means.groupby(["patient", "seed"]).mean().unstack("seed")


def compute_overall_mean(scores: pd.DataFrame, metric: str) -> float:
    """Return the value that reports show: `metric` averaged over patients, then over seeds. NaN if a seed lacks it."""
    return float(average_per_patient(scores, metric).mean().mean(skipna=False))


class SampleVariances(NamedTuple):
    """The variances of a design in which patients are crossed with methods, and runs are nested in methods.

    Each array has two entries, the method's and the baseline's. `run` and `residual` are 0 if either has one run.
    """

    patient_count: int
    run_counts: np.ndarray
    patient: float
    """The variance of the patients' differences, each averaged over runs."""
    run: np.ndarray
    """The variance of the runs' means over patients."""
    residual: np.ndarray
    """The mean square of the interaction of patients and runs. It contributes to both `patient` and `run`."""

    def compute_margin(self, tail_probability: float) -> float:
        """Return the error of the mean difference that chance exceeds, in one direction, with `tail_probability`.

        Each factor's standard error is multiplied by its own t quantile before the squares are added. One quantile
        with Satterthwaite's degrees of freedom is too small whenever two or three runs agree by chance.
        """

        def compute_squared_margin(variance: float, degrees_of_freedom: float) -> float:
            return float(stdtrit(degrees_of_freedom, tail_probability) ** 2 * variance)

        squared_margin = compute_squared_margin(self.patient / self.patient_count, self.patient_count - 1)
        if self.run.any():
            run_variances = self.run / self.run_counts
            pooled_dof = self.run_counts.sum() - 2
            # Welch's (1947) degrees of freedom, since one method may vary more between runs than the other.
            welch_dof = run_variances.sum() ** 2 / (run_variances**2 / (self.run_counts + 1)).sum() - 2
            run_term = compute_squared_margin(run_variances.sum(), min(welch_dof, pooled_dof))
            residual_variance = (self.residual / self.run_counts).sum() / self.patient_count
            residual_term = compute_squared_margin(residual_variance, pooled_dof * (self.patient_count - 1))
            squared_margin += max(0.0, run_term - residual_term)  # both factors include the residual
        return math.sqrt(squared_margin)

    def extrapolate(self, patient_count: int, run_counts: np.ndarray) -> "SampleVariances":
        """Return the variances to expect with `patient_count` patients and `run_counts` runs."""
        patient_component = max(0.0, self.patient - (self.residual / self.run_counts).sum())
        run_components = np.maximum(0.0, self.run - self.residual / self.patient_count)
        return SampleVariances(
            patient_count=patient_count,
            run_counts=run_counts,
            patient=patient_component + (self.residual / run_counts).sum(),
            run=run_components + self.residual / patient_count,
            residual=self.residual,
        )


@dataclass(frozen=True)
class PairedDifference:
    """Method minus baseline on the same patients, with its 95% interval. With one patient, the interval is NaN."""

    mean: float
    low: float
    high: float
    p_value: float
    """Two-sided, and below `SIGNIFICANCE_LEVEL` exactly if the interval excludes zero."""
    variances: SampleVariances

    @property
    def compares_methods(self) -> bool:
        """Whether both sides have several runs. If not, the interval holds only for the trained models."""
        return bool(self.variances.run_counts.min() > 1)

    def estimate_required_patients(self, level: float) -> float:
        """Return the next larger patient count at which these runs detect `mean` at `level`, or infinity."""
        variances = self.variances
        return self._find_sample_size(
            variances.patient_count + 1, lambda count: variances.extrapolate(count, variances.run_counts), level
        )

    def estimate_required_runs(self, level: float) -> float:
        """Return the next larger run count at which these patients detect `mean` at `level`, or infinity.

        The result is NaN unless `compares_methods`.
        """
        if not self.compares_methods:
            return math.nan
        variances = self.variances
        return self._find_sample_size(
            int(variances.run_counts.min()) + 1,
            lambda count: variances.extrapolate(variances.patient_count, np.maximum(count, variances.run_counts)),
            level,
        )

    def _find_sample_size(self, minimum: int, get_variances: Callable[[int], SampleVariances], level: float) -> float:
        """Return the smallest size from `minimum` on whose variances give a test at `level` the power `POWER`."""
        if self.variances.patient_count < 2:
            return math.nan

        def has_power(size: int) -> bool:
            variances = get_variances(size)
            return abs(self.mean) > variances.compute_margin(level / 2) + variances.compute_margin(1 - POWER)

        size = bisect_left(range(_MAX_SAMPLE_SIZE), True, lo=minimum, key=has_power)
        return size if size < _MAX_SAMPLE_SIZE else math.inf


def compute_paired_difference(method: pd.DataFrame, baseline: pd.DataFrame) -> PairedDifference:
    """Compare two results of `average_per_patient`, with patients and runs as random factors.

    Runs are not paired by seed, and their counts may differ. If either side has one run, the interval is the paired t
    interval over patients.

    Raises:
        ValueError: If `method` and `baseline` do not have scores for the same patients in every run.
    """
    tables = [method.to_numpy(), baseline.to_numpy()]
    is_scored = ~np.isnan(tables[0][:, 0])
    if not method.index.equals(baseline.index) or (np.isnan(np.hstack(tables)) == is_scored[:, None]).any():
        raise ValueError("`method` and `baseline` must have scores for the same patients in every run.")
    tables = [table[is_scored] for table in tables]
    differences = tables[0].mean(axis=1) - tables[1].mean(axis=1)
    mean = float(differences.mean())
    variances = _compute_sample_variances(tables, differences)
    margin = variances.compute_margin(SIGNIFICANCE_LEVEL / 2)
    return PairedDifference(mean, mean - margin, mean + margin, _compute_p_value(mean, variances), variances)


def _compute_sample_variances(tables: Sequence[np.ndarray], differences: np.ndarray) -> SampleVariances:
    """Return the variances of two (patients, runs) arrays, given the `differences` of their row means."""
    patient_count = len(differences)
    run_counts = np.array([table.shape[1] for table in tables])
    run_variances = np.zeros(2)
    residual_variances = np.zeros(2)
    if patient_count > 1 and run_counts.min() > 1:
        for index, table in enumerate(tables):
            run_means = table.mean(axis=0)
            run_variances[index] = run_means.var(ddof=1)
            residual_variances[index] = (table - run_means).var(axis=1, ddof=1).sum() / (patient_count - 1)
    patient_variance = float(differences.var(ddof=1)) if patient_count > 1 else math.nan
    return SampleVariances(patient_count, run_counts, patient_variance, run_variances, residual_variances)


def _compute_p_value(mean: float, variances: SampleVariances) -> float:
    """Return the two-sided level at which the interval around `mean` reaches zero."""

    def compute_excess_margin(log_level: float) -> float:
        return variances.compute_margin(math.exp(log_level) / 2) - abs(mean)

    if variances.patient_count < 2 or compute_excess_margin(0.0) >= 0:
        return 1.0
    if compute_excess_margin(math.log(_MIN_P_VALUE)) <= 0:
        return _MIN_P_VALUE
    return math.exp(brentq(compute_excess_margin, math.log(_MIN_P_VALUE), 0.0))


class Verdict(NamedTuple):
    """The result of one comparison among several with the same baseline."""

    sign: int
    """1 if the method is significantly better than the baseline, -1 if worse, and 0 if the result is inconclusive."""
    adjusted_p_value: float


def decide_verdicts(differences: Sequence[PairedDifference]) -> list[Verdict]:
    """Test `differences` with Holm's correction, so that `SIGNIFICANCE_LEVEL` bounds the risk of any false verdict."""
    verdicts = {}
    adjusted_p_value = 0.0
    for rank, (index, difference) in enumerate(sorted(enumerate(differences), key=lambda item: item[1].p_value)):
        adjusted_p_value = min(1.0, max(adjusted_p_value, (len(differences) - rank) * difference.p_value))
        sign = int(np.sign(difference.mean)) if adjusted_p_value < SIGNIFICANCE_LEVEL else 0
        verdicts[index] = Verdict(sign, adjusted_p_value)
    return [verdicts[index] for index in range(len(differences))]


def compute_gap_closed(method: float, baseline: float, ceiling: float) -> float:
    """Return the fraction of the gap from `baseline` to `ceiling` that `method` closes, or NaN if there is no gap."""
    if ceiling > baseline:
        return (method - baseline) / (ceiling - baseline)
    return math.nan
