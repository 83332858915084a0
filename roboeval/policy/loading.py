"""Choosing the back end for a checkpoint or a live object. Only that one is imported."""

from __future__ import annotations

import sys

from roboeval.config.rollout import RolloutConfig
from roboeval.errors import CheckpointError
from roboeval.policy.checkpoint import Checkpoint
from roboeval.policy.protocol import Backend, Policy
from roboeval.policy.python_backend import PythonBackend


def open_policy(source: object, config: RolloutConfig) -> Backend:
    if isinstance(source, Checkpoint):
        source.check_downloaded()
        if source.backend == "onnx":
            from roboeval.policy.onnx_backend import OnnxBackend

            return OnnxBackend(source, config)
        from roboeval.policy.torch_backend import load_torch

        return load_torch(source, config)
    if isinstance(source, Policy):
        return PythonBackend(source, config)
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module):
        from roboeval.policy.torch_backend import borrow_module

        return borrow_module(source, config)
    raise CheckpointError(
        f"A {type(source).__name__} can't be evaluated. Give a checkpoint's name or path, an "
        "nn.Module, or an object with `spec`, `predict` and `reset`."
    )
