"""Grids, races and watching."""

import threading
import time
from pathlib import Path

import numpy as np
import pytest
from scipy import integrate

from roboeval import compare, load_run
from roboeval.analysis.sequential import e_value, survivors
from tests.support import ECHO, SEEK_GOAL, SLIDER, contents, write_onnx, write_yaml

AWAY = ECHO.replace("Identity", "Neg")


@pytest.fixture
def training_run():
    write_yaml("runs/x/roboeval.yaml", env=SLIDER, max_steps=50)
    write_onnx("runs/x/step1.onnx", AWAY, SEEK_GOAL)
    write_onnx("runs/x/step2.onnx", ECHO, SEEK_GOAL)
    return Path("runs/x")


def cells(folder="runs/x/sweep"):
    return sorted(Path(folder).glob("rollout-*"))


def test_a_grid_shares_seeds_and_reuses_finished_cells(cli, training_run):
    command = ["sweep", training_run, "--vary", "perturb.mass=1,2", "--vary", "max-steps=10,50"]
    result = cli(*command, "--episodes=2", "--workers=2")
    assert result.code == 0
    assert "step2 (perturb.mass=2, max_steps=50)" in result.out
    runs = [load_run(cell) for cell in cells()]
    assert len(runs) == 8
    assert len({tuple(each.start_hash for each in run.episodes) for run in runs}) == 1
    assert sorted(run.episodes[0].num_steps for run in runs) == [10] * 4 + [50] * 4
    assert "Success against perturb.mass" in Path("runs/x/sweep/report.html").read_text()

    first = contents(cells()[0] / "ep00")
    result = cli(*command, "--episodes=3")
    assert (result.err.count("  seed "), len(cells())) == (8, 8)
    assert contents(cells()[0] / "ep00") == first


def test_new_weights_under_an_old_name_are_a_new_cell(cli, training_run):
    cli("sweep", "runs/x/step1*", "--episodes=1")
    write_onnx("runs/x/step1.onnx", ECHO, SEEK_GOAL)
    assert "100.0%" in cli("sweep", "step1", "--episodes=1").out
    assert len(cells()) == 2


def test_corrected_statistics_are_a_new_cell(cli, training_run):
    normalize = {"mean": "mean", "std": "std"}
    write_yaml(
        "c.yaml", policy={"statistics": "stats.json", "inputs": {"obs": {"normalize": normalize}}}
    )
    for std, rate in ((100, " 0.0%"), (1, "100.0%")):
        (training_run / "stats.json").write_text(f'{{"mean": 0, "std": {std}}}')
        assert f"{rate}  " in cli("sweep", "step2", "--episodes=1", "--config=c.yaml").out
    assert len(cells()) == 2


def test_the_report_has_latency_curves_and_a_heat_map(cli):
    axes = ["--vary=latency_ms=0,40", "--vary=action_steps=4,8"]
    assert cli("sweep", "demo:step83124", *axes, "--episodes=1", "--max-steps=9").code == 0
    page = Path("runs/demo/sweep/report.html").read_text()
    assert "Success against latency" in page
    assert '"x": ["0", "40"], "xgap": 3, "y": ["4", "8"]' in page


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--vary=latncy_ms=1"], "latency_ms"),
        (["--vary=seed=1,2"], "share"),
        (["--vary=threads"], "KEY=A,B"),
        (["--vary=action_steps=4,99"], "99"),
    ],
)
def test_a_bad_axis_is_refused_before_any_cell(refused, training_run, flags, said):
    assert said in refused("sweep", training_run, *flags)


def test_a_race_stops_at_a_winner_and_compare_knows_it(cli, training_run):
    result = cli("sweep", training_run, "--race", "--episodes=100")
    assert "step2 wins, after 20 episodes in all" in result.out
    found = compare(*cells())
    pair = found.pairs[0]
    assert (pair.test, pair.verdict, pair.difference_ci95) == ("anytime-valid", "b_better", None)
    assert pair.p_value > 2 / 2**10  # McNemar's.
    assert pair.reward.p_value is None
    assert "A race chose" in found.warnings[0]


def test_a_race_names_those_still_tied(cli, training_run):
    write_onnx("runs/x/step3.onnx", ECHO, SEEK_GOAL)
    result = cli("sweep", training_run, "--race", "--episodes=17")
    assert "Still tied at the budget: step2, step3" in result.out
    assert [len(load_run(cell).episodes) for cell in cells()] == [10, 17, 17]


def test_watch_takes_each_checkpoint_once_it_is_whole(cli, training_run, monkeypatch):
    monkeypatch.setattr("roboeval.sweep.watch.SETTLE_S", 0.05)
    whole = (training_run / "step2.onnx").read_bytes()

    def train():
        (training_run / "step3.onnx").write_bytes(whole[:40])
        deadline = time.monotonic() + 30
        while not Path("runs/x/sweep/report.html").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        time.sleep(0.7)
        (training_run / "step3.onnx").write_bytes(whole)

    trainer = threading.Thread(target=train)
    trainer.start()
    result = cli("sweep", training_run, "--watch", "--until-idle=3", "--episodes=1")
    trainer.join()
    assert result.code == 0
    assert [load_run(cell).label for cell in cells()] == ["step1", "step2", "step3"]


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (7, 1), (2, 9), (40, 25)])
def test_the_e_value_is_the_stated_average(wins, losses):
    average = 2 * integrate.quad(lambda p: (2 * p) ** wins * (2 - 2 * p) ** losses, 0.5, 1)[0]
    assert e_value(wins, losses) == pytest.approx(average)


def simulate(rates, rng, budget=100, round_size=5):
    outcomes = rng.random((len(rates), budget)) < np.array(rates)[:, None]
    wins = np.cumsum(outcomes[:, None] & ~outcomes[None], axis=2).tolist()
    entrants = alive = range(len(rates))
    done = [0] * len(rates)

    def record(a, b):
        last = min(done[a], done[b]) - 1
        return wins[a][b][last], wins[b][a][last]

    while len(alive) > 1 and done[alive[0]] < budget:
        for each in alive:
            done[each] += round_size
        alive = survivors(alive, entrants, record)
    return alive, sum(done)


@pytest.mark.parametrize("count", [5, 10])
def test_one_of_equal_checkpoints_is_dropped_at_most_5_percent_of_the_time(count):
    rng = np.random.default_rng(count)
    dropped = np.mean([1 - len(simulate([0.5] * count, rng)[0]) / count for _ in range(500)])
    print(f"dropped {dropped:.2%}")
    assert dropped <= 0.05


def test_a_race_takes_at_most_half_the_episodes_and_keeps_the_best():
    rng = np.random.default_rng(0)
    races = [simulate([0.2, 0.4, 0.55, 0.7, 0.9], rng) for _ in range(500)]
    print(f"episodes {np.mean([used for _, used in races]):.0f}")
    assert np.mean([used for _, used in races]) <= 250
    assert all(4 in alive for alive, _ in races)


def test_a_checkpoint_that_breaks_off_does_not_seem_to_cost_less(cli, training_run):
    not_finite = ECHO.replace("Identity(obs)", "Div(obs, zero)").replace(
        "{", "{ zero = Sub(obs, obs)"
    )
    write_onnx("runs/x/step1.onnx", not_finite, SEEK_GOAL)
    assert "0 (cut short)" in cli("sweep", training_run, "--episodes=3").out
    verdict = cli("compare", *cells()).out
    assert "rewards aren't comparable" in verdict
    assert "permutation" not in verdict
