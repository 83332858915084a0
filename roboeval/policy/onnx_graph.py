"""What an ONNX graph does that its inputs and outputs don't show."""

from __future__ import annotations

import mmap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from roboeval.errors import TrainingModeError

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
