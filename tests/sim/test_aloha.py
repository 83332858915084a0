"""gym-aloha on demand is gym-aloha."""

import importlib.util
from contextlib import closing

import gymnasium
import numpy as np
import pytest

from roboeval import RoboevalError, rollout
from roboeval.sim.loading import make_env
from tests.support import Scripted, read_video

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("gym_aloha"), reason="needs the aloha extra"
)


@pytest.mark.parametrize("task", ["TransferCube", "Insertion"])
def test_states_rewards_and_frames_are_bit_identical(task):
    name = f"gym_aloha/Aloha{task}-v0"
    with closing(make_env(name, {})) as ours:
        theirs = gymnasium.make(name, obs_type="pixels_agent_pos")
        start = theirs.reset(seed=5)[0]["agent_pos"]
        moves = np.float32(start + np.random.default_rng(0).normal(0, 0.2, (4, 14)))
        assert np.abs(moves).max() > 1  # Outside the declared range, and not to be clipped.
        expected = [theirs.step(move) for move in moves]
        theirs.unwrapped._env.physics.free()
        ours.reset(5)
        for move, (seen, reward, _, _, info) in zip(moves, expected, strict=True):
            assert ours.step(move)[:2] == (reward, info["is_success"])
            np.testing.assert_array_equal(ours.read(["agent_pos"])["agent_pos"], seen["agent_pos"])
            np.testing.assert_array_equal(ours.render("top", (640, 480)), seen["pixels"]["top"])


def test_it_runs_past_its_own_limit_and_draws_nothing_itself():
    policy = Scripted(
        lambda seen: np.repeat(seen["x"][:, None], 50, 1), inputs={"x": {"state": "agent_pos"}}
    )
    options = {"episodes": 1, "max_steps": 310, "camera": "angle", "video_fps": 0.5}
    run = rollout(policy, env="gym_aloha/AlohaTransferCube-v0", **options)
    assert (run.episodes[0].num_steps, run.success_rate) == (310, 0)
    assert read_video(run.path / "ep00/rollout_angle.mp4")[1][0].std() > 10
    with closing(make_env("gym_aloha/AlohaTransferCube-v0", {})) as env:
        env.step(np.zeros(14))
        assert env.unwrapped._env.physics._contexts is None


def test_s4_divergence_is_named():
    with closing(make_env("gym_aloha/AlohaTransferCube-v0", {})) as env:
        env.simulation.data.qvel[:] = 1e12
        with pytest.raises(RoboevalError, match="diverged"):
            env.step(np.zeros(14))
