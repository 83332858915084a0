"""Evidence that may be looked at after every episode, and still be believed.

Take the seeds on which just one of two policies succeeds. If the challenger is no better, it wins
each of those with a probability of at most 1/2. For any theta above 1/2, the likelihood ratio

    (2 theta)^wins (2 (1 - theta))^losses

is then a non-negative supermartingale that starts at 1, and so is its average over theta, and so is
an average of those over several challengers. By Ville's inequality, the chance that such a process
ever reaches 1 / alpha is at most alpha, however the stopping is decided.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from scipy import special

from roboeval.analysis.statistics import ALPHA

Entrant = TypeVar("Entrant")
ANYTIME_TEST = "anytime-valid"


@functools.cache
def e_value(wins: int, losses: int) -> float:
    """The ratio above, averaged uniformly over theta from 1/2 to 1."""
    above_half = special.betainc(losses + 1, wins + 1, 0.5)
    logarithm = (wins + losses + 1) * math.log(2) + special.betaln(wins + 1, losses + 1)
    return float(math.exp(min(logarithm, 700)) * above_half)


def anytime_p_value(wins: int, losses: int) -> float:
    """Two-sided, and valid wherever the runs were stopped."""
    return min(2 / (e_value(wins, losses) + e_value(losses, wins)), 1.0)


def survivors(
    alive: Sequence[Entrant],
    entrants: Collection[Entrant],
    record: Callable[[Entrant, Entrant], tuple[int, int]],
) -> list[Entrant]:
    """Those not shown to be worse than another. `record(a, b)` is a's wins and losses against b.

    The best of the entrants is dropped with a probability of at most 5%, however many there are.
    """

    def evidence_against(one: Entrant) -> float:
        others = [other for other in entrants if other != one]
        return sum(e_value(*record(other, one)) for other in others) / max(len(others), 1)

    evidence = [evidence_against(one) for one in alive]
    return [
        one for one, e in zip(alive, evidence, strict=True) if e < 1 / ALPHA or e == min(evidence)
    ]
