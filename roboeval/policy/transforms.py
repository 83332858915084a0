"""The arithmetic between a raw value and what a model sees."""

from __future__ import annotations

from collections.abc import Callable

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
    is_image = bool(spec.cameras)
    # Frames are large, and have only 8 bits to keep.
    working = np.float32 if is_image else np.float64
    stages: list[Transform] = []
    if spec.resize is not None:
        stages.append(_resizer(spec.resize, spec.interpolation))
    if is_image and dtype.kind == "f":
        white = np.float32(255 / spec.pixel_max)
        stages.append(lambda frame: frame / white)
    if spec.normalize is not None:
        centre, spread = (each.astype(working) for each in centre_and_spread(spec.normalize))
        spread = np.where(np.abs(spread) < LEAST_SPREAD, 1, spread)
        stages.append(lambda value: (value - centre) / spread)
    if spec.clip is not None:
        low, high = spec.clip
        stages.append(lambda value: np.clip(value, low, high))
    if is_image and spec.layout == "chw":
        stages.append(lambda frame: frame.transpose(2, 0, 1))

    def transform(value: np.ndarray) -> np.ndarray:
        for stage in stages:
            value = stage(value)
        return np.array(value, dtype, order="C")

    return transform


def _resizer(size: tuple[int, int], interpolation: str) -> Transform:
    import cv2  # It needs libGL, which a run without cameras must be able to do without.

    method = getattr(cv2, f"INTER_{interpolation.upper()}")
    return lambda frame: cv2.resize(frame, size, interpolation=method)
