"""Perturbations take effect, repeat by seed, and leave the start alone."""

from contextlib import closing

import mujoco
import numpy as np
import pytest
from scipy import stats

from roboeval import MujocoTask, RoboevalError, compare, rollout
from roboeval.config.env import Perturbation
from roboeval.sim.perturb import perturbed
from tests.assets.tasks import Counter, Slider
from tests.support import COUNTER, Scripted

OPTIONS = {"max_steps": 120, "no_video": True}


@pytest.mark.parametrize(
    "perturb",
    [
        {"state_noise": 0.01},
        {"action_noise": 0.01},
        {"pixel_noise": 10},
        {"camera_offset": 0.02},
        {"light": 0.7},
        {"mass": [2, 3]},
        {"friction": 0.01},
    ],
    ids=str,
)
def test_each_changes_the_episode_but_not_its_start_or_the_next(perturb):
    plain = rollout("demo:step83124", episodes=2, **OPTIONS)
    both = rollout("demo:step83124", episodes=2, perturb=perturb, **OPTIONS)
    alone = rollout("demo:step83124", episodes=1, seed=1, perturb=perturb, **OPTIONS)
    assert both.episodes[1].trajectory_hash == alone.episodes[0].trajectory_hash
    assert both.episodes[1].trajectory_hash != plain.episodes[1].trajectory_hash
    assert compare(plain, both).pairs[0].paired


def test_twice_the_mass_is_half_the_acceleration():
    accelerations = []
    for mass in (1, 2):
        task = Slider()
        task.model.stat.extent = 7
        task.reset(0)
        perturbed(task, Perturbation(mass=mass), [], seed=0)
        accelerations.append(task.data.qacc.copy())
        assert task.model.stat.extent == 7
    np.testing.assert_allclose(accelerations[0], 2 * accelerations[1])


class Block(MujocoTask):
    """It slides along a floor at 2 m/s, lit by a lamp and the headlight."""

    def load_model(self):
        return mujoco.MjModel.from_xml_string(
            """<mujoco><option cone="elliptic"/><default><geom friction="0.2"/></default>
            <visual><quality shadowsize="0"/><headlight diffuse=".2 .2 .2" active="1"/></visual>
            <worldbody>
              <light pos="0 0 3" directional="true" diffuse=".3 .3 .3" specular="0 0 0"/>
              <camera name="fixed" pos="0 0 2"/><geom type="plane" size="9 9 1"/>
              <body pos="0 0 0.02"><freejoint/><geom type="box" size="0.2 0.2 0.02"/>
                <camera name="track" mode="track" pos="0 0 2"/>
                <camera name="trackcom" mode="trackcom" pos="0 0 2"/>
              </body>
            </worldbody></mujoco>"""
        )

    def initialize(self, rng):
        self.data.qvel[0] = 2

    def reward(self):
        return 0


def block(cameras=(), seed=0, **perturb):
    task = Block()
    task.reset(0)
    return perturbed(task, Perturbation(**perturb), cameras, seed)


@pytest.mark.parametrize("factor", [0.5, 2])
def test_a_sliding_block_slows_by_the_scaled_friction(factor):
    task = block(friction=factor)
    for _ in range(20):
        task.step(np.zeros(0))
    assert 2 - task.data.qvel[0] == pytest.approx(factor * 0.2 * 9.81 * 0.4, rel=0.05)


def test_half_the_light_is_half_the_brightness():
    with closing(block()) as plain, closing(block(light=0.5)) as dim:
        bright, dimmed = (task.render("fixed", (16, 16)).mean() for task in (plain, dim))
    assert dimmed / bright == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("camera", ["fixed", "track", "trackcom"])
def test_only_the_policys_camera_moves_and_by_the_stated_distance(camera):
    plain, moved = block(), block([camera], camera_offset=0.07)
    distances = np.linalg.norm(moved.data.cam_xpos - plain.data.cam_xpos, axis=1)
    np.testing.assert_allclose(distances, 0.07 * np.eye(3)[plain.model.camera(camera).id])


def test_a_range_is_drawn_evenly_between_its_ends():
    mass = block().model.body_mass[1]
    factors = [block(seed=seed, mass=[2, 3]).model.body_mass[1] / mass for seed in range(60)]
    assert stats.kstest(factors, stats.uniform(2, 1).cdf).pvalue > 0.05


def test_action_noise_has_the_stated_spread():
    env, taken = Counter(), []
    env.step = taken.append
    noisy = perturbed(env, Perturbation(action_noise=0.3), [], seed=0)
    for _ in range(2000):
        noisy.step(np.array([1.0, -2.0]))
    np.testing.assert_allclose(np.mean(taken, 0), [1, -2], atol=0.03)
    np.testing.assert_allclose(np.std(taken, 0), 0.3, rtol=0.05)


def test_pixel_noise_has_the_stated_spread():
    env = Counter()
    env.count = 12  # A grey of 120.
    frame = perturbed(env, Perturbation(pixel_noise=10), [], seed=0).render("eye", (128, 128))
    assert (frame.mean(), frame.std()) == pytest.approx((120, 10), abs=0.2)


def test_state_noise_has_the_stated_spread():
    policy = Scripted()
    rollout(
        policy, env=COUNTER, episodes=1, max_steps=800, no_video=True, perturb={"state_noise": 0.5}
    )
    assert np.std([seen["observation"][0, 1] for seen in policy.seen]) == pytest.approx(
        0.5, rel=0.1
    )


@pytest.mark.parametrize(
    ("perturb", "said"), [({"mass": 2}, "no MuJoCo model"), ({"pixel_noise": 5}, "no camera")]
)
def test_one_that_could_have_no_effect_is_refused(perturb, said):
    with pytest.raises(RoboevalError, match=said):
        rollout(Scripted(), env=COUNTER, perturb=perturb)


def test_state_noise_for_a_policy_that_reads_only_pixels_is_refused():
    policy = Scripted(inputs={"image": {"camera": "eye", "size": "8x8"}})
    with pytest.raises(RoboevalError, match="reads none"):
        rollout(policy, env=COUNTER, perturb={"state_noise": 0.1})
