"""Tests of whether b is better than a: for samples of a fixed size, and for a race's."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from scipy import special, stats

from roboeval.store.score import wilson_interval

ALPHA = 0.05
POWER = 0.8
_FEW = 40
"""Up to this many rewards are tested by permutation. They are often a handful of distinct values,
for which a t-test on few episodes is far too sure."""
_DRAWS, _BATCH, _ENOUGH_HITS = 5000, 250, 200
ANYTIME_TEST = "anytime-valid"

Entrant = TypeVar("Entrant")


@dataclass(frozen=True)
class Evidence:
    """The result of a test of the mean of b minus the mean of a."""

    test: str
    difference: float
    interval: tuple[float, float] | None
    p_value: float | None
    variance: float
    """Of the difference that one episode of each gives."""

    def episodes_needed(self, alpha: float) -> int | None:
        """The episodes of each run that show a difference of this size four times in five."""
        if math.isclose(self.difference, 0, abs_tol=1e-12):
            return None
        z = stats.norm.isf(alpha / 2) + stats.norm.ppf(POWER)
        # No exact test can reach alpha with fewer than log2(2 / alpha) disagreements.
        needed: float = z**2 * self.variance / self.difference**2 + math.log2(2 / alpha)
        return math.ceil(needed)


def untested(difference: float) -> Evidence:
    """A difference that no test applies to."""
    return Evidence("none", difference, None, None, 0.0)


def paired_success(a: np.ndarray, b: np.ndarray) -> Evidence:
    """Test paired successes, bool [n] each.

    McNemar's exact test, and Newcombe's interval for paired proportions.
    """
    gained, lost = int((b & ~a).sum()), int((a & ~b).sum())
    both, neither = int((a & b).sum()), int((~a & ~b).sum())
    p_value = _mcnemar(gained, lost)
    cross = float(both * neither - gained * lost)
    cross = max(cross - len(a) / 2, 0) if cross > 0 else cross
    margins = math.prod(int(side.sum()) for side in (a, ~a, b, ~b))
    interval = _newcombe(a, b, correlation=cross / math.sqrt(margins) if margins else 0)
    changes = b.astype(float) - a
    return Evidence("exact McNemar", changes.mean(), interval, p_value, changes.var())


@functools.lru_cache(maxsize=1 << 16)  # The pairs of a large sweep have few different counts.
def _mcnemar(gained: int, lost: int) -> float:
    return float(stats.binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0


def unpaired_success(a: np.ndarray, b: np.ndarray) -> Evidence:
    """Test unpaired successes, bool [n] and [m], with Fisher's test and Newcombe's interval."""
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


def paired_reward(a: np.ndarray, b: np.ndarray, alpha: float = ALPHA) -> Evidence:
    """Test paired rewards, [n] each. `alpha` is the lowest level that p will be held to."""
    changes = b - a
    count, mean = len(changes), changes.mean()
    if count < 2:
        return untested(mean)
    variance = changes.var(ddof=1)
    interval, p_value = student(mean, variance / count, count - 1)
    moved = changes[changes != 0]
    if len(moved) > _FEW:
        return Evidence("paired t", mean, interval, p_value, variance)
    p_value = _p_of_flipped_signs(moved, alpha)
    return Evidence("paired permutation", mean, interval, p_value, variance)


def unpaired_reward(a: np.ndarray, b: np.ndarray, alpha: float = ALPHA) -> Evidence:
    """Test unpaired rewards, [n] and [m]. `alpha` is as for `paired_reward`."""
    difference = b.mean() - a.mean()
    if min(len(a), len(b)) < 2:
        return untested(difference)
    variance = a.var(ddof=1) + b.var(ddof=1)
    errors = [each.var(ddof=1) / len(each) for each in (a, b)]
    spread = errors[0] ** 2 / (len(a) - 1) + errors[1] ** 2 / (len(b) - 1)
    interval, p_value = student(difference, sum(errors), sum(errors) ** 2 / spread if spread else 1)
    # Permutation assumes equal spreads, and Welch's test is misled by skewed rewards even at
    # hundreds of episodes, so both must agree.
    permuted = _p_of_shuffled_runs(a, b, alpha)
    return Evidence("Welch and permutation", difference, interval, max(p_value, permuted), variance)


def student(mean: float, variance: float, freedom: float) -> tuple[tuple[float, float], float]:
    """Student's 95% interval and two-sided p-value, for a mean with this variance."""
    if not variance:
        return (mean, mean), float(mean == 0)
    half = stats.t.isf(ALPHA / 2, freedom) * math.sqrt(variance)
    return (mean - half, mean + half), 2 * stats.t.sf(abs(mean) / math.sqrt(variance), freedom)


def _p_of_flipped_signs(changes: np.ndarray, alpha: float) -> float:
    """Two-sided. If the policies are alike, each change was as likely to have the other sign."""
    count, seen = len(changes), abs(changes.sum()) - 1e-12 * np.abs(changes).sum()
    if 2**count <= _most_draws(alpha):
        bits = np.arange(2**count)[:, None] >> np.arange(count) & 1
        chance = float(np.mean((2 * bits - 1) @ changes >= seen))
    else:
        chance = simulated_chance(
            lambda rng, n: rng.choice([-1.0, 1.0], (n, count)) @ changes >= seen, alpha
        )
    return min(2 * chance, 1.0)


