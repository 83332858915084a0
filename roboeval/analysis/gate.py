"""Whether `--fail-on-regression` could have failed at all."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from roboeval.analysis import statistics
from roboeval.analysis.results import Comparison, Pair
from roboeval.analysis.sequential import ANYTIME_TEST, anytime_p_value


def gate_warnings(comparison: Comparison) -> Iterator[str]:
    """For each later run that would have passed however badly it had done."""
    for pair in comparison.pairs:
        if pair.verdict != "undecided":
            continue
        lowest = _lowest_p_value(pair, comparison.runs[0].success_rate or 0)
        if pair.withheld or lowest * len(comparison.pairs) >= statistics.ALPHA:
            why = "without a verdict" if pair.withheld else "with so few episodes to lose"
            yield (
                f"--fail-on-regression can't fail {pair.b} {why}, however badly it does. Run more "
                "episodes, or use --margin POINTS, which passes only a run that is shown to be "
                "nearly as good."
            )


def _lowest_p_value(pair: Pair, first_rate: float) -> float:
    """If b had lost every episode that it could."""
    a, b = pair.episodes_compared
    if pair.metric != "success":
        if min(a, b) < 2:
            return 1.0
        return 2 / (1 << a if pair.paired else math.comb(a + b, a))
    first, later = np.arange(a) < round(first_rate * a), np.zeros(b, bool)
    if pair.test == ANYTIME_TEST:
        return anytime_p_value(int(first.sum()), 0)
    test = statistics.paired_success if pair.paired else statistics.unpaired_success
    return test(first, later).p_value or 0.0
