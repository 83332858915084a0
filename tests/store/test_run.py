"""Reading runs wherever they lie, and from files that are damaged or not ours."""

import shutil
from pathlib import Path

import pytest

from roboeval import load_run
from roboeval.store.manifest import FORMAT_VERSION
from tests.support import (
    counter_run,
    edit_json,
    legacy_run,
)


def test_the_reference_summary_is_a_run(shared):
    run = load_run(shared / "reference/rollout_summary.json")
    assert (run.avg_reward, run.timing.model_forward_count) == (2, 88)


def test_a_moved_run_is_the_same_run(cli):
    run = counter_run([1, 2])
    moved = Path(shutil.move(run.path, "mes résultats 1"))
    for path in (moved, moved / "rollout_summary.json"):
        assert load_run(path).episodes == run.episodes
    assert load_run(moved / "ep02/rollout_summary.json").success_rate == 1
    row = cli("list", ".").out.splitlines()[-1]
    for part in ("step1", "tasks.py:Lottery", "20.0%", "Hz", "finished", "kB", "mes résultats 1"):
        assert part in row


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("2.0", "2e0").encode(),
        lambda text: text.replace("2.0", '"2.0"').encode(),
    ],
)
def test_summaries_are_read_however_an_editor_saved_them(save):
    file = legacy_run("old", [2]) / "ep00/rollout_summary.json"
    clean = load_run("old")
    file.write_bytes(save(file.read_text()))
    assert (load_run("old").episodes, load_run("old").timing) == (clean.episodes, clean.timing)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('{"num_episodes": 1, "episo', "truncated"),
        ('{"name": "left-pad"}', "neither a rollout summary"),
        ("[1, 2]", "neither a rollout summary"),
        ('{"episode_rewards": [NaN], "num_episodes": 1}', "finite"),
        ('{"per_episode": [{"success": true}]}', "sum_reward"),
        pytest.param("[" * 100_000, "isn't JSON", id="deep"),
    ],
)
def test_a_bad_file_is_named_in_one_line(refused, content, said):
    Path("bad.json").write_text(content)
    message = refused("compare", legacy_run("old", [1]), "bad.json")
    assert said in message
    assert "bad.json" in message
    assert message.count("\n") == 1


def test_a_newer_format_is_refused_by_name(refused):
    run = counter_run([])
    edit_json(run.path / "run.json", lambda data: data.update(format_version=FORMAT_VERSION + 1))
    assert f"format_version {FORMAT_VERSION + 1}" in refused("compare", run.path, run.path)
