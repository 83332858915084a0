"""Torch modules, loaded from any of torch's file formats or borrowed from the caller."""

from __future__ import annotations

import copy
import inspect
import itertools
import logging
import pickle
import re
import warnings
import zipfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open

from roboeval.config.base import validated
from roboeval.config.policy import SPEC_KEY, PolicySpec
from roboeval.config.rollout import RolloutConfig
from roboeval.errors import (
    CheckpointError,
    ConfigError,
    NoFactoryError,
    RoboevalError,
    TrainingModeError,
    first_line,
)
from roboeval.policy.base import ONLY_OUTPUT, Arrays, Model, ModelInfo, Port, seeded_reset
from roboeval.policy.batch_axes import BatchAxes
from roboeval.policy.checkpoint import Checkpoint
from roboeval.policy.formats.torch_state import EvalMode, ModuleState, keeping_settings, to_numpy
from roboeval.policy.formats.torch_weights import count_values, load_weights
from roboeval.policy.spec import BUILD_KEYS, OPT_IN, overridden, resolve_spec, without_unused
from roboeval.user_code import load_object, users_code

log = logging.getLogger(__name__)


_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))


class TorchModel(Model):
    """`close` leaves the module and torch's own settings as they were."""

    def __init__(
        self,
        module: torch.nn.Module,
        spec: PolicySpec,
        device: torch.device,
        threads: int | None,
        **details: Any,
    ) -> None:
        self.spec, self.device = spec, device
        details |= _cuda_details(device) if device.type == "cuda" else {}
        self.info = ModelInfo("torch", str(device), _input_ports(module, spec), details=details)
        self._undo = ExitStack()
        self._undo.enter_context(keeping_settings())
        torch.set_num_threads(threads or 1)
        # TorchScript keeps its attributes in C++, where only a copy can preserve them.
        self._script = copy.deepcopy(module) if isinstance(module, torch.jit.ScriptModule) else None
        self.module = self._script or module
        self._undo.callback(ModuleState(self.module).restore)
        eval_mode = EvalMode()
        self._undo.callback(eval_mode.restore)
        eval_mode.apply(self.module)
        for part in self.module.modules():  # Some are kept in plain lists, where `eval` can't see.
            eval_mode.apply_within([v for k, v in vars(part).items() if k not in _MODULE_FIELDS])
        self._reset = _own_reset(self.module, warn=True)
        self._state = ModuleState(self.module)
        self._generators = self._generator_states()

    def to_device(self, inputs: Arrays) -> dict[str, torch.Tensor]:
        tensors = {name: torch.from_numpy(array).to(self.device) for name, array in inputs.items()}
        self._synchronise()
        return tensors

    def predict(self, inputs: Mapping[str, torch.Tensor]) -> Arrays:
        with torch.no_grad():
            # A sample that nothing uses would make the model seem random. A stateful one still
            # draws it, so that its own draws are the same in either mode.
            outputs = self.forward(inputs, None if self.spec.stateful else self.wanted)
        self._synchronise()
        return {name: to_numpy(outputs[name]) for name in self.wanted or outputs}

    def forward(
        self, inputs: Mapping[str, torch.Tensor], wanted: list[str] | None = None
    ) -> dict[str, torch.Tensor]:
        """Batch first, in and out. Distributions are sampled unless `wanted` can do without."""
        axes = BatchAxes.of(self.spec)
        result = self._call(axes.to_model(inputs))
        outputs = named_outputs(result, sample=not wanted)
        if wanted and not outputs.keys() >= set(wanted):
            outputs = named_outputs(result)
        return axes.from_model(outputs)

    def _call(self, inputs: dict[str, torch.Tensor]) -> Any:
        if self.spec.call == "dict":
            return self.module(inputs)
        if self.spec.call == "positional" or (self.info.inputs is None and len(inputs) == 1):
            return self.module(*inputs.values())
        return self.module(**inputs)

    def reset(self, seed: int) -> None:
        if self._script is None:
            self._state.restore()
        else:
            self.module = copy.deepcopy(self._script)
            self._state = ModuleState(self.module)
            self._reset = _own_reset(self.module, warn=False)
        torch.manual_seed(seed)
        if self._reset:
            self._reset(seed)
        self._generators = self._generator_states()

    def holds_state(self) -> bool:
        drew = not all(map(torch.equal, self._generators, self._generator_states()))
        return drew or self.buffers_changed()

    def buffers_changed(self) -> bool:
        return self._state.buffers_changed()

    def close(self) -> None:
        self._undo.close()

    def _generator_states(self) -> list[torch.Tensor]:
        if self.device.type == "cpu":
            return [torch.get_rng_state()]
        accelerator = torch.get_device_module(self.device.type)
        return [torch.get_rng_state(), accelerator.get_rng_state(self.device)]

    def _synchronise(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)


