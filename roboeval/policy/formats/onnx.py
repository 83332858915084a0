"""ONNX files, run by ONNX Runtime. Nothing here imports torch."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import mmap
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort

from roboeval.config.layers import flattened
from roboeval.config.policy import SPEC_KEY, InputSpec, PolicySpec
from roboeval.config.rollout import RolloutConfig
from roboeval.errors import CheckpointError, ConfigError, TrainingModeError, first_line
from roboeval.policy.base import Arrays, Model, ModelInfo, Port
from roboeval.policy.batch_axes import BatchAxes, batch_first, declared_axes, with_batch_axes
from roboeval.policy.checkpoint import Checkpoint
from roboeval.policy.cuda import gpu_count
from roboeval.policy.spec import BUILD_KEYS, resolve_spec, without_unused
from roboeval.user_code import source_hashes

log = logging.getLogger(__name__)


SOURCE_HASH_KEY = "roboeval_source_sha256"
RECIPE_KEY = "roboeval_recipe"
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_DTYPES = {"float": "float32", "double": "float64"}


class OnnxModel(Model):
    def __init__(self, checkpoint: Checkpoint, config: RolloutConfig) -> None:
        if config.device == "mps":
            raise ConfigError(
                "ONNX Runtime has no mps device. Use --device cpu or --backend torch."
            )
        self._checkpoint, self._threads = checkpoint, config.threads or 1
        gpu = config.device.startswith("cuda") or (config.device == "auto" and gpu_count() > 0)
        self._gpu = int(config.device.partition(":")[2] or 0) if gpu else None
        self._session = _open(checkpoint, self._threads, self._gpu)
        provider = self._session.get_providers()[0]
        if gpu and provider != _CUDA:
            _report_no_cuda(config.device)
            self._gpu = None
        self.random_outputs = random_outputs(checkpoint.path)
        self._first_inputs: Arrays = {}
        metadata = self._session.get_modelmeta().custom_metadata_map
        if SOURCE_HASH_KEY in metadata:
            config = _without_torch_names(config, _ports(self._session.get_outputs()))
        if RECIPE_KEY in metadata and not recipe(config.policy) <= {*metadata[RECIPE_KEY].split()}:
            log.warning(
                "The model's code or settings have changed since %s was exported, and it runs as "
                "it was then. Export it again, or run the torch weights.",
                checkpoint.path.name,
            )
        inputs, outputs = _ports(self._session.get_inputs()), _ports(self._session.get_outputs())
        self.output_names = [each.name for each in self._session.get_outputs()]
        """By position. A graph may give one output twice."""
        self.graph_inputs, self.graph_outputs = inputs, outputs
        spec = resolve_spec(metadata.get(SPEC_KEY), config, checkpoint.path)
        spec = _with_output_names(spec, self.output_names)
        if SOURCE_HASH_KEY in metadata:  # An export moves its model's axes inside the graph.
            self.spec, self._axes = spec, BatchAxes({}, {})
        else:
            spec = without_unused(spec, [*BUILD_KEYS, "call"], "an ONNX file", config)
            self.spec = with_batch_axes(spec, declared_axes(spec, inputs))
            self._axes = BatchAxes.of(self.spec)
        self.info = ModelInfo(
            backend="onnx",
            device="cpu" if self._gpu is None else f"cuda:{self._gpu}",
            inputs=batch_first(inputs, self._axes.inputs),
            outputs=batch_first(outputs, self._axes.outputs),
            details={"format": "ONNX", "execution_provider": provider} | self._precision(),
        )

    def _precision(self) -> dict[str, bool]:
        options = self._session.get_provider_options().get(_CUDA)
        return {"tf32": options.get("use_tf32", "1") == "1"} if options else {}

    def predict(self, inputs: Arrays) -> Arrays:
        if not self._first_inputs:
            self._first_inputs = inputs
        names = self.wanted or list(self.info.outputs)
        if self._axes.inputs:
            values = self._session.run(names, self._axes.to_model(inputs))
            return self._axes.from_model(dict(zip(names, values, strict=True)))
        # `run` repeats checks that the core makes, which takes a third of a small model's call.
        # The core is private, so a later ONNX Runtime may have none.
        values = getattr(self._session, "_sess", self._session).run(names, inputs, None)
        return {names[0]: values[0]} if len(names) == 1 else dict(zip(names, values, strict=True))

    def holds_state(self) -> bool:
        return not self.random_outputs.isdisjoint(self.wanted or self.info.outputs)

    def reset(self, seed: int) -> None:
        if self.holds_state():
            # A random node takes its seed when the session is made, and never again.
            ort.set_seed(seed)
            self._session = _open(self._checkpoint, self._threads, self._gpu)
            if self._first_inputs:
                self.predict(self._first_inputs)  # A new session's first call is slow.


def _with_output_names(spec: PolicySpec, names: Sequence[str]) -> PolicySpec:
    """The spec with each output that it gives by position given by name."""
    by_position = {str(position): name for position, name in enumerate(names)}
    renames = {position: name for position, name in by_position.items() if position not in names}

    def renamed(each: InputSpec) -> InputSpec:
        if each.join:
            return each.model_copy(update={"join": tuple(map(renamed, each.join))})
        if each.previous_output in renames:
            return each.model_copy(update={"previous_output": renames[each.previous_output]})
        return each

    action = {
        key: tuple(renames.get(name, name) for name in given)
        for key in ("output", "deterministic_output")
        if (given := getattr(spec.action, key))
    }
    inputs = {name: renamed(each) for name, each in spec.inputs.items()}
    return spec.model_copy(
        update={"inputs": inputs, "action": spec.action.model_copy(update=action)}
    )


def _without_torch_names(config: RolloutConfig, outputs: Mapping[str, Port]) -> RolloutConfig:
    """A training run's config serves its exports too, whose outputs have been renamed."""
    policy = config.policy.model_dump(exclude_unset=True)
    for key in ("output", "deterministic_output"):
        if not outputs.keys() >= set(getattr(config.policy.action, key)):
            del policy["action"][key]
    for name, each in config.policy.inputs.items():
        if each.previous_output and each.previous_output not in outputs:
            del policy["inputs"][name]["previous_output"]
    return config.model_copy(update={"policy": PolicySpec(**policy)})


