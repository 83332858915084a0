"""How far two outputs are apart, and whether that is too far."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from roboeval.config.policy_spec import PolicySpec
from roboeval.export.findings import OutputError
from roboeval.export.subject import ROWS
from roboeval.messages import listed
from roboeval.policy.protocol import Arrays

BATCH_SIZES = (1, 4)
SIDES = ("first", "second")

Results = dict[int, list[dict[str, np.ndarray]]]
"""By batch size, each side's outputs for all the rows."""


class OutputPair(NamedTuple):
    """The two models' names for one output."""

    a: str
    b: str

    @property
    def name(self) -> str:
        return self.a if self.a == self.b else f"{self.a} / {self.b}"

    def values(self, sides: Sequence[Arrays]) -> list[np.ndarray]:
        return [sides[0][self.a], sides[1][self.b]]


class Tolerance(NamedTuple):
    absolute: float = 1e-4
    relative: float = 1e-4

    def exceeded(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.logical_not(np.isclose(b, a, self.relative, self.absolute))  # type: ignore[no-any-return]


@dataclass
class Verdict:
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


def without_padding(results: Results, spec: PolicySpec, rows: Arrays, verdict: Verdict) -> Results:
    """A sequence model answers at every position, and at a padded one the answer is undefined."""
    masks = [rows[name] != each.offset for name, each in spec.inputs.items() if each.padding_mask]
    if not masks or spec.action.first_row != -1 or masks[0].ndim != 2:
        return results
    verdict.notes.append("Outputs at padded positions must be finite, but needn't agree.")
    real = masks[0]

    def blanked(values: np.ndarray) -> np.ndarray:
        if values.ndim != 3 or values.shape[1] % real.shape[1] or len(values) != len(real):
            return values
        keep = np.repeat(real, values.shape[1] // real.shape[1], axis=1)[..., None]
        return np.where(keep | ~np.isfinite(values), values, 0)

    return {
        size: [{name: blanked(values) for name, values in side.items()} for side in sides]
        for size, sides in results.items()
    }


def non_finite(name: str, values: list[np.ndarray], masks: Arrays) -> str | None:
    bad = [np.flatnonzero(~np.isfinite(each).reshape(len(each), -1).all(axis=1)) for each in values]
    sides = [side for side, rows in zip(SIDES, bad, strict=True) if len(rows)]
    if not sides:
        return None
    rows = sorted({*bad[0].tolist(), *bad[1].tolist()})
    where = "both models" if len(sides) == 2 else f"the {sides[0]} model only"
    said = f"'{name}' isn't finite in {where}, in rows {listed(rows, ROWS)}."
    for mask_name, mask in masks.items():
        empty = [row for row in rows if row < len(mask) and not mask[row].any()]
        which = f"rows {listed(empty, ROWS)}" if empty else "none of them"
        said += f" '{mask_name}' is empty in {which}."
    return said


def _measure(
    name: str, size: int, a: np.ndarray, b: np.ndarray, tolerance: Tolerance
) -> OutputError:
    found: dict[str, Any] = dict.fromkeys(("max_abs_error", "max_rel_error", "where"))
    comparable = a.shape == b.shape and np.isfinite(a).all() and np.isfinite(b).all()
    if comparable and a.size:
        gaps = np.abs(a.astype(float) - b)
        found = {
            "max_abs_error": gaps.max(),
            # Against values near zero, any rounding would look enormous.
            "max_rel_error": (gaps / np.maximum(np.abs(a.astype(float)), 1e-3)).max(),
            "where": [int(index) for index in np.unravel_index(gaps.argmax(), gaps.shape)],
        }
    passed = bool(comparable and not tolerance.exceeded(a, b).any())
    return OutputError(output=name, batch_size=size, shape=a.shape, passed=passed, **found)


def judge(pair: OutputPair, results: Results, tolerance: Tolerance, verdict: Verdict) -> None:
    name, errors = pair.name, []
    by_size = {size: pair.values(sides) for size, sides in results.items()}
    for size, (a, b) in by_size.items():
        errors.append(_measure(name, size, a, b, tolerance))
        if a.shape != b.shape:
            shapes = f"{list(a.shape)} against {list(b.shape)}"
            verdict.failures.append(f"'{name}' has the shape {shapes}, in batches of {size}.")
    verdict.errors += errors
    if gaps := [e.max_abs_error for e in errors if not e.passed and e.max_abs_error is not None]:
        verdict.failures.append(f"'{name}' differs by up to {max(gaps):.3g}.")
    if len(by_size) < len(BATCH_SIZES):
        return
    for side, alone, together in zip(SIDES, *by_size.values(), strict=True):
        comparable = alone.shape == together.shape and np.isfinite(alone).all()
        if comparable and tolerance.exceeded(alone, together).any():
            verdict.failures.append(
                f"In the {side} model, a row of '{name}' depends on the rest of its batch. "
                "Is batch norm in training mode?"
            )
