"""What a parity check allows, and what it and an export find."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from roboeval.analysis.results import Comparison
from roboeval.store.files import Record

SIDES = ("first", "second")


class Tolerance(NamedTuple):
    """The error allowed in a value: `absolute + relative * |the first model's value|`."""

    absolute: float = 1e-4
    relative: float = 1e-4

    def exceeded(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """A mask of the elements of `b` that are too far from `a`, or NaN in either."""
        return np.logical_not(np.isclose(b, a, self.relative, self.absolute))  # type: ignore[no-any-return]


class Criteria(NamedTuple):
    """What a parity check asks of the second model.

    Args:
        tolerance: How far its outputs may be from the first's.
        episodes: Episodes for each model to run. With 0 there is only the open loop.
        margin: Points of success that it must be shown to lose at most. Without one, only a
            significant difference of scores fails it.
    """

    tolerance: Tolerance
    episodes: int
    margin: float | None


@dataclass
class Findings:
    """What a parity check has found so far. Each stage adds to it."""

    errors: list[OutputError] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    shared_noise: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The shape of each noise input that both models can be given."""

    @property
    def all_measured(self) -> bool:
        """Whether both models gave finite outputs of the same shapes."""
        measured = (each.passed or each.max_abs_error is not None for each in self.errors)
        return bool(self.errors) and all(measured)


class Side(Record):
    """One of the two models, and where it ran."""

    path: str
    backend: str
    device: str
    parameters: int | None
    details: dict[str, Any]
    """Among them, on CUDA, whether TF32 is in use."""


class OutputError(Record):
    """The error of one output, over all rows, at one batch size."""

    output: str
    batch_size: int
    shape: tuple[int, ...]
    max_abs_error: float | None
    max_rel_error: float | None
    where: tuple[int, ...] | None
    """The index of the largest absolute error. The first number is the row."""
    passed: bool


class ClosedLoop(Record):
    """The result of running both models through episodes with the same seeds."""

    comparison: Comparison
    first_parting_step: dict[int, int | None]
    """By seed: the first step whose actions differ by more than the tolerance."""
    differing_seeds: list[int]
    """Those whose episodes differ in success, in status, or in reward by over 0.1%."""


class Parity(Record):
    """The result of a parity check. `parity --json` prints exactly this."""

    passed: bool
    """Whether no check failed."""
    scores_agree: bool | None
    """Whether every seed had the same outcome, with no verdict withheld. None without episodes."""
    margin: float | None
    within_margin: bool | None
    """Whether b is at most `margin` points worse than a. None if inconclusive, or not asked."""
    a: Side
    b: Side
    inputs: dict[str, str]
    rows: int
    recorded: bool
    """Whether the inputs came from real episodes, rather than from a seed."""
    open_loop: list[OutputError]
    closed_loop: ClosedLoop | None
    failures: list[str]
    notes: list[str]


class Export(Record):
    """The result of an export. `export --json` prints exactly this."""

    path: str
    written: bool
    left_to_spec: list[str]
    """What the graph doesn't do to each input and to the actions, and a runtime therefore must."""
    parity: Parity | None