def recipe(spec: PolicySpec) -> set[str]:
    """A hash of each thing but the weights file that a spec builds its torch model from."""
    named = {"factory": (spec.factory or "").rpartition(":")[2], "weights": spec.weights}
    parts = [
        *filter(None, source_hashes(spec.factory).values()),
        *flattened(spec.factory_kwargs, "argument ").items(),
        *((key, value) for key, value in named.items() if value),
    ]
    texts = (json.dumps(part, default=str) for part in parts)
    return {hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts}


def source_hash(checkpoint: Checkpoint) -> str | None:
    """The SHA-256 of the weights that this file was exported from, if it says."""
    checkpoint.check_downloaded()
    metadata = _open(checkpoint, 1, None, optimise=False).get_modelmeta().custom_metadata_map
    return metadata.get(SOURCE_HASH_KEY)  # type: ignore[no-any-return]


def _open(checkpoint: Checkpoint, threads: int, gpu: int | None, optimise: bool = True) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 4  # Its errors are raised as well as logged.
    # Idle threads would spin through the physics and rendering between calls.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    with contextlib.redirect_stdout(sys.stderr):  # It prints its troubles with CUDA.
        providers = _providers(gpu)
        try:
            session = ort.InferenceSession(str(checkpoint.path), options, providers)
        except Exception as error:  # Its exception types share no base class.
            raise CheckpointError(
                f"ONNX Runtime can't load {checkpoint.path}. Is it truncated, or missing its "
                f"external data? {first_line(error)}"
            ) from None
    session.disable_fallback()  # Or a CUDA error in mid-run would move it to the CPU.
    return session


def _providers(gpu: int | None) -> list[Any]:
    if gpu is None or _CUDA not in ort.get_available_providers() or not gpu_count():
        return [_CPU]
    ort.preload_dlls()  # Finds the CUDA libraries that pip installed for torch.
    return [(_CUDA, {"device_id": gpu}), _CPU]


def _report_no_cuda(device: str) -> None:
    if device != "auto":
        raise ConfigError(
            f"--device {device}: ONNX Runtime can't use CUDA here. It needs an NVIDIA GPU, its "
            "driver and the onnxruntime-gpu wheel. Use --device cpu to run without."
        )
    log.warning("There is a GPU, but ONNX Runtime can't use it, so the policy runs on the CPU.")


def _ports(arguments: Sequence[Any]) -> dict[str, Port]:
    ports = {}
    for argument in arguments:
        kind = argument.type.removeprefix("tensor(").removesuffix(")")
        shape = tuple(axis if isinstance(axis, int) else None for axis in argument.shape)
        ports[argument.name] = Port(shape or None, _DTYPES.get(kind, kind))
    return ports


_RANDOM = ("RandomNormal", "RandomUniform", "Multinomial", "Bernoulli")
_TELLTALES = (*_RANDOM, "Dropout", "BatchNormalization")


def random_outputs(path: Path) -> frozenset[str]:
    """The outputs that depend on a random node. A graph in training mode is refused."""
    # Importing onnx takes a second, so first see whether the file so much as names such a node.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if all(content.find(word.encode()) < 0 for word in _TELLTALES):
            return frozenset()
    import onnx

    model = onnx.load(path, format="protobuf", load_external_data=False)
    in_functions = [node for function in model.functions for node in _with_nested(function.node)]
    _refuse_training_mode([*_with_nested(model.graph.node), *in_functions], model.graph, path)
    outputs = frozenset(output.name for output in model.graph.output)
    if any(node.op_type.startswith(_RANDOM) for node in in_functions):
        return outputs
    tainted: set[str] = set()
    for node in model.graph.node:
        inner = list(_with_nested([node]))
        if any(n.op_type.startswith(_RANDOM) or tainted.intersection(n.input) for n in inner):
            tainted.update(name for name in node.output if name)
    return outputs & tainted


def _with_nested(nodes: Iterable[Any]) -> Iterator[Any]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _with_nested(attribute.g.node)


def _refuse_training_mode(nodes: list[Any], graph: Any, path: Path) -> None:
    from onnx import TensorProto, numpy_helper

    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in nodes if n.op_type == "Constant"}
    true = {
        name
        for name, tensor in constants.items()
        if tensor.data_type == TensorProto.BOOL
        and not tensor.external_data
        and numpy_helper.to_array(tensor).all()
    }
    for node in nodes:
        flagged = any(each.name == "training_mode" and each.i for each in node.attribute)
        if flagged or (node.op_type == "Dropout" and true.intersection(node.input[2:])):
            raise TrainingModeError(
                f"{path} was exported in training mode: its {node.op_type} is still active. "
                "Call model.eval() and export it again."
            )
