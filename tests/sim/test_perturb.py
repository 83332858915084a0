"""Perturbations take effect, repeat by seed, and leave the start alone."""

import numpy as np
import pytest

from roboeval import RoboevalError, compare, rollout
from roboeval.config.perturbation import Perturbation
from roboeval.sim.perturb import perturbed
from tests.assets.tasks import Slider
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
