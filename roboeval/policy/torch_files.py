"""Opening torch's file formats, without running their code unless it is trusted."""

from __future__ import annotations

import inspect
import logging
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open

from roboeval.config.code import users_code
from roboeval.config.policy_spec import SPEC_KEY
from roboeval.errors import CheckpointError, RoboevalError, TrainingModeError
from roboeval.messages import first_line
from roboeval.policy.specs import OPT_IN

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