def load_torch(checkpoint: Checkpoint, config: RolloutConfig) -> TorchModel:
    device, origin = choose_device(config.device), str(checkpoint.path)
    file = read_torch_file(checkpoint.path, config.trust_checkpoint)
    spec = resolve_spec(file.spec, config, checkpoint.path)
    details: dict[str, Any] = {"format": file.format}
    module = file.content
    if isinstance(module, torch.nn.Module):
        spec = without_unused(spec, BUILD_KEYS, "a file that holds a whole model", config)
    else:
        if spec.factory is None:
            stated = spec.model_dump(mode="json", exclude_defaults=True)
            raise NoFactoryError(origin, file.format, count_values(file.content), stated)
        module = _build(spec.factory, spec.factory_kwargs)
        details["weights"], unused = load_weights(module, file.content, spec.weights, origin)
        if unused:
            details["unused"] = unused
    return TorchModel(module.to(device), spec, device, config.threads, **details)


def open_module(module: torch.nn.Module, config: RolloutConfig, borrowed: bool) -> TorchModel:
    """A borrowed module runs where it is: moving it would break the caller's optimiser."""
    if not borrowed:
        module.to(choose_device(config.device))
    tensors = itertools.chain(module.parameters(), module.buffers())
    device = next((tensor.device for tensor in tensors), torch.device("cpu"))
    if config.device not in ("auto", device.type, str(device)):
        raise ConfigError(f"The module is on {device}, not {config.device}. Move it there first.")
    spec = overridden(_own_spec(module), config)
    return TorchModel(module, spec, device, config.threads, format="module")


def _own_spec(module: torch.nn.Module) -> PolicySpec:
    """Other libraries give modules a `spec` too, which has none of these keys."""
    own = getattr(module, "spec", None)
    if isinstance(own, dict) and own.keys() & PolicySpec.model_fields.keys():
        return validated(PolicySpec, own, "The module's spec")
    return own if isinstance(own, PolicySpec) else PolicySpec()


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    found = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": torch.mps.device_count()}
    if (device.index or 0) >= found[device.type]:
        raise ConfigError(
            f"--device {name}: torch {torch.__version__} sees {found[device.type]} {device.type} "
            "devices. Use --device cpu, or install a build of torch for this machine's GPU."
        )
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def _cuda_details(device: torch.device) -> dict[str, Any]:
    """By default torch uses TF32 for convolutions only, and ONNX Runtime for products too."""
    backends = torch.backends
    if hasattr(backends.cudnn, "conv"):  # Reading the older flags raises once these have been set.
        matmul = backends.cuda.matmul.fp32_precision == "tf32"
        convolution = backends.cudnn.conv.fp32_precision == "tf32"
    else:
        matmul, convolution = backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32
    name = torch.cuda.get_device_name(device)
    return {"gpu": name, "tf32_matmul": matmul, "tf32_convolution": convolution}


def named_outputs(result: Any, name: str = "", sample: bool = True) -> dict[str, torch.Tensor]:
    """Tensors by key, field or position. Nested ones join with dots: `1.0`."""
    if isinstance(result, torch.Tensor):
        return {name or ONLY_OUTPUT: result}
    if isinstance(result, torch.distributions.Distribution):
        name = name or ONLY_OUTPUT
        drawn = {name: result.sample()} if sample else {}
        return drawn | {f"deterministic_{name}": _centre(result)}
    result = result._asdict() if hasattr(result, "_asdict") else result
    parts = enumerate(result) if isinstance(result, list | tuple) else ()
    outputs: dict[str, torch.Tensor] = {}
    for key, part in result.items() if isinstance(result, Mapping) else parts:
        outputs |= named_outputs(part, f"{name}.{key}" if name else str(key), sample)
    return outputs


def _centre(distribution: Any) -> torch.Tensor:
    """The mode. For a squashed Gaussian, the squashed mean, as actors are usually evaluated."""
    if not isinstance(distribution, torch.distributions.TransformedDistribution):
        return distribution.mode  # type: ignore[no-any-return]
    centre = _centre(distribution.base_dist)
    for transform in distribution.transforms:
        centre = transform(centre)
    return centre


def _build(factory: str, kwargs: Mapping[str, Any]) -> torch.nn.Module:
    with users_code(f"Building the model {factory}"), keeping_settings():
        torch.manual_seed(0)  # What the constructor draws and doesn't save must not vary.
        module = load_object(factory)(**kwargs)
    if not isinstance(module, torch.nn.Module):
        raise CheckpointError(f"{factory} gave a {type(module).__name__}, not an nn.Module.")
    return module


def _input_ports(module: torch.nn.Module, spec: PolicySpec) -> dict[str, Port] | None:
    if spec.call != "keywords":
        return None
    if isinstance(module, torch.jit.ScriptModule):
        arguments = module.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        return {each.name: Port(required=not each.has_default_value()) for each in arguments}
    exported = isinstance(module, ExportedModule)
    own_call = type(module).__call__ is not torch.nn.Module.__call__  # As ACT's policies have.
    entry = module.__call__ if own_call else module.forward
    signature = module.signature if exported else inspect.signature(entry)
    parameters = signature.parameters.values()  # type: ignore[union-attr]
    if any(each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in parameters):
        return None
    return {each.name: Port(required=each.default is each.empty) for each in parameters}


