"""Gymnasium's nested spaces, as flat keys and one action vector."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from roboeval.errors import EnvError

Path = tuple[str | int, ...]
WHOLE_OBSERVATION = "observation"

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def leaves(space: spaces.Space[Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, inner in parts:
            yield from leaves(inner, (*path, key))
    else:
        yield path, space


def observation_leaves(space: spaces.Space[Any]) -> dict[str, tuple[Path, Any]]:
    """By dotted name. Text and other values that aren't arrays are left out."""
    return {
        ".".join(map(str, path)) or WHOLE_OBSERVATION: (path, leaf)
        for path, leaf in leaves(space)
        if isinstance(leaf, _ARRAYS)
    }


def is_image(space: Any) -> bool:
    return bool(space.dtype == np.uint8 and len(space.shape) == 3 and space.shape[2] == 3)


class ActionLayout:
    """Every continuous value comes first, then an index for each discrete choice."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self._space = space
        self._is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1
        parts = sorted(leaves(space), key=lambda part: not isinstance(part[1], spaces.Box))
        self._slices: list[tuple[Path, Any, slice]] = []
        self.continuous, self.branches, start = 0, [], 0
        for path, leaf in parts:
            if not isinstance(leaf, _ARRAYS):
                raise EnvError(f"Actions of the kind {type(leaf).__name__} aren't supported.")
            size = int(np.prod(leaf.shape or ()))
            self._slices.append((path, leaf, slice(start, start + size)))
            start += size
            if isinstance(leaf, spaces.Box):
                self.continuous += size
            elif isinstance(leaf, spaces.MultiBinary):
                self.branches += [2] * size
            else:
                self.branches += np.ravel(leaf.n if leaf.shape == () else leaf.nvec).tolist()  # type: ignore[union-attr]

    def unflatten(self, action: np.ndarray) -> Any:
        if self._is_vector:
            return np.asarray(action, self._space.dtype)
        values = {path: _as_member(action[where], leaf) for path, leaf, where in self._slices}
        return _nested(self._space, values, ())


def _as_member(values: np.ndarray, space: Any) -> Any:
    shaped = values.reshape(space.shape) + getattr(space, "start", 0)
    member = np.asarray(shaped, space.dtype)
    return member[()] if isinstance(space, spaces.Discrete) else member


def _nested(space: spaces.Space[Any], values: Mapping[Path, Any], path: Path) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nested(inner, values, (*path, key)) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nested(inner, values, (*path, at)) for at, inner in enumerate(space))
    return values[path]
