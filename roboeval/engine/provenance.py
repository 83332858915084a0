"""Recording what a run depended on."""

from __future__ import annotations

import contextlib
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from roboeval.engine.rig import Rig
from roboeval.engine.threads import usable_cores
from roboeval.errors import storable
from roboeval.sim.mujoco import gl
from roboeval.sim.mujoco.simulation import simulation_of
from roboeval.store.manifest import Provenance

_PACKAGES = (
    *("roboeval", "mujoco", "numpy", "torch", "onnxruntime", "onnxruntime-gpu"),
    *("imageio-ffmpeg", "gymnasium", "gymnasium-robotics", "gym-aloha", "lerobot"),
)


def provenance_of(rig: Rig, home: Path) -> Provenance:
    config, model, simulation = rig.config, rig.policy.info, simulation_of(rig.env)
    draws = config.filmed or config.policy.cameras
    return Provenance(
        command=[storable(word) for word in sys.argv],
        git_commit=_git_commit(home),
        model_hash=simulation.model_hash() if simulation else None,
        code_sha256=config.code_hashes(),
        packages=_versions(),
        platform=platform.platform(terse=True),
        cpu=f"{_cpu_name()} x {usable_cores()}",
        gl_renderer=gl.renderer_name() if simulation and draws else None,
        backend=model.backend,
        device=model.device,
        backend_details=dict(model.details),
        threads=rig.threads,
    )


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    if cv2 := sys.modules.get("cv2"):  # Several wheels share this module, so ask the one that won.
        versions["cv2"] = cv2.__version__
    return versions


def _git_commit(folder: Path) -> str | None:
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40"]
    try:
        described = subprocess.run(
            [*command, "--exclude=*"],
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=10,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return described.stdout.strip()


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, None) or platform.processor() or platform.machine()
