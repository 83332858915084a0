"""Gymnasium environments, against plain loops."""

import importlib.util
from contextlib import closing

import gymnasium
import mujoco
import numpy as np
import onnxruntime
import pytest

from roboeval import RoboevalError, load_run, rollout
from roboeval.sim.loading import make_env
from tests.support import ASSETS, CONFIGS, Scripted, actions, read_video, trajectory, write_onnx

NESTED = "tests.assets.gym_tasks:Nested-v0"
HEAVIER = f"{ASSETS}/gym_tasks.py:Heavier"
needs_fetch = pytest.mark.skipif(
    not importlib.util.find_spec("gymnasium_robotics"), reason="needs gymnasium-robotics"
)


def plain_returns(env_id, policy, seeds, features=lambda observation, step: observation):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(policy, options, ["CPUExecutionProvider"])
    returns = []
    for seed in seeds:
        env, rewards, done = gymnasium.make(env_id), [], False
        observation, _ = env.reset(seed=seed)
        while not done:
            inputs = np.float32(features(observation, len(rewards)))[None]
            action = session.run(None, {"obs": inputs})[0][0]
            observation, reward, terminated, truncated, _ = env.step(action)
            rewards.append(float(reward))
            done = terminated or truncated
        returns.append(sum(rewards))
    return returns


@pytest.mark.parametrize(
    ("folder", "env", "published"),
    [("hopper_ppo", "Hopper-v5", 2410), ("halfcheetah_sac", "HalfCheetah-v5", 9535)],
)
def test_returns_equal_a_plain_loop(cli, shared, folder, env, published):
    policy = shared / "policies" / folder / "policy.onnx"
    small = ["--video-size=64x48", "--video-fps=1"]
    result = cli("rollout", "--ckpt", policy, "--env", env, *small)
    run = load_run(f"runs/{folder}")
    assert "no success signal" in result.out
    assert run.summary.episode_rewards == plain_returns(env, policy, range(5))
    assert run.avg_reward == pytest.approx(published, rel=0.03)
    assert read_video(run.path / "ep00/rollout_track.mp4")[1][-1].std() > 10


@needs_fetch
def test_fetch_reach_equals_a_plain_loop(shared):
    def features(seen, step):
        return [*seen["achieved_goal"], *seen["desired_goal"], *seen["observation"], 1 - step / 50]

    policy = shared / "policies/fetch_reach_tqc/policy.onnx"
    run = rollout(policy, config=CONFIGS / "fetch_reach.yaml", video_size="64x64", video_fps=2)
    assert run.summary.episode_rewards == plain_returns("FetchReach-v4", policy, range(5), features)
    assert run.success_rate == 1


@needs_fetch
def test_fetchs_marker_is_replayed_at_the_goal():
    with (
        closing(make_env("FetchReach-v4", {})) as live,
        closing(make_env("FetchReach-v4", {})) as replay,
    ):
        live.reset(3)
        replay.reset(4)
        replay.restore(live.snapshot())
        replay.render("free", (16, 16))
        marker = replay.simulation.data.site("target0").xpos
        np.testing.assert_allclose(marker, live.read(["desired_goal"])["desired_goal"], atol=1e-6)


@pytest.mark.skipif(
    not hasattr(mujoco.mjtSensor, "mjSENS_CONTACT"), reason="needs MuJoCo's contact sensor"
)
def test_go1_tracks_its_command(shared):
    robot = shared / "policies/go1_joystick"
    scene = {"scene": str(robot / "scene_mjx_feetonly_flat_terrain.xml")}
    options = {"episodes": 1, "no_video": True, "env_kwargs": scene}
    run = rollout(robot / "go1_policy.onnx", config=CONFIGS / "go1.yaml", **options)
    path = trajectory(run)["qpos"][50::50, :2]
    assert np.linalg.norm(np.diff(path, axis=0), axis=1).mean() == pytest.approx(0.5, rel=0.05)


def test_the_step_limit_can_be_raised_and_a_model_without_cameras_gets_a_video():
    run = rollout(
        Scripted(), env="Reacher-v5", episodes=1, max_steps=60, video_size="32x32", video_fps=1
    )
    assert run.episodes[0].num_steps == 60
    assert (run.path / "ep00/rollout_free.mp4").exists()


def test_the_step_limit_of_an_environment_that_a_file_makes_can_be_raised():
    options = {"env": f"{ASSETS}/gym_tasks.py:reacher", "episodes": 1, "no_video": True}
    assert rollout(Scripted(), **options).episodes[0].num_steps == 50
    assert rollout(Scripted(), max_steps=60, **options).episodes[0].num_steps == 60


