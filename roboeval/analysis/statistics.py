"""Is b better than a? Tests, intervals, and how many episodes it would take to know."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from roboeval.store.score import wilson_interval

ALPHA = 0.05
_POWER = 0.8
_FEW = 40
"""Up to this many rewards are tested by permutation. They are often a handful of distinct values,
for which a t-test on few episodes is far too sure."""


@dataclass(frozen=True)
class Evidence:
    """About the mean of b minus the mean of a."""

    test: str
    difference: float
    interval: tuple[float, float] | None
    p_value: float | None
    variance: float
    """Of the difference that one episode of each gives."""

    def episodes_needed(self, alpha: float) -> int | None:
        """Of each run, to see a difference of this size four times in five."""
        if math.isclose(self.difference, 0, abs_tol=1e-12):
            return None
        z = stats.norm.isf(alpha / 2) + stats.norm.ppf(_POWER)
        # No exact test can reach alpha with fewer than log2(2 / alpha) disagreements.
        needed: float = z**2 * self.variance / self.difference**2 + math.log2(2 / alpha)
        return math.ceil(needed)


def untested(difference: float) -> Evidence:
    return Evidence("none", difference, None, None, 0.0)


def paired_success(a: np.ndarray, b: np.ndarray) -> Evidence:
    """McNemar's exact test, and Newcombe's interval for paired proportions."""
    gained, lost = int((b & ~a).sum()), int((a & ~b).sum())
    both, neither = int((a & b).sum()), int((~a & ~b).sum())
    p_value = stats.binomtest(gained, gained + lost).pvalue if gained + lost else 1.0
    cross = float(both * neither - gained * lost)
    cross = max(cross - len(a) / 2, 0) if cross > 0 else cross
    margins = math.prod(int(side.sum()) for side in (a, ~a, b, ~b))
    interval = _newcombe(a, b, correlation=cross / math.sqrt(margins) if margins else 0)
    changes = b.astype(float) - a
    return Evidence("exact McNemar", changes.mean(), interval, p_value, changes.var())


def unpaired_success(a: np.ndarray, b: np.ndarray) -> Evidence:
    p_value = stats.fisher_exact([[side.sum(), (~side).sum()] for side in (a, b)]).pvalue
    interval = _newcombe(a, b, correlation=0)
    return Evidence("Fisher", b.mean() - a.mean(), interval, p_value, a.var() + b.var())


def _newcombe(a: np.ndarray, b: np.ndarray, correlation: float) -> tuple[float, float]:
    (a_low, a_high), (b_low, b_high) = (wilson_interval(each.mean(), len(each)) for each in (a, b))

    def combined(x: float, y: float) -> float:
        return math.sqrt(max(x**2 - 2 * correlation * x * y + y**2, 0))

    difference = b.mean() - a.mean()
    return (
        difference - combined(b.mean() - b_low, a_high - a.mean()),
        difference + combined(b_high - b.mean(), a.mean() - a_low),
    )


def paired_reward(a: np.ndarray, b: np.ndarray) -> Evidence:
    changes = b - a
    count, mean = len(changes), changes.mean()
    if count < 2:
        return untested(mean)
    variance = changes.var(ddof=1)
    interval, p_value = _student(mean, variance / count, count - 1)
    moved = changes[changes != 0]
    if len(moved) > _FEW:
        return Evidence("paired t", mean, interval, p_value, variance)
    p_value = _permuted((moved,), np.mean, "samples") if len(moved) > 1 else 1.0
    return Evidence("paired permutation", mean, interval, p_value, variance)


def unpaired_reward(a: np.ndarray, b: np.ndarray) -> Evidence:
    difference = b.mean() - a.mean()
    if min(len(a), len(b)) < 2:
        return untested(difference)
    variance = a.var(ddof=1) + b.var(ddof=1)
    errors = [each.var(ddof=1) / len(each) for each in (a, b)]
    spread = errors[0] ** 2 / (len(a) - 1) + errors[1] ** 2 / (len(b) - 1)
    interval, p_value = _student(
        difference, sum(errors), sum(errors) ** 2 / spread if spread else 1
    )
    if min(len(a), len(b)) > _FEW:
        return Evidence("Welch", difference, interval, p_value, variance)
    # Permutation assumes equal spreads and Welch's test assumes enough data, so both must agree.
    permuted = _permuted((a, b), lambda x, y, axis: y.mean(axis) - x.mean(axis), "independent")
    return Evidence("Welch and permutation", difference, interval, max(p_value, permuted), variance)


def _student(mean: float, variance: float, freedom: float) -> tuple[tuple[float, float], float]:
    if not variance:
        return (mean, mean), float(mean == 0)
    half = stats.t.isf(ALPHA / 2, freedom) * math.sqrt(variance)
    return (mean - half, mean + half), 2 * stats.t.sf(abs(mean) / math.sqrt(variance), freedom)


def _permuted(samples: tuple[np.ndarray, ...], statistic: Any, kind: str) -> float:
    result = stats.permutation_test(
        samples,
        statistic,
        permutation_type=kind,
        vectorized=True,
        n_resamples=4999,
        batch=1000,
        rng=0,
    )
    return float(result.pvalue)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false verdict among them stays under alpha."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, position in enumerate(np.argsort(p_values)):
        highest = max(highest, (len(p_values) - rank) * p_values[position])
        adjusted[position] = min(highest, 1.0)
    return adjusted
