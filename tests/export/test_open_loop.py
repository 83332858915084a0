"""`parity` fails two models that differ in structure, or in their answers to the same inputs."""

import json

import pytest
import torch

from tests.assets import actors
from tests.export.support import save_actor
from tests.support import COUNTER, ECHO, write_onnx

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)


def foreign_export(model, **options):
    axes = {"obs": {0: "n"}}
    example = (torch.zeros(2, 2),)
    torch.onnx.export(
        model, example, "b.onnx", input_names=["obs"], dynamic_axes=axes, dynamo=False, **options
    )


def parity(cli, *flags, a="p.safetensors", b="b.onnx"):
    result = cli("parity", a, b, "--json", "--episodes=2", *flags)
    found = json.loads(result.out)
    assert result.code == (not found["passed"])
    return found


def test_one_changed_weight_fails(cli):
    save_actor("mlp")
    model = actors.mlp()
    foreign_export(model)
    assert parity(cli, "--config=c.yaml")["passed"]
    model[2].bias.data[1] += 0.01
    foreign_export(model)
    found = parity(cli, "--config=c.yaml")
    assert [(row["batch_size"], row["where"][1]) for row in found["open_loop"]] == [(1, 1), (4, 1)]
    assert found["open_loop"][0]["max_abs_error"] == pytest.approx(0.01, rel=1e-3)
    assert found["closed_loop"]["first_parting_step"] == {"0": 0, "1": 0}
    assert not found["passed"]


def test_a_branch_frozen_by_tracing_fails(cli):
    save_actor("Branching")
    foreign_export(actors.Branching())
    assert "differs by up to" in parity(cli, "--config=c.yaml")["failures"][0]


def test_batch_norm_in_training_mode_fails(cli):
    save_actor("mlp", factory_kwargs={"batch_norm": True})
    foreign_export(actors.mlp(batch_norm=True), training=torch.onnx.TrainingMode.TRAINING)
    result = cli("parity", "p.safetensors", "b.onnx", "--config=c.yaml")
    assert (result.code, "training mode" in result.err) == (1, True)
    save_actor("StuckInTraining")
    assert "training mode" in parity(cli, "--config=c.yaml", b="p.safetensors")["failures"][0]


MASKED = """(float[N, 2] obs, float[N, 2] attention_mask) => (float[N, 2] actions) {{
    actions = {}(obs, attention_mask) }}"""


@pytest.mark.parametrize(
    ("first", "second", "where"),
    [
        ("Mul", "Div", "the second model only"),
        ("Div", "Mul", "the first model only"),
        ("Div", "Div", "both models"),
    ],
)
def test_non_finite_values_always_fail_and_say_where(cli, first, second, where):
    spec = {"inputs": {"obs": {"state": "count"}, "attention_mask": {"state": "count"}}}
    for name, operation in (("a.onnx", first), ("b.onnx", second)):
        write_onnx(name, MASKED.format(operation), spec)
    result = cli("parity", "a.onnx", "b.onnx", "--env", COUNTER)
    assert result.code == 1
    assert f"isn't finite in {where}, in rows 0" in result.out
    assert "'attention_mask' is empty in rows 0." in result.out
    assert len(result.out) < 1200


@pytest.mark.parametrize(
    ("graph", "said"),
    [
        (
            "(float[N, 3] obs) => (float[N, 3] actions) { actions = Identity(obs) }",
            "against float32[?, 3]",
        ),
        (MASKED.format("Mul"), "The inputs differ"),
        (
            "(float[N, 2] obs) => (float[N, 4] actions) { actions = Concat<axis=1>(obs, obs) }",
            "has the shape",
        ),
        (
            "(float[N, 2] obs) => (float[N, 2] x, float[N, 2] y) { x = Neg(obs) y = Abs(obs) }",
            "outputs differ",
        ),
    ],
)
def test_another_structure_fails(cli, graph, said):
    found = parity(cli, a=write_onnx("a.onnx", ECHO), b=write_onnx("b.onnx", graph))
    assert said in found["failures"][0]


def test_where_noise_cannot_be_shared_the_deterministic_output_is_compared(cli, shared):
    ball, hard = (
        shared / "policies/ml_agents" / f"{name}.onnx" for name in ("3DBall", "3DBallHard")
    )
    found = parity(cli, a=ball, b=ball)
    assert found["passed"]
    assert "'continuous_actions' is sampled" in found["notes"][0]
    assert "deterministic_continuous_actions" in [row["output"] for row in found["open_loop"]]
    assert "no deterministic output" in parity(cli, a=hard, b=hard)["failures"][0]


def test_a_quantised_file_passes_only_a_looser_tolerance(cli, shared):
    from onnxruntime.quantization import quantize_dynamic

    source = shared / "policies/hopper_ppo/policy.onnx"
    quantize_dynamic(source, "b.onnx")
    flags = ["--env=Hopper-v5", "--max-steps=50"]
    assert not parity(cli, *flags, a=source)["passed"]
    assert parity(cli, *flags, "--atol=0.3", a=source)["passed"]


def test_the_same_weights_under_another_spec_fail(cli):
    spec = {"inputs": {"obs": {"state": "count"}}}
    other = {"inputs": {"obs": {"state": "count", "scale": 2}}, "action": {"clip": [0, 1]}}
    found = parity(
        cli,
        "--env",
        COUNTER,
        a=write_onnx("a.onnx", ECHO, spec),
        b=write_onnx("b.onnx", ECHO, other),
    )
    assert found["failures"] == ["The two specs differ in action.clip, obs.scale."]


def test_a_value_estimate_does_not_vouch_for_sampled_actions(cli):
    graph = """(float[N, 2] obs) => (float[N, 2] actions, float[N, 2] value) {
        actions = RandomNormalLike(obs) value = Neg(obs) }"""
    file = write_onnx("a.onnx", graph)
    assert "no deterministic output" in parity(cli, a=file, b=file)["failures"][0]


def test_a_non_finite_action_in_a_later_episode_fails(cli):
    graph = """(float[N, 2] obs) => (float[N, 2] actions) <float[2] pole = {-1, 2}> {
        gap = Sub(obs, pole) actions = Reciprocal(gap) }"""
    file = write_onnx("a.onnx", graph)
    found = parity(cli, "--env", COUNTER, "--episodes=3", a=file, b=file)
    assert all(row["passed"] for row in found["open_loop"])
    assert "on seed 2" in found["failures"][0]
