"""Checking that this machine can run a rollout, record its videos, use a GPU and run the suites."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from fractions import Fraction
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

from roboeval.errors import RoboevalError, first_line
from roboeval.policy.checkpoint import DEMO_FOLDER, Checkpoint
from roboeval.policy.cuda import gpu_count

_SUITE_PACKAGES = {"libero": "hf-libero", "metaworld": "metaworld", "robosuite": "robosuite"}
"""The distribution behind each benchmark."""


class Finding(NamedTuple):
    level: Literal["ok", "note", "problem"]
    detail: str
    fix: str = ""


def examine() -> Iterator[tuple[str, Finding]]:
    checks: dict[str, Callable[[], Finding]] = {
        "OpenGL": _opengl,
        "ffmpeg": _ffmpeg,
        "torch": _torch,
        "ONNX Runtime": _onnx_runtime,
        "OpenCV": _opencv,
    }
    for name, package in _SUITE_PACKAGES.items():
        checks[name] = partial(_benchmark, name, package)
    for name, check in checks.items():
        try:
            yield name, check()
        except RoboevalError as error:
            yield name, Finding("problem", str(error))
        except (ImportError, OSError, AttributeError) as error:
            fix = "Reinstall it with `pip install --force-reinstall`."
            yield name, Finding("problem", first_line(error), fix)


def _opengl() -> Finding:
    from roboeval.sim.mujoco import gl

    if not gl.is_software():
        return Finding("ok", gl.renderer_name())
    fix = "For an NVIDIA GPU, install its EGL; in Docker, set NVIDIA_DRIVER_CAPABILITIES=all."
    return Finding("note", f"{gl.renderer_name()} draws on the CPU.", fix)


def _ffmpeg() -> Finding:
    import numpy as np

    from roboeval.sim.video import Encoder, ffmpeg_path

    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Encoder(Path(folder, "test.mp4"), (16, 16), Fraction(25))) as encoder,
    ):
        encoder.write(np.zeros((16, 16, 3), np.uint8))
        encoder.finish()
    return Finding("ok", f"{ffmpeg_path()} encodes H.264.")


def _torch() -> Finding:
    import torch

    if torch.cuda.is_available():
        return Finding("ok", f"{torch.__version__}, with CUDA on {torch.cuda.get_device_name()}.")
    if gpu_count():
        fix = "Install the CUDA build of torch that suits the driver."
        return Finding("problem", f"{torch.__version__} can't use this machine's GPU.", fix)
    return Finding("ok", f"{torch.__version__}; no CUDA, as there is no NVIDIA driver.")


def _onnx_runtime() -> Finding:
    wheels = _installed("onnxruntime", "onnxruntime-gpu")
    if len(wheels) > 1:
        fix = "Run `pip uninstall onnxruntime onnxruntime-gpu`, then install just one."
        return Finding("problem", f"{' and '.join(wheels)} overwrite each other.", fix)
    from roboeval.config.rollout import RolloutConfig
    from roboeval.policy.formats.onnx import OnnxModel

    device = OnnxModel(Checkpoint(next(DEMO_FOLDER.glob("*.onnx"))), RolloutConfig()).info.device
    if device != "cpu":
        return Finding("ok", f"{wheels[0]}, with CUDA.")
    if gpu_count():
        fix = "Install onnxruntime-gpu, and the CUDA and cuDNN libraries that it was built for."
        return Finding("problem", f"{wheels[0]} can't use this machine's GPU.", fix)
    return Finding("ok", f"{wheels[0]}; no CUDA, as there is no NVIDIA driver.")


def _opencv() -> Finding:
    import cv2

    wheels = _installed("opencv-python", "opencv-python-headless", "opencv-contrib-python")
    if len(wheels) > 1:
        fix = "Either works. Before uninstalling one, note that it takes the other's files too."
        return Finding(
            "note", f"{' and '.join(wheels)} share cv2, which is {cv2.__version__}.", fix
        )
    return Finding("ok", f"cv2 {cv2.__version__}.")


def _benchmark(name: str, package: str) -> Finding:
    from roboeval.sim.suite import benchmark_of

    wheels = _installed(package)
    if not wheels:
        return Finding("ok", f'Not installed. Its suites come with the "{name}" extra.')
    benchmark = benchmark_of(name)
    assert benchmark is not None
    warnings = benchmark.check()
    found = f"{wheels[0]}, on {_installed('mujoco')[0]}."
    return Finding("note" if warnings else "ok", found, " ".join(warnings))


def _installed(*names: str) -> list[str]:
    return list(
        {f"{n} {found.version}": None for n in names for found in metadata.distributions(name=n)}
    )
