"""Frames that differ between runs from the same start."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from roboeval import compare, rollout
from roboeval.store.episode import FIRST_FRAMES, write_first_frames
from tests.support import ASSETS, Scripted, counter_run

SCENE = np.random.default_rng(0).integers(40, 200, (32, 32, 3), np.uint8)


def frame_warnings(frame, **options):
    runs = counter_run([], 2), counter_run([], 2, "step2", **options)
    for run, seen in zip(runs, (SCENE, frame), strict=True):
        frames = {"front 32x32": seen.astype(np.uint8), "wrist 32x32": SCENE}
        write_first_frames(run.path / "ep01", frames)
    return [warning for warning in compare(runs).warnings if "frames" in warning]


def test_a_darker_picture_is_named_with_its_camera_and_size():
    (warning,) = frame_warnings(SCENE - 30)
    for part in ("seed 1", "front 32x32", "30.0 levels", "darker", "another MuJoCo, renderer"):
        assert part in warning


def test_a_small_object_of_another_colour_is_drift():
    frame = SCENE.copy()
    frame[8:12, 8:12] = (255, 0, 0)
    assert np.abs(frame.astype(int) - SCENE).mean() < 3
    assert len(frame_warnings(frame)) == 1


def test_rounding_and_a_few_edge_pixels_are_no_drift():
    frame = SCENE + np.random.default_rng(1).integers(-2, 3, SCENE.shape)
    frame[10] += 50
    assert frame_warnings(frame) == []


@pytest.mark.parametrize(
    "options", [{"perturb": {"action_noise": 0.1}}, {"env_kwargs": {"seeded": False}}]
)
def test_the_renderer_is_not_blamed_for_a_perturbation_or_another_start(options):
    assert frame_warnings(SCENE - 30, **options) == []


def test_a_changed_task_is_named_in_place_of_the_renderer():
    (warning,) = frame_warnings(SCENE - 30, env_kwargs={"crash_seeds": []})
    assert "env_kwargs.crash_seeds" in warning
    assert "renderer" not in warning


def test_damaged_frames_cost_only_a_warning():
    runs = counter_run([], 1), counter_run([], 1, "step2")
    (runs[0].path / "ep00" / FIRST_FRAMES).write_text("cut short")
    assert any("frames weren't compared" in warning for warning in compare(runs).warnings)


def test_a_scene_that_mujoco_draws_darker_is_found_in_what_rollouts_keep():
    def run_under(light, folder):
        scene = Path(shutil.copytree(ASSETS, folder), "slider.xml")
        scene.write_text(scene.read_text().replace('ambient="1 1 1"', f'ambient="{light}"'))
        policy = Scripted(inputs={"image": {"camera": "marks", "size": "32x32"}})
        env = f"{folder}/tasks.py:Slider"
        return rollout(policy, env=env, episodes=1, max_steps=2, no_video=True)

    runs = run_under("1 1 1", "a"), run_under("1 1 1", "b"), run_under(".5 .5 .5", "c")
    found = compare(runs)
    (warning,) = (each for each in found.warnings if "frames" in each)
    for part in (found.runs[2].label, "marks 32x32", "darker"):
        assert part in warning
