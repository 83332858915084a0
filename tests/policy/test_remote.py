"""A policy behind a WebSocket."""

import socket
import subprocess

import numpy as np
import pytest

from roboeval import RoboevalError, rollout
from tests.support import ASSETS, CONFIGS, ROOT, actions

SERVER_PYTHON = ROOT / ".venv-openpi/bin/python"
OPTIONS = {"config": CONFIGS / "openpi.yaml", "episodes": 2, "max_steps": 20, "no_video": True}


@pytest.fixture(scope="module")
def url():
    if not SERVER_PYTHON.exists():
        pytest.skip("needs `make .venv-openpi`, as openpi-client pins numpy below 2")
    command = [SERVER_PYTHON, ASSETS / "openpi_server.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        yield f"ws://127.0.0.1:{int(server.stdout.readline())}"
        server.kill()


def test_observations_and_the_prompt_go_out_and_chunks_come_back(url):
    run = rollout(url, **OPTIONS)
    assert run.score.statuses == {"ok": 2}
    assert run.summary.episodes[0].num_model_forwards == 4
    np.testing.assert_allclose(
        actions(run)[0, :3], [len("hand the cube to the other arm") / 100, -2, 2.1], 1e-6
    )


def test_a_slow_answer_is_a_timeout_of_that_episode_only(url):
    run = rollout(url, policy={"prompt": "stall", "timeout_s": 0.5}, **OPTIONS)
    assert [(each.status, each.num_steps) for each in run.episodes] == [("timeout", 15)] * 2


def test_the_servers_error_is_shown(url):
    with pytest.raises(RoboevalError, match="out of memory"):
        rollout(url, policy={"prompt": "fail"}, **OPTIONS)


def test_no_server_is_bad_input(refused):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"ws://127.0.0.1:{unused.getsockname()[1]}"
        assert address in refused("rollout", "--ckpt", address, "--config", OPTIONS["config"])
