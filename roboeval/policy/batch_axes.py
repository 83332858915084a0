"""Models whose batch axis isn't the first, as in an LSTM's state of [layers, batch, hidden].

Everything outside a back end has the batch first. A back end moves the axis for the call alone.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from roboeval.config.policy import InputSpec, PolicySpec
from roboeval.errors import ConfigError
from roboeval.policy.base import Port


class BatchAxes(NamedTuple):
    """The model's batch axis for each input and output where it isn't 0."""

    inputs: dict[str, int]
    outputs: dict[str, int]

    @classmethod
    def of(cls, spec: PolicySpec) -> BatchAxes:
        inputs = {name: each.batch_axis for name, each in spec.inputs.items() if each.batch_axis}
        carried = ((spec.inputs[name].previous_output, axis) for name, axis in inputs.items())
        return cls(inputs, {output: axis for output, axis in carried if output})

    def to_model(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """For arrays and tensors alike."""
        moved = {name: _moved(name, inputs[name], 0, axis) for name, axis in self.inputs.items()}
        return {**inputs, **moved}

    def from_model(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: _moved(name, value, self.outputs[name], 0) if name in self.outputs else value
            for name, value in outputs.items()
        }


def batch_first(ports: Mapping[str, Port], axes: Mapping[str, int]) -> dict[str, Port]:
    moved = dict(ports)
    for name, axis in axes.items():
        if name in ports and (shape := ports[name].shape):
            _check_axis(name, axis, len(shape))
            reordered = (shape[axis], *shape[:axis], *shape[axis + 1 :])
            moved[name] = dataclasses.replace(ports[name], shape=reordered)
    return moved


def with_batch_axes(spec: PolicySpec, axes: Mapping[str, int]) -> PolicySpec:
    changed = {n: spec.inputs[n].model_copy(update={"batch_axis": a}) for n, a in axes.items()}
    return spec.model_copy(update={"inputs": spec.inputs | changed})


def declared_axes(spec: PolicySpec, ports: Mapping[str, Port]) -> dict[str, int]:
    """The batch axes of recurrent state that the spec leaves open and a graph's shapes settle."""
    axes = {
        name: _declared_axis(each, ports[name].shape or ())
        for name, each in spec.inputs.items()
        if each.previous_output and each.batch_axis is None and name in ports
    }
    return {name: axis for name, axis in axes.items() if axis}


def _declared_axis(spec: InputSpec, shape: tuple[int | None, ...]) -> int:
    free = [axis for axis, length in enumerate(shape) if length is None]
    single = [axis for axis, length in enumerate(shape) if length == 1]
    for axis in free + single:
        rest = Port((*shape[:axis], *shape[axis + 1 :]))
        if spec.shape is None or rest.accepts(Port(spec.shape)):
            return axis
    return 0


def _moved(name: str, value: Any, source: int, target: int) -> Any:
    _check_axis(name, max(source, target), value.ndim)
    if isinstance(value, np.ndarray):
        return np.ascontiguousarray(np.moveaxis(value, source, target))
    return value.movedim(source, target).contiguous()


def _check_axis(name: str, axis: int, count: int) -> None:
    if axis >= count:
        raise ConfigError(f"batch_axis is {axis} for '{name}', whose axes are 0 to {count - 1}.")
