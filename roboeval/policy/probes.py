"""Finding out, by calling it, what a model's file doesn't say: state, and whether it batches."""

from __future__ import annotations

import contextlib
import logging
import random
from typing import NamedTuple

import numpy as np

from roboeval.config.env import EnvSpec
from roboeval.config.policy import PolicySpec
from roboeval.errors import ConfigError, first_line
from roboeval.policy.actions import is_scores
from roboeval.policy.base import Arrays, Model
from roboeval.policy.batch_axes import with_batch_axes
from roboeval.policy.fit import fit_outputs
from roboeval.user_code import users_code

log = logging.getLogger(__name__)


class Probe(NamedTuple):
    """What a few trial calls have shown.

    Args:
        spec: Completed with the model's outputs, its horizon and whether it keeps state.
        outputs: The answer to the first call.
    """

    spec: PolicySpec
    outputs: Arrays


def probe(model: Model, spec: PolicySpec, inputs: Arrays, env: EnvSpec, batch_size: int) -> Probe:
    """Call a model on the inputs of a real first observation, alone and in a batch."""
    shapes = ", ".join(f"{name} {value.dtype}{list(value.shape)}" for name, value in inputs.items())
    given = f"a dict of {shapes}" if model.info.backend == "python" else shapes
    with users_code(f"Calling the model with {given}"):
        model.spec, model.wanted = spec, None
        model.reset(0)
        outputs = predict(model, inputs)
        model.spec = fit_outputs(model.spec, outputs, env)
        model.wanted = model.spec.outputs
        find_state(model, inputs)
    if batch_size > 1:
        with users_code("Calling the model with a batch"):
            check_batching(model, inputs, batch_size)
    _check_can_sample(model.spec, outputs, env)
    return Probe(model.spec, outputs)


def _check_can_sample(spec: PolicySpec, outputs: Arrays, env: EnvSpec) -> None:
    noisy = any(part.noise for each in spec.inputs.values() for part in each.parts)
    width = sum(np.atleast_1d(outputs[name][0]).shape[-1] for name in spec.action.chosen)
    if spec.action.deterministic is False and not (spec.stateful or noisy or is_scores(width, env)):
        raise ConfigError("--stochastic: this model has nothing to sample. Drop the flag.")


def find_state(policy: Model, inputs: Arrays) -> None:
    policy.reset(0)
    # Other inputs come in between, or a model that only remembers its inputs would seem the same.
    first, _, second = (predict(policy, each) for each in (inputs, _nudged(inputs), inputs))
    stateful = policy.holds_state() or not _agree(first, second)
    if stateful and policy.spec.stateful is False:
        raise ConfigError(
            "policy.stateful is false, but the model keeps state or draws random numbers."
        )
    policy.spec = policy.spec.model_copy(update={"stateful": policy.spec.stateful or stateful})
    policy.reset(0)
    if not _agree(first, predict(policy, inputs)):
        log.warning(
            "After a reset the policy answered the same inputs differently, so episodes depend on "
            "each other or on chance. Its reset(seed) must clear all state and seed all randomness."
        )


def check_batching(policy: Model, inputs: Arrays, size: int) -> None:
    if problem := _batching_problem(policy, inputs, size):
        raise ConfigError(f"This policy {problem}, so it can't use --batch-size. Use --workers.")


def _batching_problem(policy: Model, inputs: Arrays, size: int) -> str | None:
    if policy.spec.stateful:
        return "keeps state or randomness of its own"
    if any(port.shape and port.shape[0] for port in (policy.info.inputs or {}).values()):
        return "has a fixed batch size"
    other = _unlike(inputs)
    try:
        alone = [predict(policy, inputs), predict(policy, other)]
        pair, *twins = (
            predict(policy, _joined(rows)) for rows in ([inputs, other], [inputs] * 2, [other] * 2)
        )
        full = predict(policy, _joined([inputs, *[other] * (size - 1)]))
    except Exception as error:  # Whatever the model raises.
        return f"fails on a batch of {size} ({first_line(error)})"
    for name, batch in full.items():
        if batch.shape != (size, *alone[0][name].shape[1:]):
            return f"answers differently in a batch of {size} ('{name}' is {list(batch.shape)})"
        scale = _magnitude(batch)
        # A GPU chooses other kernels for another batch size, so this comparison is loose.
        singly = np.concatenate([each[name] for each in alone])
        if not np.allclose(batch[[0, -1]], singly, 0, 2e-2 * scale, equal_nan=True):
            return "answers differently in a batch"
        # At one size the kernels are the same, and only the other row has changed.
        beside_twin = np.stack([twins[0][name][0], twins[1][name][-1]])
        if not np.allclose(pair[name], beside_twin, 0, 1e-5 * scale, equal_nan=True):
            return "answers differently in a batch, where one row depends on the others"
    return None


def _joined(rows: list[Arrays]) -> Arrays:
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def _magnitude(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)].astype(float)).max(initial=0))


def _unlike(inputs: Arrays) -> Arrays:
    """Other numbers and other pictures. Indices and flags stay, as few values are valid."""
    changed = dict(inputs)
    for name, value in inputs.items():
        if value.dtype.kind == "f":
            changed[name] = np.asarray(0.5 * value + 0.25, value.dtype)
        elif value.dtype == np.uint8 and value.ndim >= 4:
            changed[name] = 255 - value
    return changed


def _nudged(inputs: Arrays) -> Arrays:
    return {k: 0.9 * v + 0.01 if v.dtype.kind == "f" else v for k, v in inputs.items()}


def predict(policy: Model, inputs: Arrays) -> Arrays:
    """A trial call. If it fails with the batch first, recurrent state is tried as torch lays it
    out, [layers, batch, hidden], and `policy.spec` keeps that layout if it works."""
    spec = policy.spec
    layered = [
        name
        for name, each in spec.inputs.items()
        if each.previous_output and each.batch_axis is None and len(each.shape or ()) > 1
    ]
    if not layered or policy.info.backend not in ("torch", "python"):
        return _call(policy, inputs)
    try:
        return _call_with_state(policy, inputs, layered)
    except Exception:  # Whatever the model raises.
        policy.spec = with_batch_axes(spec, dict.fromkeys(layered, 1))
        with contextlib.suppress(Exception):
            return _call_with_state(policy, inputs, layered)
        policy.spec = spec
        raise


def _call_with_state(policy: Model, inputs: Arrays, states: list[str]) -> Arrays:
    outputs = _call(policy, inputs)
    for name in states:
        output, size = policy.spec.inputs[name].previous_output or "", len(inputs[name])
        if output in outputs and outputs[output].shape[:1] != (size,):
            raise ConfigError(
                f"The model's output '{output}' has shape {list(outputs[output].shape)} for a "
                f"batch of {size}. Check policy.inputs.{name}.shape, and give its batch_axis."
            )
    return outputs


def _call(policy: Model, inputs: Arrays) -> Arrays:
    """With the same global random state each time, and on copies, which a model may write to."""
    random.seed(0)
    np.random.seed(0)
    copies = {name: value.copy() for name, value in inputs.items()}
    outputs = policy.predict(policy.to_device(copies))
    return {name: np.array(value) for name, value in outputs.items()}


def _agree(first: Arrays, second: Arrays) -> bool:
    """Within the rounding by which GPU kernels and a JIT's passes differ."""
    return all(
        np.allclose(first[name], value, 1e-4, 1e-5 * min(_magnitude(value), 1), equal_nan=True)
        for name, value in second.items()
    )
