"""How to feed a model, and how to read its answer."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from roboeval.config.base import Count, Frozen, Integer, Keywords, Names, Range, Size

SPEC_KEY = "roboeval_spec"
"""The name under which a checkpoint carries its spec, as JSON."""
MAX_HISTORY = 10_000

Dtype = Literal["float32", "float64", "float16", "uint8", "int32", "int64", "bool"]


def _flat(value: Any) -> Any:
    return np.ravel(value).tolist()


Numbers = Annotated[tuple[float, ...], BeforeValidator(_flat), Field(min_length=1)]
"""One number for all dimensions, or one for each."""


class Normalize(Frozen):
    """`(x - mean) / std`, or `min`..`max` mapped to -1..1. Actions get the inverse."""

    mean: Numbers | None = None
    std: Numbers | None = None
    min: Numbers | None = None
    max: Numbers | None = None

    @model_validator(mode="after")
    def _not_reversed(self) -> Self:
        if any(low > high for low, high in zip(self.min or (), self.max or (), strict=False)):
            raise ValueError("min can't be above max.")
        if self.std is not None and min(self.std) < 0:
            raise ValueError("std can't be negative.")
        return self


class InputSpec(Frozen):
    """One model input: a source, then what is done to it, in the order of these fields."""

    state: Names | None = None
    """Source: a state key, or several, flattened and joined."""
    camera: str | tuple[str, ...] | None = None
    """Source: a camera. A list of cameras is stacked on an axis of its own."""

    size: Size | None = None
    """The size that a camera is drawn at."""
    resize: Size | None = None
    """The size that the frame is then scaled to."""
    interpolation: Literal["area", "linear", "cubic", "nearest"] = "area"
    pixel_max: PositiveFloat = 1.0
    """The value of white in a floating-point image."""
    normalize: Normalize | None = None
    """Along the last axis; for an image, by colour channel."""
    clip: Range | None = None
    layout: Literal["chw", "hwc"] = "chw"
    dtype: Dtype | None = None
    """The model's own if its file says, else float32."""
    history: Annotated[Count, Field(le=MAX_HISTORY)] | None = None
    """Stack this many consecutive steps, oldest first, on an axis after the batch."""
    padding: Literal["repeat", "zeros"] = "repeat"
    """What stands for the steps before the episode: its first value, or zeros."""
    flatten: bool = False
    """Merge every axis but the batch."""

    @property
    def sources(self) -> list[str]:
        return [name for name in SOURCES if getattr(self, name) not in (None, False)]

    @property
    def cameras(self) -> tuple[str, ...]:
        return (self.camera,) if isinstance(self.camera, str) else self.camera or ()


SOURCES = ("state", "camera")
IMAGE_OPTIONS = ("size", "resize", "interpolation", "pixel_max", "layout")


class ActionSpec(Frozen):
    """From a model's output to actions, in the order of these fields."""

    output: str | None = None
    """The output's name, or its position in a tuple. Needed if there are several."""
    first_row: Integer = 0
    """The row that belongs to the step of the call. Negative counts from the end."""
    normalize: Normalize | None = None
    clip: Range | None = None


class PolicySpec(Frozen):
    """Everything about a policy that isn't in its weights. Any layer may give a part of it."""

    env: str | None = None
    """The environment that the policy was trained for."""
    control_hz: PositiveFloat | None = None
    """The control rate that it was trained at. An environment with another is refused."""
    horizon: Count | None = None
    """The rows of one prediction. Read from the model if not given."""
    action_steps: Count | None = None
    """The default k: steps between model calls. The whole chunk if not given."""
    inputs: dict[str, InputSpec] = {}
    action: ActionSpec = Field(default_factory=ActionSpec)
    stateful: bool | None = None
    """Whether the policy keeps state or randomness of its own. Found out if not given."""

    factory: str | None = None
    """`module:name` or `file.py:name`: builds the torch module that the weights belong to."""
    factory_kwargs: Keywords = {}
    weights: str | None = None
    """Which set of weights to take from the file, such as `ema` or `state_dicts.model`."""
    call: Literal["keywords", "positional", "dict"] = "keywords"
    """How a torch module's `forward` takes the inputs."""

    @property
    def outputs(self) -> list[str]:
        """The model outputs that are used. Empty until one has been chosen."""
        return [self.action.output] if self.action.output else []
