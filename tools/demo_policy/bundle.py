"""Copies chosen snapshots into the package, each with its ONNX export."""

from __future__ import annotations

import shutil
from pathlib import Path

import onnx
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from roboeval.demo.network import IMAGE_SIZE, JOINTS, DemoNetwork
from roboeval.policy.checkpoint import DEMO_FOLDER, Checkpoint
from roboeval.policy.onnx_backend import SOURCE_HASH_KEY


def bundle(snapshot: Path) -> None:
    weights = Path(shutil.copyfile(snapshot, DEMO_FOLDER / snapshot.name))
    network = DemoNetwork().eval()
    network.load_state_dict(load_file(weights))
    example = torch.zeros(2, JOINTS), torch.zeros(2, 3, IMAGE_SIZE, IMAGE_SIZE)
    batch = {0: torch.export.Dim("batch")}
    program = torch.onnx.export(
        network, example, output_names=["actions"], dynamic_shapes=(batch, batch), verbose=False
    )
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of the machine that exported.
    with safe_open(weights, "pt") as file:
        metadata = file.metadata() | {SOURCE_HASH_KEY: Checkpoint(weights).sha256()}
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, weights.with_suffix(".onnx"))
