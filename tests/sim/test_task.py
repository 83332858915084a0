"""`MujocoTask`, its cameras and its snapshots."""

from contextlib import closing

import mujoco
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roboeval import RoboevalError, rollout
from roboeval.sim.video import snapshot_at, stack_snapshots
from tests.assets.tasks import Slider
from tests.support import SLIDER, Scripted


@pytest.fixture
def task():
    with closing(Slider()) as task:
        yield task


def test_e7_fifty_steps_at_50_hz_are_one_second(task):
    task.reset(0)
    for _ in range(50):
        task.step(np.zeros(2))
    assert task.data.time == pytest.approx(1.0)


def test_e7_a_rate_that_the_timestep_cannot_make_is_refused():
    with pytest.raises(RoboevalError, match=r"30 Hz.*0\.002 s"):
        Slider(control_hz=30).reset(0)


def test_e7_a_timestep_changed_by_the_task_is_respected():
    task = Slider()
    task.model.opt.timestep = 0.0005
    task.reset(0)
    task.step(np.zeros(2))
    assert task.data.time == pytest.approx(0.02)


def test_e2_a_texture_painted_at_reset_is_the_one_drawn():
    class Painted(Slider):
        def load_model(self):
            return mujoco.MjModel.from_xml_string(
                """<mujoco>
                <asset><texture type="skybox" builtin="flat" width="8" height="8"/></asset>
                <worldbody><camera name="sky"/></worldbody></mujoco>"""
            )

        def initialize(self, rng):
            self.model.tex_data[:] = self.shade = rng.integers(20, 250)

        def success(self):
            return None

    with closing(Painted()) as task:
        for seed in (0, 1):
            task.reset(seed)
            assert task.render("sky", (8, 8)).mean() == pytest.approx(task.shade, abs=1)


def test_e7_a_checkpoint_of_another_rate_is_refused():
    with pytest.raises(RoboevalError, match=r"30 Hz +50 Hz"):
        rollout(Scripted(control_hz=30, inputs={"x": {"state": "qpos"}}), env=SLIDER)


def test_e8_sites_agree_with_qpos(task):
    task.reset(0)
    task.step(np.array([5.0, -5.0]))
    np.testing.assert_array_equal(task.data.site("puck").xpos[:2], task.read(["qpos"])["qpos"])


def test_reset_undoes_every_edit_of_the_model(task):
    task.reset(3)
    goal = task.read(["goal"])["goal"]
    task.model.opt.gravity[2] = -5
    task.model.opt.timestep = 0.01
    task.model.body("puck").mass = 9
    task.reset(3)
    assert (task.model.opt.gravity[2], task.model.opt.timestep) == (0, 0.002)
    assert task.model.body("puck").mass == 1
    np.testing.assert_array_equal(task.read(["goal"])["goal"], goal)


def test_r4_closing_one_renderer_leaves_another_alone(task):
    other = Slider()
    for each in (other, task):
        each.reset(0)
        before = each.render("above", (48, 48))
    other.close()
    assert before.any()
    np.testing.assert_array_equal(task.render("above", (48, 48)), before)


def test_r9_replayed_frames_equal_live_ones(task):
    task.reset(5)
    live, snapshots = [], []
    for _ in range(12):
        live.append(task.render("above", (64, 64)))
        snapshots.append(task.snapshot())
        task.step(np.array([0.5, -0.5]))
    states = stack_snapshots(snapshots)
    assert set(states) == {"qpos", "mocap_pos", "mocap_quat", "model.body_pos", "model.geom_rgba"}
    with closing(Slider()) as other:
        other.reset(99)
        for step in reversed(range(12)):
            other.restore(snapshot_at(states, step))
            np.testing.assert_array_equal(other.render("above", (64, 64)), live[step])


@given(steps=st.integers(1, 12), first_steps=st.lists(st.integers(0, 11), max_size=3))
def test_snapshots_come_back_as_they_went_in(steps, first_steps):
    firsts = dict(enumerate([0, *first_steps]))
    snapshots = [
        {str(key): np.array([key, step]) for key, first in firsts.items() if step >= first}
        for step in range(steps)
    ]
    states = stack_snapshots(snapshots)
    np.testing.assert_equal([snapshot_at(states, step) for step in range(steps)], snapshots)
