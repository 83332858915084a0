"""The arithmetic between a raw value and what a model sees."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from roboeval.config.policy_spec import InputSpec, Normalize

Transform = Callable[[np.ndarray], np.ndarray]

LEAST_SPREAD = 1e-8
"""An input whose std or half-range is under this never varied in training: it is only centred."""


def centre_and_spread(normalize: Normalize) -> tuple[np.ndarray, np.ndarray]:
    if normalize.mean is not None:
        return np.array(normalize.mean), np.array(normalize.std)
    low, high = np.array(normalize.min), np.array(normalize.max)
    return (low + high) / 2, (high - low) / 2


def input_transform(spec: InputSpec) -> Transform:
    """For one step's value. The result is always a new array."""
    dtype = np.dtype(spec.dtype or "float32")
    channels_first = bool(spec.cameras) and spec.layout == "chw"
    resize = spec.resize and _resizer(spec.resize, spec.interpolation)
    # Frames are large, and have only 8 bits to keep.
    working = np.float32 if spec.cameras else np.float64
    stages = _arithmetic(spec, working, (-1, 1, 1) if channels_first else (-1,))

    if not (resize or stages or channels_first or spec.one_hot or spec.shape):
        return functools.partial(np.array, dtype=dtype)

    def transform(value: np.ndarray) -> np.ndarray:
        if resize:
            value = resize(value)
        if spec.one_hot:
            value = np.asarray(value)[..., None] == np.arange(spec.one_hot)
        if spec.shape:
            value = np.reshape(value, spec.shape)
        if channels_first:  # While it is still one byte a value.
            value = value.transpose(2, 0, 1)
        if not stages:
            return np.array(value, dtype, order="C")
        value = np.array(value, working, order="C")
        for operation, operand in stages:
            operation(value, operand, out=value)
        return value.astype(dtype, copy=False)

    return transform


def _arithmetic(
    spec: InputSpec, working: type[np.floating], shape: tuple[int, ...]
) -> list[tuple[np.ufunc, np.ndarray]]:
    stages: list[tuple[np.ufunc, Any]] = []
    if spec.cameras and np.dtype(spec.dtype or "float32").kind == "f":
        stages.append((np.divide, 255 / spec.pixel_max))
    if spec.normalize is not None:
        centre, spread = centre_and_spread(spec.normalize)
        spread = np.where(np.abs(spread) < LEAST_SPREAD, 1, spread)
        stages += [(np.subtract, centre), (np.divide, spread)]
    if (spec.scale, spec.offset) != (1, 0):
        stages += [(np.multiply, spec.scale), (np.add, spec.offset)]
    if spec.clip is not None:
        stages += [(np.maximum, spec.clip[0]), (np.minimum, spec.clip[1])]
    return [
        (operation, np.array(operand, working).reshape(shape if np.size(operand) > 1 else ()))
        for operation, operand in stages
    ]


def _resizer(size: tuple[int, int], interpolation: str) -> Transform:
    import cv2  # It needs libGL, which a run without cameras must be able to do without.

    method = getattr(cv2, f"INTER_{interpolation.upper()}")
    return lambda frame: cv2.resize(frame, size, interpolation=method)
