"""Pictures and videos of the policy's image inputs, against what its model really got."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from roboeval import load_run, rollout
from roboeval.store import layout
from roboeval.store.episode import policy_views, read_first_frames
from tests.support import COUNTER, SLIDER, Scripted

AS_BYTES = {"layout": "hwc", "dtype": "uint8"}
MARKS = {"camera": "marks", "size": "48x32"}


def pictures(folder):
    files = policy_views(folder, ".png")
    return {name: np.array(Image.open(file.open("rb"))) for name, file in files.items()}


def slide(policy, **options):
    return rollout(policy, **{"env": SLIDER, "episodes": 1, "no_video": True} | options)


def test_the_first_picture_of_each_image_input_is_what_the_model_got():
    turned = {"flip": "horizontal", "rotate": 90, "crop": "28x40", "resize": "24x24", "pad": True}
    inputs = {
        "cams/turned": MARKS | turned | {"normalize": {"mean": 0.5, "std": 0.25}},
        "past": MARKS | AS_BYTES | {"history": 3, "padding": "zeros"},
        "both": AS_BYTES | {"camera": ["above", "marks"], "size": "16x16"},
        "joined": {"join": [MARKS, {"state": "goal"}, {"camera": "above", "size": "8x8"}]},
        "goal": {"state": "goal"},
    }
    policy = Scripted(inputs=inputs)
    run = slide(policy, max_steps=2, perturb={"pixel_noise": 9})
    shown, got = pictures(run.path / "ep00"), policy.seen[0]
    assert list(shown) == ["both", "cams/turned", "joined", "past"]
    undone = 255 * (0.25 * got["cams/turned"][0].transpose(1, 2, 0) + 0.5)
    np.testing.assert_array_equal(shown["cams/turned"], undone.round())
    np.testing.assert_array_equal(shown["past"], got["past"][0, -1])
    np.testing.assert_array_equal(shown["both"], np.hstack(got["both"][0]))
    assert shown["joined"].shape == (32, 48 + 8, 3)
    np.testing.assert_array_equal(shown["joined"][:, :48], shown["past"])
    assert read_first_frames(run.path / "ep00")["marks 48x32"].shape == (32, 48, 3)


@pytest.mark.parametrize(("no_video", "kept"), [(True, 3), (False, 5)])
def test_pictures_are_kept_for_the_first_episodes_or_with_videos(no_video, kept):
    policy = Scripted(inputs={"eye": {"camera": "eye", "size": "8x8"}})
    run = rollout(policy, env=COUNTER, max_steps=1, no_video=no_video, video_size="8x8")
    assert len(list(run.path.glob("ep*/policy_view_eye.png"))) == kept


def test_an_episode_whose_first_action_is_invalid_has_its_picture():
    policy = Scripted(lambda _: np.full((1, 1, 2), np.nan), inputs={"x": MARKS})
    run = slide(policy)
    assert (run.episodes[0].status, run.episodes[0].num_steps) == ("invalid_action", 0)
    assert pictures(run.path / "ep00")["x"].any()


def test_an_archive_without_videos_has_the_pictures(cli):
    run = slide(Scripted(inputs={"x": MARKS}), max_steps=2)
    assert cli("archive", run.path, "--no-video", "-o", "a.zip").code == 0
    packed = load_run("a.zip").files.folder / "ep00"
    np.testing.assert_array_equal(pictures(packed)["x"], pictures(run.path / "ep00")["x"])


@given(st.text(min_size=1, max_size=16) | st.sampled_from(["../up", "%2F", "a.png"]))
def test_an_inputs_name_comes_back_from_its_file(tmp_path_factory, name):
    folder = tmp_path_factory.mktemp("ep")
    (file := folder / layout.policy_view_name(name, ".png")).touch()
    assert (policy_views(folder, ".png"), policy_views(folder, ".mp4")) == ({name: file}, {})


def test_names_too_long_for_a_file_stay_apart():
    run = slide(Scripted(inputs={"é" * 300 + end: MARKS for end in "ab"}), max_steps=1)
    assert len(pictures(run.path / "ep00")) == 2
