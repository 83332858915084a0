"""The floor for ACT on ALOHA: bare steps, and a frame and a model call every 8.

Each episode has a process, so the floor shares the machine as roboeval's workers do. It has the
same allocator settings too.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

os.environ.update(LP_NUM_THREADS="0", OMP_NUM_THREADS="1")

import numpy as np

from roboeval.engine.process import keep_freed_memory
from roboeval.sim.loading import make_env
from tools.benchmarks.marks import working

IMAGE, STATE = "observation.images.top", "observation.state"


def load(checkpoint: Path) -> Callable[[dict], np.ndarray]:
    if checkpoint.suffix == ".onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(checkpoint, options, ["CPUExecutionProvider"])
        return lambda inputs: session.run(None, inputs)[0][0]
    import torch
    from lerobot.policies.factory import get_policy_class, make_pre_post_processors

    policy = get_policy_class("act").from_pretrained(checkpoint)
    before, after = make_pre_post_processors(policy.config, checkpoint)

    def predict(inputs: dict) -> np.ndarray:
        tensors = {name: torch.from_numpy(value) for name, value in inputs.items()}
        return after(policy.predict_action_chunk(before(tensors)))[0].numpy()

    return predict


def play(env: Any, predict: Callable[[dict], np.ndarray], seed: int, steps: int) -> None:
    env.reset(seed)
    for step in range(steps):
        if step % 8 == 0:
            frame = env.render("top", (640, 480)).transpose(2, 0, 1)
            image = frame[None].astype(np.float32, order="C") / 255
            state = env.read(["agent_pos"])["agent_pos"][None].astype(np.float32)
            chunk = predict({STATE: state, IMAGE: image})
        env.unwrapped.step(chunk[step % 8])


def work(given: argparse.Namespace, seed: int, together: Barrier) -> None:
    keep_freed_memory()
    predict, env = load(given.ckpt), make_env("gym_aloha/AlohaTransferCube-v0", {})
    play(env, predict, seed, steps=1)  # The warm-up.
    together.wait()
    play(env, predict, seed, given.max_steps)
    together.wait()
    env.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ckpt", type=Path)
    parser.add_argument("--episodes", type=int)
    parser.add_argument("--max-steps", type=int)
    given = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    together = context.Barrier(given.episodes + 1, timeout=600)
    for seed in range(given.episodes):
        context.Process(target=work, args=(given, seed, together)).start()
    together.wait()
    with working():
        together.wait()


if __name__ == "__main__":
    main()
