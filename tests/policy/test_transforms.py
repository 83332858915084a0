"""Frames turned, cropped and padded, grippers, and the user's own functions."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roboeval import RoboevalError, rollout
from roboeval.config.policy import InputSpec
from roboeval.policy.inputs import input_transform
from tests.support import (
    COUNTER,
    ECHO,
    SLIDER,
    Scripted,
    actions,
    openpi_python,
    write_onnx,
    write_yaml,
)

FRAME = np.arange(1, 7, dtype=np.uint8).reshape(2, 3, 1).repeat(3, axis=2)
RAW = {"camera": "eye", "dtype": "uint8", "layout": "hwc"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"flip": "horizontal"}, [[3, 2, 1], [6, 5, 4]]),
        ({"flip": "vertical"}, [[4, 5, 6], [1, 2, 3]]),
        ({"rotate": 90}, [[3, 6], [2, 5], [1, 4]]),
        ({"rotate": 180}, [[6, 5, 4], [3, 2, 1]]),
        ({"flip": "vertical", "rotate": 270}, [[1, 4], [2, 5], [3, 6]]),
        ({"crop": "1x2"}, [[2], [5]]),
        ({"resize": "3x4", "pad": True}, [[0, 0, 0], [1, 2, 3], [4, 5, 6], [0, 0, 0]]),
        (
            {"rotate": 180, "resize": "6x2", "interpolation": "nearest"},
            [[6, 6, 5, 5, 4, 4], [3, 3, 2, 2, 1, 1]],
        ),
    ],
)
def test_the_geometry_of_a_frame(options, expected):
    assert input_transform(InputSpec(**RAW, **options))(FRAME)[..., 0].tolist() == expected


@given(*[st.integers(1, 40)] * 4)
def test_padding_keeps_the_proportions_to_a_pixel(width, height, to_width, to_height):
    spec = InputSpec(**RAW, resize=(to_width, to_height), pad=True)
    lit = input_transform(spec)(np.full((height, width, 3), 255, np.uint8))[..., 0] > 0
    scale = min(to_width / width, to_height / height)
    assert lit.shape == (to_height, to_width)
    assert abs(lit.any(axis=0).sum() - width * scale) <= 1 + 1e-9
    assert abs(lit.any(axis=1).sum() - height * scale) <= 1 + 1e-9


@pytest.mark.parametrize("size", [(256, 256), (640, 480), (100, 333)])
def test_the_padded_resize_is_openpis_to_the_bit(size):
    frame = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    np.save("in.npy", frame)
    script = (
        "import numpy as np; from openpi_client.image_tools import resize_with_pad as r;"
        "np.save('out.npy', r(np.load('in.npy'), 224, 224))"
    )
    subprocess.run([openpi_python(), "-c", script], check=True)
    ours = input_transform(
        InputSpec(**RAW, resize="224x224", pad=True, interpolation="antialiased")
    )
    np.testing.assert_array_equal(ours(frame), np.load("out.npy"), strict=True)


@pytest.mark.parametrize(
    ("gripper", "expected"),
    [
        ({"sign": -1}, [[0.7, -0.2], [0.1, -0.9]]),
        ({"threshold": 0.5, "sign": -1}, [[0.7, 1], [0.1, -1]]),
        ({"index": [0, 1], "threshold": 0.5}, [[1, -1], [-1, 1]]),
    ],
)
def test_a_grippers_sign_and_threshold(gripper, expected):
    chunk = np.array([[[0.7, 0.2], [0.1, 0.9]]])
    policy = Scripted(lambda _: chunk, action={"gripper": gripper})
    run = rollout(policy, env=COUNTER, episodes=1, max_steps=4, no_video=True)
    assert actions(run).tolist() == expected * 2


@pytest.mark.parametrize("action", [{"gripper": {"threshold": 0}}, {"transform": "f.py:f"}])
def test_no_threshold_hides_a_nan(action):
    Path("f.py").write_text("def f(rows): return 1.0 * (rows > 0)")
    policy = Scripted(lambda _: np.array([[0, np.nan]]), action=action)
    assert rollout(policy, env=COUNTER, no_video=True).score.statuses == {"invalid_action": 5}


@pytest.fixture
def training_run():
    """The model sees three values and gives three, where the task has two of each."""
    Path("runs/x").mkdir(parents=True)
    Path("runs/x/glue.py").write_text(
        "import numpy as np\n"
        "def widen(goal): return np.r_[9, goal]\n"
        "def narrow(rows): return rows[:, 1:]\n"
    )
    inputs = {"obs": {"state": "goal", "transform": "glue.py:widen"}}
    policy = {"inputs": inputs, "action": {"transform": "glue.py:narrow"}}
    write_yaml("runs/x/roboeval.yaml", env=SLIDER, no_video=True, policy=policy)
    return write_onnx("runs/x/step1.onnx", ECHO.replace("2]", "3]"))


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"batch_size": 2}])
def test_transforms_change_the_widths_of_inputs_and_actions(training_run, options):
    plain = write_onnx("plain.onnx", ECHO, {"inputs": {"obs": {"state": "goal"}}})
    expected = rollout(plain, env=SLIDER, episodes=2, no_video=True)
    assert rollout("step1", episodes=2, **options).episodes == expected.episodes


def test_a_transform_is_part_of_the_runs_identity_and_may_move_with_it(training_run):
    rollout("step1", episodes=1, out="runs/x/r")
    shutil.move("runs/x", "moved")
    assert len(rollout(resume="moved/r", episodes=2).episodes) == 2
    Path("moved/glue.py").write_text(Path("moved/glue.py").read_text().replace("9", "8"))
    with pytest.raises(RoboevalError, match=r"the code of policy\.\S+transform"):
        rollout(resume="moved/r", episodes=3)


def test_an_edit_does_not_reach_a_run_under_way():
    Path("f.py").write_text("def f(rows): return rows + 1")

    def edit_at_seed_1(inputs):
        if inputs["count"][0, 1] == 1:
            Path("f.py").write_text("def f(rows): return rows + 22")
        return np.zeros((1, 2))

    spec = {"inputs": {"count": {"state": "count"}}, "action": {"transform": "f.py:f"}}
    options = {"env": COUNTER, "max_steps": 1, "no_video": True}
    assert actions(rollout(Scripted(edit_at_seed_1, **spec), episodes=3, **options), 2)[0, 0] == 1
    assert actions(rollout(Scripted(**spec), episodes=1, **options))[0, 0] == 22


def test_a_transform_inside_a_checkpoint_needs_trust(refused):
    Path("f.py").write_text("open('ran', 'w')")
    checkpoint = write_onnx("a.onnx", ECHO, {"action": {"transform": "f.py:f"}})
    assert "--trust-checkpoint" in refused("rollout", "--ckpt", checkpoint, "--env", COUNTER)


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"inputs": {"x": {**RAW, "size": "8x4", "crop": "4x8"}}}, "larger than the frame"),
        ({"inputs": {"x": {**RAW, "size": "8x4", "pad": True}}}, "Add the `resize`"),
        ({"inputs": {"x": {"state": "count", "rotate": 90}}}, "for cameras"),
        ({"inputs": {"x": {"state": "count", "transform": "f.py:nothing"}}}, "return an array"),
        ({"action": {"gripper": {"index": 6}}}, "a gripper at 6"),
        ({"action": {"transform": "f.py:first"}}, r"array of \[1, 2\] numbers"),
        ({"action": {"transform": "f.py:frist"}}, "Did you mean 'first'"),
    ],
)
def test_bad_specs(spec, said):
    Path("f.py").write_text("def nothing(x): pass\ndef first(rows): return rows[0]")
    with pytest.raises(RoboevalError, match=said):
        rollout(Scripted(**spec), env=COUNTER)
