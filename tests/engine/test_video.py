"""Videos, as a player decodes them."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

from roboeval import rollout
from tests.assets.tasks import Slider
from tests.support import COUNTER, ECHO, SLIDER, Scripted, actions, python, read_video, write_onnx


def test_c7_corners_and_colours_survive_encoding(seeker):
    run = rollout(seeker, env=SLIDER, episodes=1, camera="marks", video_size="64x48")
    frame = read_video(run.path / "ep00/rollout_marks.mp4")[1][0]
    np.testing.assert_allclose(frame[4, 4], [255, 0, 0], atol=12)
    np.testing.assert_allclose(frame[-4, -4], [0, 0, 255], atol=12)


@pytest.mark.parametrize(("size", "stored"), [("1280x720", (1280, 720)), ("101x75", (102, 76))])
def test_r3_any_size_plays(seeker, size, stored):
    run = rollout(seeker, env=SLIDER, episodes=1, max_steps=4, camera="marks", video_size=size)
    meta, frames = read_video(run.path / "ep00/rollout_marks.mp4")
    assert meta["size"] == stored
    assert frames[-1][-6, -6, 2] > 200


@pytest.mark.parametrize(
    ("control_hz", "steps", "frames"), [(500 / 33, 15, 15), (50, 50, 25), (100, 42, 11)]
)
def test_r6_real_time_ending_on_the_final_state(control_hz, steps, frames):
    moves = iter(np.linspace(0, 9, 200))
    policy = Scripted(lambda _: np.sin([[next(moves), 0]]), inputs={"x": {"state": "qpos"}})
    kwargs = {"control_hz": control_hz}
    options = {"episodes": 1, "max_steps": steps, "video_size": "96x96"}
    run = rollout(policy, env=SLIDER, env_kwargs=kwargs, **options)
    meta, decoded = read_video(run.path / "ep00/rollout_above.mp4")
    assert (meta["codec"], meta["pix_fmt"][:7], len(decoded)) == ("h264", "yuv420p", frames)
    assert meta["duration"] == pytest.approx(steps / control_hz, abs=0.03)

    task = Slider(**kwargs)
    task.reset(0)
    live = [task.render("above", (96, 96)).astype(int) for a in actions(run) if task.step(a)]
    task.close()
    assert np.argmin([np.abs(frame - decoded[-1]).mean() for frame in live]) == steps - 1


def test_an_environment_without_snapshots_is_streamed():
    run = rollout(Scripted(), env=COUNTER, episodes=1, max_steps=7, video_fps=5, video_size="32x32")
    frames = read_video(run.path / "ep00/rollout_eye.mp4")[1]
    np.testing.assert_allclose([frame.mean() for frame in frames], [20, 40, 60, 70], atol=3)


def test_render_films_another_camera_without_the_policy(cli, seeker):
    options = {"env": SLIDER, "episodes": 2, "video_size": "48x48"}
    both = rollout(seeker, camera=["marks", "above"], **options)
    later = rollout(seeker, no_video=True, **options)
    seeker.unlink()
    result = cli("render", later.path, "--camera", "above")
    assert result.code == 0
    assert SLIDER in result.err
    assert "marks+above" in both.path.name
    name = "ep01/rollout_above.mp4"
    assert (later.path / name).read_bytes() == (both.path / name).read_bytes()
    assert "--overwrite" in cli("render", later.path, "--camera", "above").err
    assert "Did you mean 'above'" in cli("render", later.path, "--camera", "abov").err


def test_r2_an_unknown_camera_lists_the_real_ones(refused, seeker):
    message = refused(
        "rollout", "--ckpt", seeker, "--env", SLIDER, "--camera=above", "--camera=front"
    )
    assert "Available: above, marks" in message


def test_r1_frames_need_no_display_and_no_setting(seeker):
    environ = {k: v for k, v in os.environ.items() if k not in ("DISPLAY", "MUJOCO_GL")}
    command = ["rollout", "--ckpt", seeker, "--env", SLIDER, "--episodes=1", "--video-size=32x32"]
    assert python("-m", "roboeval", *command, "-o", "r", env=environ).returncode == 0
    assert read_video("r/ep00/rollout_above.mp4")[1][0].any()


def test_r1_without_gl_video_says_what_to_install_and_no_video_works(seeker):
    Path("no_gl.py").write_text(
        "import ctypes\n"
        "load = ctypes.CDLL.__init__\n"
        "def without_gl(self, name, *args, **kwargs):\n"
        "    if 'GL' in str(name):\n"
        "        raise OSError(f'{name}: cannot open shared object file')\n"
        "    load(self, name, *args, **kwargs)\n"
        "ctypes.CDLL.__init__ = without_gl\n"
        "import sys; sys.modules['cv2'] = None\n"
        "import roboeval.__main__\n"
    )
    command = ["no_gl.py", "rollout", "--ckpt", seeker, "--env", SLIDER, "--episodes=1", "-o", "r"]
    failed = python(*command)
    assert failed.returncode == 2
    assert "apt-get install libegl1" in failed.stderr
    assert "Traceback" not in failed.stderr
    assert not Path("r").exists()
    assert python(*command, "--no-video").returncode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="these back ends work elsewhere")
@pytest.mark.parametrize("backend", ["cgl", "glfw"])
def test_r1_a_back_end_that_cannot_work_here_is_named(seeker, backend):
    environ = {k: v for k, v in os.environ.items() if "DISPLAY" not in k} | {"MUJOCO_GL": backend}
    failed = python("-m", "roboeval", "rollout", "--ckpt", seeker, "--env", SLIDER, env=environ)
    assert failed.returncode == 2
    assert "MUJOCO_GL" in failed.stderr
    assert "Traceback" not in failed.stderr


def test_r5_memory_does_not_grow_with_the_video():
    write_onnx("p.onnx", ECHO, {"inputs": {"obs": {"state": "goal"}}})
    script = (
        "import roboeval\n"
        "for steps in (200, 2000):\n"
        f"    roboeval.rollout('p.onnx', env={SLIDER!r}, episodes=1, max_steps=steps,"
        " video_size='320x240')\n"
        "    print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])\n"
    )
    short, long = map(int, python("-c", script).stdout.split())
    assert long < 1.15 * short  # Keeping the frames would add 200 MB.