def _own_reset(module: torch.nn.Module, warn: bool) -> Callable[[int], Any] | None:
    reset = getattr(module, "reset", None)
    if not callable(reset) or isinstance(reset, torch.nn.Module):  # A GRU's gate may be so named.
        return None
    if isinstance(reset, torch.ScriptMethod):
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        signature = inspect.Signature(
            [
                inspect.Parameter(a.name, kind, default=None if a.has_default_value() else empty)
                for a in reset.schema.arguments[1:]  # type: ignore[attr-defined]
            ]
        )
    else:
        signature = inspect.signature(reset)
    seeded = seeded_reset(reset, signature, follows_protocol=False)
    if seeded is None and warn:
        log.warning(
            "The model's reset%s isn't called, as it can only be given `seed`. Its buffers and "
            "attributes are still put back before each episode.",
            signature,
        )
    return seeded


_TRAINING_FLAGS = ("train", "training")


@dataclass(frozen=True)
class TorchFile:
    format: str
    content: Any
    """A module, or tensors in mappings."""
    spec: Any = None


def read_torch_file(path: Path, trusted: bool) -> TorchFile:
    try:
        kind = _format_of(path)
        if kind in ("TorchScript", "pt2") and not trusted:
            raise CheckpointError(f"{path} is a {kind} file, which can run any code. {OPT_IN}")
        if kind == "safetensors":
            return _read_safetensors(path)
        if kind == "pickle":
            return _read_pickle(path, trusted)
        return _read_torchscript(path) if kind == "TorchScript" else _read_exported(path)
    except RoboevalError:
        raise
    except Exception as error:  # A damaged file can raise nearly anything.
        raise CheckpointError(
            f"{path} is truncated, damaged or not a checkpoint: {first_line(error, 160)}"
        ) from None


def _format_of(path: Path) -> str:
    if path.suffix == ".safetensors":
        return "safetensors"
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
        if "constants.pkl" in names:
            return "TorchScript"
        if path.suffix == ".pt2" or "archive_format" in names:
            return "pt2"
    return "pickle"


def _read_safetensors(path: Path) -> TorchFile:
    with safe_open(path, framework="pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return TorchFile("safetensors", tensors, (file.metadata() or {}).get(SPEC_KEY))


def _read_pickle(path: Path, trusted: bool) -> TorchFile:
    try:
        # An open file, because torch.load would otherwise choose a format by the name.
        with path.open("rb") as file:
            content = torch.load(file, map_location="cpu", weights_only=not trusted)
    except (ImportError, AttributeError):
        with users_code(f"Unpickling {path}"):
            raise
    except pickle.UnpicklingError as error:
        unsafe = re.search(r"GLOBAL (\S+)", str(error))
        if unsafe is None:
            raise ValueError("torch can't read it as weights") from None
        raise CheckpointError(
            f"{path} holds a pickled {unsafe[1]}, and unpickling that can run any code. {OPT_IN}"
        ) from None
    spec = content.get(SPEC_KEY) if isinstance(content, Mapping) else None
    return TorchFile("pickle", content, spec)


def _read_torchscript(path: Path) -> TorchFile:
    extra = {SPEC_KEY: ""}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is deprecated")
        module = torch.jit.load(path, map_location="cpu", _extra_files=extra)  # type: ignore[no-untyped-call]
    for node in module.inlined_graph.nodes():
        if "dropout" in node.kind() or "batch_norm" in node.kind():
            arguments = torch._C.parse_schema(node.schema()).arguments
            for argument, value in zip(arguments, node.inputs(), strict=False):
                if argument.name in _TRAINING_FLAGS and value.toIValue():
                    raise _in_training_mode(path, node.kind())
    return TorchFile("TorchScript", module, extra[SPEC_KEY])


def _read_exported(path: Path) -> TorchFile:
    extra = {SPEC_KEY: ""}
    logging.getLogger("torch.export").setLevel(logging.ERROR)  # It logs a traceback, then raises.
    with path.open("rb") as file:
        program = torch.export.load(file, extra_files=extra)
    for node in program.graph.nodes:
        name = str(node.target)
        if node.op == "call_function" and ("dropout" in name or "batch_norm" in name):
            values = dict(zip((a.name for a in node.target._schema.arguments), node.args))  # type: ignore[union-attr]  # noqa: B905
            if values.get("p") != 0 and any(values.get(flag) for flag in _TRAINING_FLAGS):
                raise _in_training_mode(path, name)
    return TorchFile("pt2", ExportedModule(program), extra[SPEC_KEY])


class ExportedModule(torch.nn.Module):
    """An exported program as an ordinary module: it has modes, and takes any input by name."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        self.graph = program.module()
        self.signature = inspect.signature(self.graph.forward)
        structure = program.call_spec.in_spec
        self._keywords = list(structure.unflatten([None] * structure.num_leaves)[1])

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        named = self.signature.bind(*args, **kwargs).arguments
        keywords = {name: named.pop(name) for name in self._keywords}
        return self.graph(*named.values(), **keywords)


def _in_training_mode(path: Path, operation: str) -> TrainingModeError:
    return TrainingModeError(
        f"{path} was traced in training mode, and its {operation} can't be switched off. "
        "Call model.eval() and save it again."
    )
