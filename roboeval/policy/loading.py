"""Choosing the back end for a checkpoint, a server or a live object. Only that one is imported."""

from __future__ import annotations

import sys

from roboeval.config.code import load_object, users_code
from roboeval.config.rollout import RolloutConfig
from roboeval.errors import CheckpointError, ConfigError
from roboeval.policy.checkpoint import Checkpoint, Server
from roboeval.policy.protocol import Backend
from roboeval.policy.python_backend import PythonBackend


def open_policy(source: object, config: RolloutConfig) -> Backend:
    if isinstance(source, Server):
        try:
            from roboeval.policy.remote_backend import RemoteBackend
        except ImportError:
            raise CheckpointError('A remote policy needs roboeval\'s "remote" extra.') from None
        return RemoteBackend(source.url, config)
    if config.policy.prompt is not None:
        raise ConfigError("policy.prompt is sent to a policy server, and this isn't one.")
    if not isinstance(source, Checkpoint):
        return _open_object(source, config, borrowed=True)
    source.check_downloaded()
    if source.backend == "python":
        with users_code(f"Calling {source.reference}"):
            made = load_object(source.reference)(**config.policy.factory_kwargs)
        return _open_object(made, config, borrowed=False)
    if source.backend == "onnx":
        from roboeval.policy.onnx_backend import OnnxBackend

        return OnnxBackend(source, config)
    if source.is_lerobot:
        from roboeval.policy.lerobot_folder import load_lerobot

        return load_lerobot(source, config)
    from roboeval.policy.torch_backend import load_torch

    return load_torch(source, config)


def _open_object(policy: object, config: RolloutConfig, *, borrowed: bool) -> Backend:
    is_module = "torch" in sys.modules and isinstance(policy, sys.modules["torch"].nn.Module)
    if is_module and not (hasattr(policy, "predict") and hasattr(policy, "spec")):
        from roboeval.policy.torch_backend import open_module

        return open_module(policy, config, borrowed)  # type: ignore[arg-type]
    if hasattr(policy, "predict") or callable(policy):
        return PythonBackend(policy, config)
    raise CheckpointError(
        f"A {type(policy).__name__} can't be evaluated. A policy is an nn.Module, a function of "
        "its inputs, or an object with `spec`, `predict` and `reset`."
    )
