"""Choosing the back end for a checkpoint, a server or a live object. Only that one is imported."""

from __future__ import annotations

import sys
from contextlib import ExitStack

from roboeval.config.rollout import RolloutConfig
from roboeval.errors import CheckpointError, ConfigError
from roboeval.policy.base import Model
from roboeval.policy.checkpoint import Checkpoint, Server
from roboeval.policy.formats.python import PythonModel, keeping_torch
from roboeval.policy.spec import without_unused
from roboeval.user_code import load_object, users_code


def open_policy(source: object, config: RolloutConfig) -> Model:
    if isinstance(source, Server):
        return _open_server(source, config)
    if config.policy.prompt is not None:
        raise ConfigError("policy.prompt is sent to a policy server, and this isn't one.")
    if isinstance(source, Checkpoint) and source.backend != "python":
        policy = _open_file(source, config)
    else:
        policy = _open_object(source, config)
    policy.spec = without_unused(policy.spec, ["timeout_s"], "a policy that is no server", config)
    return policy


def _open_server(server: Server, config: RolloutConfig) -> Model:
    try:
        from roboeval.policy.formats.openpi import RemoteModel
    except ImportError:
        raise CheckpointError('A remote policy needs roboeval\'s "remote" extra.') from None
    _refuse_another_model(config, "a policy server", backend=None)
    policy = RemoteModel(server.url, config)
    unused = ["factory", "factory_kwargs", "call"]
    policy.spec = without_unused(policy.spec, unused, "a policy server", config)
    return policy


def _open_file(source: Checkpoint, config: RolloutConfig) -> Model:
    source.check_downloaded()
    if source.backend == "onnx":
        from roboeval.policy.formats.onnx import OnnxModel

        return OnnxModel(source, config)
    if source.is_lerobot:
        from roboeval.policy.formats.lerobot import load_lerobot

        return load_lerobot(source, config)
    from roboeval.policy.formats.torch import load_torch

    return load_torch(source, config)


def _open_object(source: object, config: RolloutConfig) -> Model:
    """A live module or policy, or the one that a Python file makes."""
    made, unused = source, ["factory", "weights"]
    with ExitStack() as undo:
        undo.enter_context(keeping_torch())
        if isinstance(source, Checkpoint):
            source.check_downloaded()
            with users_code(f"Calling {source.reference}"):
                made = load_object(source.reference)(**config.policy.factory_kwargs)
        else:
            unused.append("factory_kwargs")
        is_module = "torch" in sys.modules and isinstance(made, sys.modules["torch"].nn.Module)
        kind = "a module that is already built" if is_module else "a Python policy"
        _refuse_another_model(config, kind, backend="torch" if is_module else None)
        policy: Model
        if is_module and not (hasattr(made, "predict") and hasattr(made, "spec")):
            from roboeval.policy.formats.torch import open_module

            undo.close()  # This back end keeps torch's settings itself.
            policy = open_module(made, config, borrowed=made is source)  # type: ignore[arg-type]
        elif hasattr(made, "predict") or callable(made):
            policy = PythonModel(made, config, undo)
            unused.append("call")
        else:
            raise CheckpointError(
                f"A {type(made).__name__} can't be evaluated. A policy is an nn.Module, a function "
                "of its inputs, or an object with `spec`, `predict` and `reset`."
            )
    policy.spec = without_unused(policy.spec, unused, kind, config)
    return policy


def _refuse_another_model(config: RolloutConfig, kind: str, backend: str | None) -> None:
    """These options choose among models, and here there is only the one."""
    if config.resume:
        return
    if config.backend not in (None, backend):
        raise ConfigError(f"--backend {config.backend} can't run {kind}. Drop the option.")
    if config.policy.weights:
        raise ConfigError(
            f"policy.weights chooses among the weights in a file, and this is {kind}. Drop it."
        )
