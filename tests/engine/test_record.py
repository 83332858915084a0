"""`--record failures`, with videos that are replayed and with those that are streamed."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from roboeval import RoboevalError, load_run, rollout
from roboeval.engine import progress
from tests.support import ASSETS, ECHO, LOTTERY, contents, read_json, write_onnx, write_yaml

REPLAYED = f"{ASSETS}/tasks.py:ReplayedLottery"
either_kind = pytest.mark.parametrize("env", [REPLAYED, LOTTERY], ids=["replayed", "streamed"])


@pytest.fixture(autouse=True)
def _training_run(_in_an_empty_folder):
    write_onnx("runs/x/step1.onnx", ECHO)
    write_yaml("runs/x/roboeval.yaml", episodes=4, max_steps=4, video_size="16x16")
    win(0, 3)


def win(*seeds):
    Path("wins.json").write_text(json.dumps(seeds))


def recorded(folder):
    return sorted(int(file.parent.name[2:]) for file in Path(folder).glob("*/*mp4*"))


def results(folder):
    """The files that only running an episode writes."""
    kept = "episode.json", "timing.json", "trajectory.npz"
    return {path: content for path, content in contents(folder).items() if path.name in kept}


@either_kind
@pytest.mark.parametrize("how", [{}, {"batch_size": 3}, {"workers": 2}], ids=str)
def test_only_failures_get_videos(env, how):
    done = rollout("step1", env=env, record="failures", **how)
    assert recorded(done.path) == [1, 2]
    summaries = read_json(done.path / "rollout_summary.json")["episodes"]
    videos = [str(done.path / f"ep0{index}/rollout_eye.mp4") for index in (1, 2)]
    assert [each["artifact_paths"]["video"] for each in summaries] == [None, *videos, None]


@either_kind
def test_an_episode_that_met_its_goal_and_then_crashed_is_a_failure(env):
    Path("late.py").write_text(
        f"from tests.assets.tasks import {env.rpartition(':')[2]} as Base\n"
        "class Late(Base):\n"
        "    def step(self, action):\n"
        "        assert (self.seed, self.count) != (3, 3)\n"
        "        return super().step(action)\n"
    )
    done = rollout("step1", env="late.py:Late", record="failures")
    assert (done.episodes[3].status, done.episodes[3].success_step) == ("error", 2)
    assert recorded(done.path) == [1, 2, 3]


@either_kind
def test_without_a_success_signal_all_are_recorded_with_one_warning(env, caplog):
    done = rollout("step1", env=env, env_kwargs={"signal": False}, record="failures")
    assert recorded(done.path) == [0, 1, 2, 3]
    assert caplog.text.count("can't tell which of its episodes failed") == 1


def test_the_progress_bar_counts_only_the_videos_that_are_made(monkeypatch):
    bars = []

    def shown(tqdm=progress.tqdm, **options):
        bars.append(tqdm(**options | {"disable": False}))
        return bars[-1]

    monkeypatch.setattr(progress, "tqdm", shown)
    rollout("step1", env=REPLAYED, record="failures")
    assert [(bar.n, bar.total) for bar in bars] == [(4, 4), (2, 2)]


@either_kind
def test_a_resume_leaves_successes_alone_until_all_are_asked_for(cli, env):
    rollout("step1", env=env, no_video=True, out="r")
    before = results("r")
    assert cli("rollout", "--resume=r", "--record=failures").code == 0
    assert recorded("r") == [1, 2]
    again = cli("rollout", "--resume=r")
    assert (again.code, "ep0" in again.err, recorded("r")) == (0, False, [1, 2])
    assert cli("rollout", "--resume=r", "--record=all").code == 0
    assert (recorded("r"), results("r")) == ([0, 1, 2, 3], before)
    assert all(each.artifact_paths.video for each in load_run("r").summary.episodes)


def test_running_failures_again_for_their_videos_cannot_raise_the_score():
    first = rollout("step1", env=LOTTERY, no_video=True, out="r")
    win(0, 1, 3)
    second = rollout(resume="r", record="failures")
    assert (second.episodes, recorded("r")) == (first.episodes, [2])
    assert any("ep01 went differently" in each for each in second.manifest.warnings)


def test_the_run_holds_every_result_all_the_while(monkeypatch):
    rollout("step1", env=LOTTERY, no_video=True, out="r")
    before = results("r")

    def copy_and_interrupt(*_):
        shutil.copytree("r", "killed")
        signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(progress.Progress, "episode_done", copy_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            rollout(resume="r", record="failures")
    assert results("r") == before
    assert [each.success for each in load_run("killed").episodes] == [True, False, False, True]
    win(0, 2, 3)
    assert rollout(resume="killed").success_rate == 0.5
    assert list(results("killed").values()) == list(before.values())


@pytest.mark.parametrize("how", [{}, {"workers": 2, "model_copies": 1}], ids=str)
def test_a_resume_adds_episodes_while_it_runs_others_again(how):
    rollout("step1", env=LOTTERY, no_video=True, episodes=2, out="r", **how)
    before = results("r")
    done = rollout(resume="r", record="failures", episodes=4)
    assert [each.success for each in done.episodes] == [True, False, False, True]
    assert recorded("r") == [1, 2]
    assert before.items() < results("r").items()


def test_a_new_episode_is_kept_though_its_video_fails_while_others_run_again():
    Path("blind.py").write_text(
        "from tests.assets.tasks import Lottery\n"
        "class Blind(Lottery):\n"
        "    def render(self, camera, size):\n"
        "        assert (self.seed, self.count) != (2, 3)\n"
        "        return super().render(camera, size)\n"
    )
    rollout("step1", env="blind.py:Blind", no_video=True, episodes=2, out="r")
    with pytest.raises(RoboevalError, match="Recording the video failed"):
        rollout(resume="r", record="failures", episodes=4)
    assert [each.success for each in load_run("r").episodes] == [True, False, False]


def test_render_takes_all_episodes_unless_it_is_asked_for_failures(cli, refused):
    rollout("step1", env=REPLAYED, no_video=True, record="failures", out="r")
    render = ["render", "r", "--camera=eye"]
    assert "None of those episodes failed" in refused(*render, "--record=failures", "--episode=0")
    assert (cli(*render, "--record=failures").code, recorded("r")) == (0, [1, 2])
    assert (cli(*render).code, recorded("r")) == (0, [0, 1, 2, 3])


def test_merged_shards_have_their_failures_videos_and_their_pictures(cli):
    Path("seeing.py").write_text(
        "import numpy as np\n"
        "class Policy:\n"
        "    spec = {'inputs': {'eye': {'camera': 'eye', 'size': '8x8'}}}\n"
        "    def reset(self, seed): pass\n"
        "    def predict(self, inputs): return np.zeros((1, 1, 2))\n"
    )
    options = {"env": REPLAYED, "record": "failures", "config": "runs/x/roboeval.yaml"}
    for part in range(2):
        rollout("seeing.py:Policy", episodes=5, shard=f"{part}/2", out=f"s{part}", **options)
    assert cli("merge", "s0", "s1", "-o", "whole").code == 0
    assert recorded("whole") == [1, 2, 4]
    pictures = sorted(Path("whole").glob("ep*/policy_view_eye.png"))
    assert [each.parent.name for each in pictures] == ["ep00", "ep01", "ep02", "ep04"]
    videos = [each.artifact_paths.video for each in load_run("whole").summary.episodes]
    assert videos[:2] == [None, str(Path("whole/ep01/rollout_eye.mp4").absolute())]


def test_record_turns_on_a_sweeps_videos(cli):
    sweep = ["sweep", "step1", "--env", REPLAYED, "-o", "s"]
    for flags, expected in (([], []), (["--record=failures"], [1, 2])):
        assert cli(*sweep, *flags).code == 0
        [cell] = Path("s").glob("rollout-*")
        assert recorded(cell) == expected
    assert cli(*sweep, "--record=all").code == 0
    assert recorded(cell) == [0, 1, 2, 3]


def test_no_video_wins_and_another_word_is_refused(refused):
    assert recorded(rollout("step1", env=REPLAYED, record="failures", no_video=True).path) == []
    assert "'all' or 'failures'" in refused("rollout", "--ckpt=step1", "--record=fails")