@pytest.mark.parametrize("pixels", [False, True])
def test_edits_to_the_model_last_one_episode(pixels):
    inputs = {"x": {"state": "state" if pixels else "observation"}}
    push = Scripted(lambda _: np.ones((1, 2)), inputs=inputs)
    options = {"env": HEAVIER, "env_kwargs": {"pixels": pixels}, "no_video": True}
    third = rollout(push, episodes=3, **options).episodes[2]
    assert rollout(push, episodes=1, seed=2, **options).episodes[0].reward == third.reward


def test_a_wrapper_can_say_how_to_hold_still():
    options = {"latency_ms": 20, "hold": "repeat", "episodes": 1, "no_video": True}
    run = rollout(Scripted(horizon=4), env=HEAVIER, **options)
    assert actions(run)[0].tolist() == [0.25, -0.5]


@needs_fetch
def test_fetch_says_when_it_starts_at_its_goal():
    with closing(make_env("FetchReach-v4", {})) as env:
        found = set()
        for seed in range(150):
            solved = env.reset(seed).success
            start, goal = env.read(["achieved_goal", "desired_goal"]).values()
            assert solved == (np.linalg.norm(start - goal) < 0.05)
            found.add(solved)
    assert found == {True, False}


def test_a_divergence_inside_gymnasium_is_caught():
    with closing(make_env("Hopper-v5", {})) as env:
        env.reset(0)
        env.simulation.data.qvel[:] = 10 * mujoco.mjMAXVAL
        with pytest.raises(RoboevalError, match="diverged"):
            env.step(np.zeros(3))


def nested_policy():
    inputs = {
        "angle": {"state": "arm.angle"},
        "mode": {"state": "arm.mode", "one_hot": 3},
        "image": {"camera": "pixels", "size": "8x6"},
    }
    return Scripted(lambda _: np.array([[2.0, -3.0, 1.0]]), inputs=inputs)


@pytest.mark.parametrize(("flag", "rate"), [("is_success", 1), ("success", 1), ("other", None)])
def test_nested_spaces_and_either_success_key_are_read(flag, rate):
    policy = nested_policy()
    run = rollout(policy, env=NESTED, env_kwargs={"flag": flag}, episodes=1, video_size="32x16")
    assert (run.success_rate, run.avg_reward) == (rate, 6 * 12)
    np.testing.assert_allclose(policy.seen[1]["angle"] - policy.seen[0]["angle"], [[2, -3]], 1e-6)
    assert policy.seen[0]["mode"].tolist() == [[0, 0, 1]]
    np.testing.assert_allclose(policy.seen[0]["image"], np.full((1, 3, 6, 8), 0.2))
    frame = read_video(run.path / "ep00/rollout_render.mp4")[1][0]
    np.testing.assert_allclose(frame[8, [2, 16], 0], [0, 200], atol=6)


def test_an_environment_that_ignores_its_seed_warns():
    run = rollout(
        nested_policy(), env=NESTED, env_kwargs={"seeded": False}, episodes=1, no_video=True
    )
    assert "not reproducible" in run.manifest.warnings[0]


def test_a_flat_input_for_a_dict_observation_is_refused_with_the_keys(refused):
    write_onnx("p.onnx", "(float[N, 7] obs) => (float[N, 7] actions) { actions = Identity(obs) }")
    message = refused("rollout", "--ckpt", "p.onnx", "--env", NESTED)
    for part in ("obs float32[?, 7]", "arm.angle[2]", "arm.mode[]", "pixels[6, 8, 3]"):
        assert part in message
    assert len(message) < 600


def test_q_values_become_the_best_allowed_action():
    q_values = np.array([[0, 1, 2, 3, 9, 8.0]])  # Picking up and dropping off are seldom allowed.
    policy = Scripted(lambda _: q_values, inputs={"cell": {"state": "observation"}})
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    run = rollout(policy, env=taxi, episodes=1, max_steps=15, no_video=True, seed=2)
    env = gymnasium.make(taxi)
    info = env.reset(seed=2)[1]
    for (action,) in actions(run):
        assert (
            action
            == np.flatnonzero(info["action_mask"])[np.argmax(q_values[0][info["action_mask"] == 1])]
        )
        info = env.step(int(action))[-1]


@pytest.mark.parametrize("answer", [[2.0], [0.5], [np.nan, 1.0]])
def test_a_choice_that_is_none_of_the_options_is_invalid(answer):
    run = rollout(
        Scripted(lambda _: np.array([answer])), env="CartPole-v1", episodes=1, no_video=True
    )
    assert run.episodes[0].status == "invalid_action"


def test_logits_are_sampled_by_their_softmax():
    kwargs = {"observations": [1], "branches": [3]}
    policy = Scripted(lambda _: np.log([[0.5, 0.1, 0.4]]))
    options = {"episodes": 1, "max_steps": 1500, "stochastic": True}
    run = rollout(policy, env="tests.assets.gym_tasks:Shaped-v0", env_kwargs=kwargs, **options)
    assert np.bincount(actions(run)[:, 0].astype(int)) / 1500 == pytest.approx(
        [0, 0.2, 0.8], abs=0.03
    )
