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

from roboeval.config.policy_spec import SPEC_KEY
from roboeval.errors import CheckpointError, ExportError
from roboeval.export.noise import forward_with_noise, noise_shapes
from roboeval.export.portable_spec import left_to_spec, output_names, portable_spec
from roboeval.export.subject import Subject, model_errors
from roboeval.messages import first_line, suggest
from roboeval.policy.actions import is_scores
from roboeval.policy.onnx_backend import RECIPE_KEY, SOURCE_HASH_KEY, recipe
from roboeval.policy.torch_backend import TorchBackend

log = logging.getLogger(__name__)

OPSET = 18
_MAX_BYTES = 2**31 - 2**24
"""Protobuf's limit for one file, less room for the graph."""

_Example = tuple[torch.Tensor, ...]


class _Flat(torch.nn.Module):
    """Tensors in, tensors out, as an exporter wants it."""

    def __init__(self, policy: TorchBackend, inputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self._policy, self._inputs = policy.module, policy, inputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        named = dict(zip(self._inputs, tensors, strict=True))
        return tuple(forward_with_noise(self._policy, named).values())


def write_onnx(
    subject: Subject, rows: Mapping[str, np.ndarray], out: Path, optimize: bool
) -> list[str]:
    """Write the model and its spec to `out`, and return what the graph leaves to the spec."""
    policy = subject.policy
    if not isinstance(policy, TorchBackend):
        raise CheckpointError(f"{subject.checkpoint.reference} isn't a torch model to export.")
    if sum(each.nbytes for each in policy.module.state_dict().values()) > _MAX_BYTES:
        raise CheckpointError("This model is over 2 GB, which one ONNX file can't hold.")
    with model_errors("The model fails on a batch of 1"):
        noise = noise_shapes(policy, rows)
        keeps_state = _keeps_state(policy, rows)
    if keeps_state:
        raise CheckpointError(
            "This model keeps state in its buffers or attributes, or draws random numbers outside "
            "torch, which an ONNX file can't. Make the state an input and an output, joined by "
            "`previous_output` in the spec."
        )
    # Two rows, since an axis of one would be frozen at that length.
    example = {name: value[[0, -1]] for name, value in rows.items()}
    example |= {name: np.zeros((2, *shape), np.float32) for name, shape in noise.items()}
    tensors = policy.to_device(example)
    with model_errors("An export takes any batch, but the model fails on a batch of 2"):
        policy.reset(0)
        with torch.no_grad(), _tracing():
            outputs = forward_with_noise(policy, tensors)
        policy.reset(0)
    if unknown := [name for name in policy.spec.outputs if name not in outputs]:
        raise CheckpointError(
            f"The model has no output '{unknown[0]}'. {suggest(unknown[0], outputs)}"
        )
    names = output_names(list(outputs), policy.spec, example)
    model = _convert(policy, tensors, list(names.values()), optimize)
    spec = portable_spec(subject, names, noise)
    origin = {
        SOURCE_HASH_KEY: subject.checkpoint.sha256(),
        RECIPE_KEY: " ".join(sorted(recipe(policy.spec))),
    }
    onnx.helper.set_model_props(
        model, {SPEC_KEY: spec.model_dump_json(exclude_defaults=True)} | origin
    )
    _save(model, out)
    width = sum(torch.atleast_1d(outputs[name][0]).shape[-1] for name in policy.spec.action.chosen)
    return left_to_spec(spec, subject.rig is not None and is_scores(width, subject.rig.env.spec))


def _keeps_state(policy: TorchBackend, rows: Mapping[str, np.ndarray]) -> bool:
    """Whether a call changes the model's buffers, or its answer to the same input and noise."""
    policy.reset(0)
    answers = []
    for _ in range(2):
        torch.manual_seed(0)
        last_row = {name: value[-1:].copy() for name, value in rows.items()}
        outputs = policy.predict(policy.to_device(last_row))
        answers.append([np.array(value) for value in outputs.values()])
    same = all(np.allclose(a, b, equal_nan=True) for a, b in zip(*answers, strict=True))
    return policy.buffers_changed() or not same


def _save(model: onnx.ModelProto, out: Path) -> None:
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
    options = {"input_names": list(tensors), "output_names": outputs, "opset_version": OPSET}
    log.info("tracing the model")
    try:
        with _tracing():
            if isinstance(policy.module, torch.jit.ScriptModule):  # torch.export can't read these.
                return _by_torchscript(flat, example, options)
            return _by_torch_export(flat, example, options, optimize)
    except ImportError as error:
        raise CheckpointError(f'Exporting needs roboeval\'s "export" extra ({error}).') from None
    except (Exception, SystemExit) as error:  # The exporter wraps whatever the model's code raised.
        raise ExportError(
            f"torch can't export this model: {first_line(error.__cause__ or error)}"
        ) from None


def _by_torchscript(flat: _Flat, example: _Example, options: dict[str, Any]) -> onnx.ModelProto:
    axes = {name: {0: "batch"} for name in [*options["input_names"], *options["output_names"]]}
    traced, file = torch.jit.trace(flat, example, check_trace=False), io.BytesIO()  # type: ignore[no-untyped-call]
    torch.onnx.export(traced, example, file, dynamo=False, dynamic_axes=axes, **options)  # type: ignore[arg-type]
    return onnx.load_from_string(file.getvalue())


def _by_torch_export(
    flat: _Flat, example: _Example, options: dict[str, Any], optimize: bool
) -> onnx.ModelProto:
    from onnxscript import optimizer

    shapes = (tuple({0: "batch"} for _ in example),)
    program = torch.onnx.export(
        flat, example, dynamo=True, dynamic_shapes=shapes, optimize=False, **options
    )
    assert program is not None
    if optimize:
        log.info("optimising the graph")
        program.optimize()
    else:  # Until this is done, ONNX Runtime can't merge batch norm into convolutions.
        optimizer.fold_constants(program.model)
        optimizer.remove_unused_nodes(program.model)
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del part.metadata_props[:]  # Stack traces, with the paths of this machine.
    return model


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
