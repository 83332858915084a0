"""`roboeval rollout`, as a user runs it."""

import hashlib
import re
import shutil
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.assets.models import Chunker
from tests.support import ASSETS, SLIDER, python, read_json, read_video, write_yaml

MAIN_JOB = ("rollout", "--ckpt", "step83124", "--episodes", "5", "--camera", "front")


def test_the_main_job(cli):
    result = cli(*MAIN_JOB, "--video-size", "160x120", "--video-fps", "2")
    assert result.code == 0
    (folder,) = Path("runs/demo").iterdir()
    assert re.fullmatch(r"rollout-step83124-front-5x-\d{8}-\d{6}", folder.name)
    for part in ("demo:step83124", "95% interval", "440 forward steps", "env_step", str(folder)):
        assert part in result.out

    summary, manifest = read_json(folder / "rollout_summary.json"), read_json(folder / "run.json")
    assert (manifest["status"], manifest["config"]["policy"]["horizon"]) == ("finished", 16)
    assert manifest["score"]["successes"] >= 4
    weights = Path(manifest["checkpoint"]["path"]).read_bytes()
    assert manifest["checkpoint"]["sha256"] == hashlib.sha256(weights).hexdigest()
    assert manifest["provenance"]["gl_renderer"]
    assert [(e["num_steps"], e["num_model_forwards"]) for e in summary["episodes"]] == [
        (700, 88)
    ] * 5

    episode = folder / "ep04"
    files = "episode.json policy_view_image.png rollout_front.mp4 rollout_summary.json"
    files += " timing.json trajectory.npz"
    assert sorted(path.name for path in episode.iterdir()) == files.split()
    own = read_json(episode / "rollout_summary.json")
    assert own["episodes"] == summary["episodes"][4:]
    assert read_video(own["artifacts"]["video_mp4"])[0]["duration"] == pytest.approx(14)
    with np.load(episode / "trajectory.npz") as arrays:
        assert (arrays["action"].shape, len(arrays["qpos"])) == ((700, 14), 701)
        assert arrays["reward"].sum() == own["avg_reward"]
    *phases, total = list(read_json(episode / "timing.json").values())[-5:]
    assert (np.sum(phases, axis=0) <= total).all()


def test_the_main_job_on_a_users_own_checkpoint(cli):
    training_run = Path("runs/x")
    (training_run / "checkpoints").mkdir(parents=True)
    torch.save(Chunker().state_dict(), training_run / "checkpoints/vla_model_step_83124.pt")
    for name in ("models.py", "tasks.py"):
        shutil.copy(ASSETS / name, training_run)
    scene = (ASSETS / "slider.xml").read_text().replace('"above"', '"front"')
    (training_run / "slider.xml").write_text(scene)
    policy = {
        "factory": "models:Chunker",
        "action_steps": 8,
        "inputs": {"state": {"state": "qpos"}},
    }
    write_yaml(training_run / "roboeval.yaml", env="tasks.py:Slider", policy=policy)

    result = cli(*MAIN_JOB)

    assert result.code == 0
    assert "runs/x/checkpoints/vla_model_step_83124.pt" in result.out
    videos = sorted(training_run.glob("rollout-step83124-front-5x-*/ep*/rollout_front.mp4"))
    assert len(videos) == 5
    assert read_video(videos[0])[0]["size"] == (640, 480)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--episodes", "0"], "episodes"),
        (["--seed", "-1"], "seed"),
        (["--device", "gpu"], "cuda:N"),
        (["--success-rule", "last"], "'any' or 'final'"),
        (["--backend", "torch"], "--backend torch can't run"),
        (["--config", "absent.yaml"], "absent.yaml"),
        (["--env", "absent.py:Task"], "no file"),
        (["--env", SLIDER + "s"], "Did you mean 'Slider'"),
        (["--env", "demo-transfr"], "Did you mean 'demo-transfer'"),
        (["--out", "runs/x"], "already exists"),
        (["--out", "runs/x/step7.onnx/inside"], "Can't make the run folder"),
    ],
)
def test_bad_input_is_refused_before_any_work(refused, seeker, arguments, said):
    assert said in refused("rollout", "--ckpt", "step7", "--env", SLIDER, *arguments)


def test_an_error_in_the_users_code_shows_their_traceback(cli, seeker):
    Path("broken.py").write_text("def Task():\n    return {}['table']\n")
    result = cli("rollout", "--ckpt", seeker, "--env", "broken.py:Task")
    assert result.code == 2
    assert 'broken.py", line 2' in result.err
    assert "roboeval/sim" not in result.err


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"numpy", "pydantic", "mujoco"}),
        (
            ["rollout", "--ckpt=step83124", "--episodes=1", "--max-steps=2"],
            {"torch", "scipy", "onnx"},
        ),
    ],
)
def test_slow_imports_stay_out(arguments, unwanted):
    script = (
        "import sys; from roboeval.cli.main import run\n"
        f"assert not run({arguments}); print(*sys.modules)"
    )
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
    assert not unwanted & set(result.stdout.splitlines()[-1].split())


def test_the_version(cli):
    assert cli("--version").out == f"roboeval {metadata.version('roboeval')}\n"


def test_a_yml_file_serves_a_training_run_too(cli, seeker):
    write_yaml("runs/x/roboeval.yml", env=SLIDER, episodes=1, no_video=True)
    assert "1/1" in cli("rollout", "--ckpt", seeker).out
