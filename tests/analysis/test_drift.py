"""Frames that differ between runs from the same start."""

import numpy as np
import pytest

from roboeval import compare
from roboeval.store.episode import FIRST_FRAMES, write_first_frames
from tests.support import counter_run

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