def _p_of_shuffled_runs(a: np.ndarray, b: np.ndarray, alpha: float) -> float:
    """Two-sided. If the policies are alike, each episode was as likely to be in the other run."""
    fewer, more = sorted((a, b), key=len)
    pooled, count = np.concatenate([fewer, more]), len(fewer)
    if fewer.mean() < more.mean():
        pooled = -pooled
    seen = pooled[:count].sum() - 1e-12 * np.abs(pooled).sum()

    def shuffled(rng: np.random.Generator, draws: int) -> np.ndarray:
        orders = rng.permuted(np.tile(pooled, (draws, 1)), axis=1)
        return np.asarray(orders[:, :count].sum(axis=1) >= seen)

    if math.comb(len(pooled), count) <= _most_draws(alpha):
        sums = np.sum(list(itertools.combinations(pooled, count)), axis=1)
        chance = float(np.mean(sums >= seen))
    else:
        chance = simulated_chance(shuffled, alpha)
    return min(2 * chance, 1.0)


def _most_draws(alpha: float) -> int:
    """Enough that the lowest p-value that can come of them is far below `alpha`."""
    return max(_DRAWS, math.ceil(40 / alpha))


def simulated_chance(
    happens: Callable[[np.random.Generator, int], np.ndarray], alpha: float = ALPHA
) -> float:
    """A Monte Carlo p-value, the same each time. It stops early once the event is plainly common.

    Args:
        happens: given a generator and a number of draws, whether the event occurs in each.
        alpha: the lowest level that the result will be held to.
    """
    rng, hits, draws = np.random.default_rng(0), 0, 0
    while hits < _ENOUGH_HITS and draws < _most_draws(alpha):
        hits += int(happens(rng, _BATCH).sum())
        draws += _BATCH
    return (hits + 1) / (draws + 1)


def representatives(keys: np.ndarray, count: int) -> np.ndarray:
    """The positions of `count` evenly spaced quantiles of `keys`: a sample of the same make-up."""
    ranks = (2 * np.arange(count) + 1) * len(keys) // (2 * count)
    return np.sort(np.argsort(keys, kind="stable")[ranks])


def discounted(whole: Evidence, thinned: Evidence) -> Evidence:
    """The evidence of a whole sample, made no surer than that of its `representatives`."""
    if whole.p_value is None or thinned.p_value is None:
        return untested(whole.difference)
    agree = whole.difference * thinned.difference > 0
    p_value = max(whole.p_value, thinned.p_value) if agree else 1.0
    interval = None
    if whole.interval and thinned.interval:
        bounds = (*whole.interval, *thinned.interval)
        interval = min(bounds), max(bounds)
    return Evidence(thinned.test, whole.difference, interval, p_value, whole.variance)


def holm(p_values: Sequence[float], family: int = 0) -> list[float]:
    """The p-values, adjusted so that the chance of any false verdict stays under alpha.

    `family` is the number of comparisons, if some weren't tested. Those count as p = 1.
    """
    family = family or len(p_values)
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, position in enumerate(np.argsort(p_values)):
        highest = max(highest, (family - rank) * p_values[position])
        adjusted[position] = min(highest, 1.0)
    return adjusted


@functools.lru_cache(maxsize=1 << 16)
def e_value(wins: float, losses: float) -> float:
    """Evidence that a challenger is better, which may be looked at after every episode.

    Take the seeds on which just one of two policies succeeds. If the challenger is no better, it
    wins each of those with a probability of at most 1/2. For any theta above 1/2, the ratio

        (2 theta)^wins (2 (1 - theta))^losses

    is then a non-negative supermartingale that starts at 1. So is its uniform average over theta,
    which is this e-value, and so is an average of those over several challengers. By Ville's
    inequality, the chance that such a process ever reaches 1 / alpha is at most alpha, however the
    stopping is decided.
    """
    above_half = special.betainc(losses + 1, wins + 1, 0.5)
    logarithm = (wins + losses + 1) * math.log(2) + special.betaln(wins + 1, losses + 1)
    return float(math.exp(min(logarithm, 700)) * above_half)


def anytime_p_value(wins: float, losses: float) -> float:
    """A two-sided p-value that is valid wherever the runs were stopped."""
    return min(2 / (e_value(wins, losses) + e_value(losses, wins)), 1.0)


def survivors(
    alive: Sequence[Entrant],
    entrants: Collection[Entrant],
    record: Callable[[Entrant, Entrant], tuple[float, float]],
) -> list[Entrant]:
    """The entrants of a race that are alive and not shown to be worse than another.

    The best is dropped with a probability of at most 5%, however many there are. `record(a, b)` is
    a's wins and losses against b.
    """

    def evidence_against(one: Entrant) -> float:
        others = [other for other in entrants if other != one]
        return sum(e_value(*record(other, one)) for other in others) / max(len(others), 1)

    evidence = [evidence_against(one) for one in alive]
    return [
        one for one, e in zip(alive, evidence, strict=True) if e < 1 / ALPHA or e == min(evidence)
    ]
