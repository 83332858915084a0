"""The edits to a MuJoCo model that an environment makes once, and expects to find again."""

from __future__ import annotations

import logging
import random
import sys
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, TypeVar

import mujoco
import numpy as np

from roboeval.sim.mujoco.simulation import Simulation

log = logging.getLogger(__name__)

_Start = TypeVar("_Start")
_Fields = dict[str, np.ndarray]
"""Values by the dotted name of a model's field, such as `opt.gravity`."""


class KeptEdits:
    """The model fields that pass from one reset to the next, as they would in a plain loop.

    Episodes start from the pristine model, so that edits don't add up. But a reset may skip an edit
    that it has made before, such as a payload added at the first. Such a field is put back as the
    last reset left it, which still undoes perturbations and the edits of an episode's steps.
    """

    def __init__(self) -> None:
        self.examined = False
        self._model: mujoco.MjModel | None = None
        self._kept: _Fields = {}

    def examine(self, simulation: Simulation, reset: Callable[[], _Start]) -> _Start:
        """Take an environment's first reset. If it edits the model, repeat it to see what to keep.

        Args:
            reset: Resets with one fixed seed, and leaves the model's restoring to its caller.
        """
        self.examined, self._model = True, simulation.model
        rewind_generators = _generator_rewind()
        start = reset()
        first = _edits(simulation)
        if not first:
            return start

        def again(fields: _Fields) -> tuple[_Start, _Fields]:
            simulation.restore_pristine_model()
            _write(simulation.model, fields)
            rewind_generators()
            return reset(), _edits(simulation)

        start, undone = again({})
        lost = {name: value for name, value in first.items() if not _same(value, undone.get(name))}
        if not lost or simulation.model is not self._model:
            return start
        start, left = again(lost)
        self._kept = {name: value for name, value in lost.items() if _same(value, left.get(name))}
        unclear = [n for n in lost if n not in self._kept and not _same(undone.get(n), left.get(n))]
        if unclear:
            log.warning(
                "Resets with one seed left different values in the MuJoCo model's %s. Each episode "
                "starts from the model as it was made, so an edit that only the first reset makes "
                "there is lost. Make such an edit in the constructor, and draw the others from the "
                "reset's seed.",
                ", ".join(unclear),
            )
        return start

    def restore(self, simulation: Simulation) -> None:
        """Before a reset, undo every edit to the model but those that are kept."""
        simulation.restore_pristine_model()
        if simulation.model is self._model:
            _write(simulation.model, self._kept)

    def remember(self, simulation: Simulation) -> None:
        """After a reset, note what it has left in the fields that are kept."""
        if simulation.model is self._model:
            self._kept = {name: np.array(attrgetter(name)(self._model)) for name in self._kept}


def _edits(simulation: Simulation) -> _Fields:
    return dict(_differences(simulation.model, simulation.pristine, ""))


def _differences(live: Any, pristine: Any, prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    for name, kind in vars(type(live)).items():
        # The framebuffer's size belongs to whichever renderer has set it.
        if type(kind) is not property or name in ("offwidth", "offheight"):
            continue
        value, original = getattr(live, name), getattr(pristine, name)
        if isinstance(value, np.ndarray) or (prefix and isinstance(value, int | float)):
            if not _same(value, original):
                yield prefix + name, np.array(value)
        elif prefix or name in ("opt", "stat", "vis"):
            yield from _differences(value, original, f"{prefix}{name}.")


def _same(a: Any, b: Any) -> bool:
    """None stands for the pristine value."""
    if a is None or b is None:
        return a is b
    return np.array_equal(a, b) or np.asarray(a).tobytes() == np.asarray(b).tobytes()  # For NaN.


def _write(model: mujoco.MjModel, fields: _Fields) -> None:
    for name, value in fields.items():
        if value.ndim:
            attrgetter(name)(model)[...] = value
        else:
            struct, _, field = name.rpartition(".")
            setattr(attrgetter(struct)(model), field, value.item())


def _generator_rewind() -> Callable[[], None]:
    """A function that puts the global generators back as they are now."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch.get_rng_state() if torch else None

    def rewind() -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])

    return rewind
