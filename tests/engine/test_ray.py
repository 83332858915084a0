"""Ray, on a real cluster."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from roboeval import load_run, rollout
from roboeval.store.fingerprint import Fingerprint
from tests.support import ASSETS, write_yaml

pytest.importorskip("ray", reason="needs the ray extra")

LOOPBACK_ONLY = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
NAMES_OTHER_CODE = """
import numpy as np

class Policy:
    spec = {{"env": "demo-transfer", "inputs": {{"top": {{"camera": "top", "size": "8x8"}}}},
            "action": {{"transform": "{}:half"}}}}

    def reset(self, seed): pass
    def predict(self, inputs): return np.full((1, 1, 14), 0.5)
"""


@pytest.mark.slow
def test_losing_a_node_in_mid_run_changes_no_result(seeker):
    if not shutil.which("unshare") or subprocess.run([*LOOPBACK_ONLY, "true"]).returncode:
        pytest.skip("needs `unshare` and `ip`, to keep Ray on loopback")
    fragile = {"env": f"{ASSETS}/tasks.py:Fragile"}
    write_yaml("s.yaml", tasks={"a": fragile, "b": fragile | {"env_kwargs": {"control_hz": 25}}})
    Path("glue").mkdir()
    Path("glue/half.py").write_text("def half(rows): return rows / 2")
    config = write_yaml(
        "c.yaml",
        suite="s.yaml",
        policy={"action": {"transform": "glue/half.py:half"}},
        episodes=10,
        max_steps=200,
        video_size="32x32",
        video_fps=1,
    )
    local = rollout(seeker, config=config, threads=1)
    Path("own").mkdir()
    Path("own/policy.py").write_text(NAMES_OTHER_CODE.format(Path("glue/half.py").resolve()))
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    command = [*LOOPBACK_ONLY, sys.executable, ASSETS / "ray_cluster.py", seeker]
    result = subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert int(result.stdout.split("node ended:")[1].split()[0]) < 20
    assert f"refused: {Path('glue/half.py').resolve()} " in result.stdout
    assert np.all(np.load("own-run/ep00/trajectory.npz")["action"] == 0.25)
    assert Path("own-run/ep00/policy_view_top.png").is_file()
    assert len(list(Path("own-run/ep00").glob("rollout_*.mp4"))) == 1
    shared, remote = load_run("shared"), load_run("out")
    assert shared.episodes == local.episodes[:4]
    assert (shared.manifest.shared_calls.copies, shared.manifest.shared_calls.calls) == (1, 800)
    assert remote.manifest.config["workers"] == 2
    assert remote.episodes == local.episodes
    assert remote.manifest.checkpoint == local.manifest.checkpoint
    assert Fingerprint.of(remote.manifest) == Fingerprint.of(local.manifest)
    assert "/roboeval-" not in (remote.path / "run.json").read_text()
    video = "ep19/rollout_above.mp4"
    assert (remote.path / video).read_bytes() == (local.path / video).read_bytes()
    assert remote.summary.episodes[19].artifact_paths.video == str(remote.path / video)
