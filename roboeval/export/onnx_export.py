"""Writing a torch policy as one ONNX file that describes itself."""

from __future__ import annotations

import contextlib
import io
import logging
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from roboeval.config.policy_spec import SPEC_KEY, InputSpec, PolicySpec
from roboeval.errors import CheckpointError, ExportError, first_line
from roboeval.export.noise import forward_with_noise, noise_shapes
from roboeval.export.subject import Subject
from roboeval.policy.onnx_backend import SOURCE_HASH_KEY
from roboeval.policy.protocol import ONLY_OUTPUT
from roboeval.policy.torch_backend import TorchBackend

log = logging.getLogger(__name__)

OPSET = 18
_MAX_BYTES = 2**31 - 2**24
"""Protobuf's limit for one file, less room for the graph."""


class _Flat(torch.nn.Module):
    """Tensors in, tensors out, as an exporter wants it."""

    def __init__(self, policy: TorchBackend, inputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self._policy, self._inputs = policy.module, policy, inputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        named = dict(zip(self._inputs, tensors, strict=True))
        return tuple(forward_with_noise(self._policy, named).values())


def write_onnx(subject: Subject, rows: Mapping[str, np.ndarray], out: Path, optimize: bool) -> None:
    policy = subject.policy
    if not isinstance(policy, TorchBackend):
        raise CheckpointError(f"{subject.checkpoint.reference} isn't a torch model to export.")
    if sum(each.nbytes for each in policy.module.state_dict().values()) > _MAX_BYTES:
        raise CheckpointError("This model is over 2 GB, which one ONNX file can't hold.")
    noise = noise_shapes(policy, rows)
    # Two rows, since an axis of one would be frozen at that length.
    example = {name: value[[0, -1]] for name, value in rows.items()}
    example |= {name: np.zeros((2, *shape), np.float32) for name, shape in noise.items()}
    tensors = policy.to_device(example)
    policy.reset(0)
    with torch.no_grad(), _tracing():
        names = _output_names(list(forward_with_noise(policy, tensors)), policy.spec, example)
    if policy.buffers_changed():
        raise CheckpointError(
            "This model keeps state in its buffers, which an ONNX file can't. Make the state an "
            "input and an output, joined by `previous_output` in the spec."
        )
    policy.reset(0)
    model = _convert(policy, tensors, list(names.values()), optimize)
    fitted = policy.spec.model_copy(
        update={
            "env": subject.config.env or policy.spec.env,
            "ensemble_decay": subject.config.ensemble_decay
            if subject.rig
            else policy.spec.ensemble_decay,
            "action_steps": subject.config.action_steps or policy.spec.action_steps,
        }
    )
    spec = _portable(fitted, names, noise).model_dump_json(exclude_defaults=True)
    onnx.helper.set_model_props(
        model, {SPEC_KEY: spec, SOURCE_HASH_KEY: subject.checkpoint.sha256()}
    )
    onnx.save(model, out, format="protobuf", save_as_external_data=False)
    saved = onnx.load(out, format="protobuf")
    if _count(saved) != _count(model):
        raise ExportError(f"{_count(model):,} values were saved, and {_count(saved):,} came back.")


def _count(model: onnx.ModelProto) -> int:
    return sum(math.prod(tensor.dims) for tensor in model.graph.initializer)


def _convert(
    policy: TorchBackend, tensors: Mapping[str, torch.Tensor], outputs: list[str], optimize: bool
) -> onnx.ModelProto:
    flat, example = _Flat(policy, list(tensors)).eval(), tuple(tensors.values())
    common: dict[str, Any] = {
        "input_names": list(tensors),
        "output_names": outputs,
        "opset_version": OPSET,
        "verbose": False,
    }
    try:
        with _tracing():
            if isinstance(policy.module, torch.jit.ScriptModule):  # torch.export can't read these.
                axes, file = {name: {0: "batch"} for name in [*tensors, *outputs]}, io.BytesIO()
                traced = torch.jit.trace(flat, example, check_trace=False)  # type: ignore[no-untyped-call]
                torch.onnx.export(traced, example, file, dynamo=False, dynamic_axes=axes, **common)  # type: ignore[arg-type]
                return onnx.load_from_string(file.getvalue())
            log.info("tracing the model")
            shapes = (tuple({0: "batch"} for _ in example),)
            program = torch.onnx.export(
                flat, example, dynamo=True, dynamic_shapes=shapes, optimize=False, **common
            )
            assert program is not None
            _simplify(program, optimize)
    except ImportError as error:
        raise CheckpointError(f'Exporting needs roboeval\'s "export" extra ({error}).') from None
    except Exception as error:  # The exporter wraps whatever the model's code raised.
        raise ExportError(
            f"torch can't export this model: {first_line(error.__cause__ or error)}"
        ) from None
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del part.metadata_props[:]  # Stack traces, with the paths of this machine.
    return model


def _simplify(program: Any, fully: bool) -> None:
    """Until constants are folded, ONNX Runtime can't merge batch norm into convolutions."""
    from onnxscript import optimizer

    if fully:
        log.info("optimising the graph")
        program.optimize()
    else:
        optimizer.fold_constants(program.model)
        optimizer.remove_unused_nodes(program.model)


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """Without the exporter's chatter, or distributions' checks, which branch on the data."""
    distribution = torch.distributions.Distribution
    validating = distribution._validate_args
    distribution.set_default_validate_args(False)
    loggers = [
        logging.getLogger(name) for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")
    ]
    levels = [each.level for each in loggers]
    try:
        for each in loggers:
            each.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        distribution.set_default_validate_args(validating)
        for each, level in zip(loggers, levels, strict=True):
            each.setLevel(level)


def _output_names(own: list[str], spec: PolicySpec, inputs: Mapping[str, Any]) -> dict[str, str]:
    """The actions get the usual names. In ONNX no output can share an input's name."""
    names = {name: name for name in own}
    action = spec.action
    if len(action.output) == 1 and not {ONLY_OUTPUT} & (inputs.keys() | names.keys()):
        names[action.output[0]] = ONLY_OUTPUT
        names |= dict.fromkeys(action.deterministic_output, f"deterministic_{ONLY_OUTPUT}")
    return {old: f"{new}_out" if new in inputs else new for old, new in names.items()}


def _portable(
    spec: PolicySpec, outputs: Mapping[str, str], noise: Mapping[str, tuple[int, ...]]
) -> PolicySpec:
    """The spec without what only torch needs, or only this machine has."""
    inputs = {
        name: each.model_copy(update={"previous_output": outputs.get(each.previous_output or "")})
        for name, each in spec.inputs.items()
    }
    inputs |= {name: InputSpec(noise=shape) for name, shape in noise.items()}
    renamed = {
        key: tuple(outputs[name] for name in getattr(spec.action, key))
        for key in ("output", "deterministic_output")
    }
    return PolicySpec(
        **spec.model_dump(include={"control_hz", "horizon", "action_steps", "ensemble_decay"}),
        env=None if ":" in (spec.env or "") else spec.env,
        inputs=inputs,
        action=spec.action.model_copy(
            update={
                **renamed,
                "deterministic": False if spec.action.deterministic is False else None,
            }
        ),
    )
