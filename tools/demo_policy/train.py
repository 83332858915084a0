"""Trains the demo policy from nothing and bundles it: `python -m tools.demo_policy.train`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tqdm import trange

from roboeval.config.policy import SPEC_KEY
from roboeval.demo.network import HORIZON, IMAGE_SIZE, DemoNetwork
from tools.demo_policy.bundle import bundle
from tools.demo_policy.demonstrations import CAMERA, Demonstrations, record

LAST_STEP = 83_124
SNAPSHOTS = (5_000, 20_000, LAST_STEP)
BATCH = 32
PIXELS = {"mean": 0.4, "std": 0.25}
LEAST_STD = np.array([0.1] * 6 + [0.015] + [0.1] * 6 + [0.015])
"""Keeps a joint that hardly moves from having its noise magnified."""


def describe(mean: np.ndarray, std: np.ndarray) -> dict:
    """The policy spec that travels inside each snapshot."""
    normalize = {"mean": mean.tolist(), "std": std.tolist()}
    return {
        "env": "demo-transfer",
        "control_hz": 50,
        "factory": "roboeval.demo.network:DemoNetwork",
        "horizon": HORIZON,
        "action_steps": 8,
        "inputs": {
            "qpos": {"state": "qpos", "normalize": normalize},
            "image": {"camera": CAMERA, "size": [IMAGE_SIZE, IMAGE_SIZE], "normalize": PIXELS},
        },
        "action": {"normalize": normalize},
    }


def train(data: Demonstrations, out: Path) -> None:
    torch.manual_seed(0)
    mean, std = data.qpos.mean(axis=0), np.maximum(data.qpos.std(axis=0), LEAST_STD)
    metadata = {SPEC_KEY: json.dumps(describe(mean, std))}
    frames = torch.from_numpy(data.frames)
    qpos = torch.from_numpy((data.qpos - mean) / std).float()
    chunks = torch.from_numpy((data.chunks - mean) / std).float()

    network = DemoNetwork().to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.01, fused=True)
    rate = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 1.5e-3, total_steps=LAST_STEP, pct_start=0.02, cycle_momentum=False
    )
    progress = trange(1, LAST_STEP + 1, desc="training", mininterval=20)
    for step in progress:
        batch = torch.randint(len(frames), (BATCH,))
        # Brightness varies a little, as it does between OpenGL drivers.
        gain = torch.empty(BATCH, 1, 1, 1).uniform_(0.92, 1.08) / (255 * PIXELS["std"])
        images = frames.index_select(0, batch).float().mul_(gain)
        images = images.sub_(PIXELS["mean"] / PIXELS["std"]).permute(0, 3, 1, 2)
        loss = (network(qpos[batch], images) - chunks[batch]).abs().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        rate.step()
        progress.set_postfix(loss=loss.item(), refresh=False)
        if step in SNAPSHOTS:
            weights = {name: value.contiguous() for name, value in network.state_dict().items()}
            save_file(weights, out / f"step{step}.safetensors", metadata)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=1200, help="demonstrations to record")
    parser.add_argument("--out", type=Path, default=Path("build/demo-training"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # A sharp softmax is full of denormals, which are slow.
    train(record(arguments.episodes), arguments.out)
    for step in SNAPSHOTS:
        bundle(arguments.out / f"step{step}.safetensors")


if __name__ == "__main__":
    main()
