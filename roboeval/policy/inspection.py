"""What a checkpoint is, without running it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, cast

from roboeval.config.rollout import RolloutConfig
from roboeval.errors import NoFactoryError
from roboeval.policy.base import Model, Port
from roboeval.policy.checkpoint import Checkpoint
from roboeval.policy.formats import open_policy

if TYPE_CHECKING:
    from roboeval.policy.formats.onnx import OnnxModel


def inspect_checkpoint(checkpoint: Checkpoint, config: RolloutConfig) -> dict[str, Any]:
    """Null stands for what only a run would show."""
    facts: dict[str, Any] = {"path": checkpoint.reference, "sha256": checkpoint.sha256()}
    try:
        policy = open_policy(checkpoint, config.model_copy(update={"device": "cpu"}))
    except NoFactoryError as bare:
        unknown = dict.fromkeys(("inputs", "outputs", "horizon"))
        return facts | {
            "format": bare.format,
            "parameters": bare.values,
            **unknown,
            "spec": bare.spec,
        }
    with closing(policy):
        model, spec = policy.info, policy.spec
        shapes = [
            port.shape or ()
            for name, port in model.outputs.items()
            if "action" in name or len(model.outputs) == 1
        ]
        rows = (shape[1] if len(shape) == 3 else 1 for shape in shapes if len(shape) > 1)
        inputs, outputs = _declared_ports(policy)
        return facts | {
            "format": model.details.get("format", model.backend),
            "parameters": count_parameters(policy, checkpoint),
            "inputs": {name: str(port) for name, port in inputs.items()} or None,
            "outputs": {name: str(port) for name, port in outputs.items()} or None,
            "horizon": spec.horizon or next(rows, None),
            "spec": spec.model_dump(mode="json", exclude_defaults=True),
        }


def _declared_ports(policy: Model) -> tuple[Mapping[str, Port], Mapping[str, Port]]:
    """The inputs and outputs in the file's own order and layout."""
    if policy.info.backend != "onnx":
        return policy.info.inputs or {}, policy.info.outputs
    graph = cast("OnnxModel", policy)
    outputs: dict[str, Port] = {}
    for position, name in enumerate(graph.output_names):
        label = f"{name} (again at {position})" if name in outputs else name
        outputs[label] = graph.graph_outputs[name]
    return graph.graph_inputs, outputs


def count_parameters(policy: Model, checkpoint: Checkpoint) -> int | None:
    """For ONNX, the floating-point values in the graph, among which exporters put constants too."""
    if policy.info.backend == "onnx":
        import onnx

        graph = onnx.load(checkpoint.path, format="protobuf", load_external_data=False).graph
        shapes_and_flags = (onnx.TensorProto.INT64, onnx.TensorProto.BOOL)
        return sum(
            math.prod(t.dims) for t in graph.initializer if t.data_type not in shapes_and_flags
        )
    module = getattr(policy, "module", None)
    return None if module is None else sum(each.numel() for each in module.parameters())
