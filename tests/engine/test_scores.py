"""What counts as a success."""

import numpy as np
import pytest

from roboeval import compare, load_run, rollout
from tests.support import (
    COUNTER,
    ECHO,
    SLIDER,
    UNSTABLE,
    Scripted,
    read_json,
    trajectory,
    write_onnx,
    write_yaml,
)


def counter(policy=None, episodes=1, **options):
    keys = {"goal_steps", "signal", "seeded", "crash_seeds"} & set(options)
    kwargs = {key: options.pop(key) for key in keys}
    policy = policy or Scripted()
    return rollout(
        policy, env=COUNTER, env_kwargs=kwargs, episodes=episodes, no_video=True, **options
    )


def test_success_is_null_without_a_signal():
    run = counter(signal=False, episodes=2)
    assert read_json(run.path / "ep00/episode.json")["success"] is None
    assert run.success_rate is None
    assert run.success_ci95 is None


def test_a_goal_met_at_reset_warns_and_is_no_success(caplog):
    run = counter(goal_steps=[-1])
    assert "already met at reset" in caplog.text
    assert "already met at reset" in run.manifest.warnings[0]
    assert run.success_rate == 0


def test_a_mujoco_task_is_asked_at_reset_too():
    policy = Scripted(inputs={"x": {"state": "qpos"}})
    run = rollout(policy, env=SLIDER.replace(":Slider", ":Solved"), episodes=1, no_video=True)
    assert (run.episodes[0].success_at_reset, run.success_rate) == (True, 0)


@pytest.mark.parametrize(
    ("goal_steps", "rule", "expected"),
    [
        ([3, 4], "any", (True, 3, False)),
        ([3, 4], "final", (False, 3, False)),
        ([9], "any", (True, 9, True)),
        ([9], "final", (True, 9, True)),
        ([10], "any", (False, None, False)),
    ],
)
def test_the_success_rule_decides_at_which_step_the_goal_counts(goal_steps, rule, expected):
    episode = counter(goal_steps=goal_steps, success_rule=rule).episodes[0]
    assert (episode.success, episode.success_step, episode.success_at_end) == expected


def test_stop_on_success_ends_the_episode():
    assert counter(goal_steps=[3], stop_on_success=True).episodes[0].num_steps == 4


def test_episodes_that_raise_stay_in_the_denominator(cli):
    write_yaml("c.yaml", env=COUNTER, env_kwargs={"crash_seeds": [0, 6], "goal_steps": [0]})
    write_onnx("p.onnx", ECHO)
    result = cli(
        "rollout", "--ckpt=p.onnx", "--config=c.yaml", "--episodes=10", "--no-video", "-o", "r"
    )
    run = load_run("r")
    assert result.code == 1
    assert run.score.statuses == {"ok": 8, "error": 2}
    assert run.success_rate == 0.8
    assert "8/10" in result.out
    assert "2 error" in result.out
    assert result.err.count("error  reward 2  2 steps: OSError: the gripper fell off") == 2
    assert "tasks.py" in run.episodes[6].traceback
    assert read_json("r/rollout_summary.json")["num_episodes"] == 10


def test_a_policy_that_raises_at_once_leaves_null_statistics():
    def picky(inputs):
        assert inputs["observation"][0, 1] != 0
        return np.zeros((1, 2))

    run = counter(Scripted(picky), episodes=2, goal_steps=[0])
    summary = read_json(run.path / "ep00/rollout_summary.json")
    assert [episode.status for episode in run.episodes] == ["error", "ok"]
    assert run.success_rate == 0.5
    assert summary["avg_total_time_ms"] is None
    assert summary["episode_max_rewards"] == [None]


def test_divergence_is_never_a_success():
    values = iter([0.0] * 7 + [9e9] * 100)
    policy = Scripted(lambda _: np.full((1, 2), next(values)), inputs={"x": {"state": "qpos"}})
    episode = rollout(policy, env=UNSTABLE, episodes=1, no_video=True).episodes[0]
    assert episode.success_step == 0
    assert (episode.status, episode.success) == ("diverged", False)


def test_divergence_is_no_success_by_its_reward_or_with_one_that_is_not_finite():
    policy = Scripted(inputs={"x": {"state": "qpos"}})
    run = rollout(policy, env=SLIDER.replace(":Slider", ":Overflowing"), episodes=1, no_video=True)
    assert (run.episodes[0].status, run.episodes[0].max_reward) == ("diverged", 4)
    assert (run.success_rate, compare(run, run, success_reward=4).runs[0].successes) == (0, 0)


def test_divergence_is_caught_where_the_environment_steps_mujoco_itself():
    policy = Scripted(lambda _: np.full((1, 2), 9e9))
    run = rollout(policy, env=SLIDER.replace(":Slider", ":Bare"), episodes=1)
    assert (run.episodes[0].status, run.success_rate) == ("diverged", 0)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("clip", [None, [-1, 1]])
def test_a_non_finite_action_reaches_nothing(poison, clip):
    chunk = np.zeros((1, 8, 2))
    chunk[0, 5, 1] = poison
    policy = Scripted(lambda _: chunk, inputs={"x": {"state": "qpos"}}, action={"clip": clip})
    run = rollout(policy, env=SLIDER, episodes=1, video_size="32x32")
    episode = run.episodes[0]
    assert (episode.status, episode.num_steps, episode.success) == ("invalid_action", 5, False)
    assert all(np.isfinite(value).all() for value in trajectory(run).values())
    assert len([read_json(path) for path in run.path.rglob("*.json")]) == 5


def test_identical_episodes_give_no_interval(caplog):
    run = counter(seeded=False, goal_steps=[1], episodes=4)
    assert (run.success_rate, run.success_ci95) == (1, None)
    assert "Start states repeat" in caplog.text
