"""`export` writes the same policy, and `parity` fails when it isn't."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import save_file

from roboeval import rollout
from roboeval.policy.checkpoint import DEMO_FOLDER
from roboeval.user_code import load_object
from tests.assets import actors
from tests.support import ASSETS, CONFIGS, COUNTER, ECHO, actions, python, write_onnx, write_yaml

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)

STATE = {"state": {"state": "count"}}
MEMORY = {name: {"previous_output": name, "shape": 2} for name in ("hidden", "cell")}


def save(name, env=COUNTER, **policy):
    factory = f"{ASSETS}/actors.py:{name}"
    model = load_object(factory)(**policy.get("factory_kwargs", {}))
    if name == "mlp":
        model(torch.randn(50, 2) + 3)  # Gives batch norm statistics of its own.
    save_file(model.state_dict(), "p.safetensors")
    return write_yaml("c.yaml", env=env, policy={"factory": factory, **policy})


def export(cli, *flags, config="c.yaml"):
    return cli(
        "export", "--ckpt=p.safetensors", "-o", "p.onnx", "--config", config, "--episodes=2", *flags
    )


def ports(path="p.onnx"):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert all(isinstance(each.shape[0], str) for each in session.get_inputs())
    return [each.name for each in session.get_inputs()], [
        each.name for each in session.get_outputs()
    ]


@pytest.mark.parametrize(
    ("name", "env", "policy"),
    [
        ("mlp", COUNTER, {}),
        ("mlp", COUNTER, {"factory_kwargs": {"batch_norm": True}}),
        ("Dueling", "CartPole-v1", {}),
        ("Categorical", "CartPole-v1", {}),
        ("Recurrent", COUNTER, {"inputs": STATE | MEMORY}),
    ],
)
def test_the_export_alone_acts_like_its_source(cli, name, env, policy):
    config = save(name, env, **policy)
    result = export(cli)
    assert result.code == 0, result
    assert "agree at every step" in result.out
    assert ports()[1][0] == "actions"
    assert ("take the argmax" in result.out) == (name == "Dueling")
    options = {"env": env, "episodes": 1, "seed": 7, "no_video": True}
    source, exported = (
        rollout("p.safetensors", config=config, **options),
        rollout("p.onnx", **options),
    )
    np.testing.assert_allclose(actions(exported), actions(source), atol=1e-5)


def test_a_gaussian_actor_exports_its_noise_and_both_actions(cli):
    save("Gaussian", action={"output": 0, "deterministic_output": 1})
    result = export(cli)
    assert result.code == 0, result
    assert "same sampling noise" in result.out
    assert ports() == (["state", "sampling_noise_0"], ["actions", "deterministic_actions"])
    assert not any("Random" in node.op_type for node in onnx.load("p.onnx").graph.node)
    options = {"config": "c.yaml", "episodes": 1, "no_video": True}
    mean, drawn = (rollout("p.onnx", stochastic=each, **options) for each in (False, True))
    assert np.abs(actions(mean) - actions(drawn)).max() > 0.1


def test_a_critic_needs_no_environment(cli, refused):
    save("Critic", env=None)
    assert "policy.inputs.state.shape" in refused(
        "export", "--ckpt=p.safetensors", "-o", "p.onnx", "--config=c.yaml"
    )
    save("Critic", env=None, inputs={"state": {"shape": 3}, "action": {"shape": 2}})
    assert "drawn from a seed" in export(cli).out
    assert ports()[0] == ["state", "action"]


def test_onnx_runtime_can_merge_a_frozen_norm_into_its_convolution(cli):
    save("FrozenNorm", env=None, inputs={"image": {"shape": [3, 8, 8]}})
    assert export(cli).code == 0
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "optimised.onnx"
    onnxruntime.InferenceSession("p.onnx", options, ["CPUExecutionProvider"])
    operators = {node.op_type for node in onnx.load("optimised.onnx").graph.node}
    assert "Conv" in operators
    assert "Mul" not in operators


def test_the_decision_transformer(cli):
    pytest.importorskip("transformers")
    save_file(
        load_object(f"{CONFIGS}/decision_transformer.py:build")().state_dict(), "p.safetensors"
    )
    result = export(cli, "--max-steps=25", config=CONFIGS / "decision_transformer.yaml")
    assert result.code == 0, result
    assert rollout("p.onnx", episodes=1, max_steps=3, no_video=True).score.statuses == {"ok": 1}


def test_torchscript(cli):
    torch.jit.save(torch.jit.script(actors.mlp()), "p.pt")
    result = cli("export", "--ckpt=p.pt", "-o", "p.onnx", "--env", COUNTER, "--trust-checkpoint")
    assert result.code == 0, result
    assert ports() == (["input"], ["actions"])


def test_the_demo_exports_beside_its_weights_and_runs_without_torch(cli):
    Path("runs/x").mkdir(parents=True)
    Path("runs/x/step9.safetensors").write_bytes(
        (DEMO_FOLDER / "step83124.safetensors").read_bytes()
    )
    assert (
        cli(
            "export", "--ckpt=step9", "-o", "runs/x/step9.onnx", "--episodes=1", "--max-steps=40"
        ).code
        == 0
    )
    assert str(DEMO_FOLDER).encode() not in Path("runs/x/step9.onnx").read_bytes()
    script = "import sys; sys.modules['torch'] = None; import roboeval.__main__"
    result = python("-c", script, "rollout", "--ckpt=step9", "--episodes=1", "--no-video")
    assert "1/1 = 100.0%" in result.stdout, result.stderr


def test_a_failed_export_leaves_no_file(cli):
    save("mlp")
    result = export(cli, "--atol=0", "--rtol=0")
    assert (result.code, "was not written" in result.out) == (1, True)
    save("Branching")
    result = export(cli)
    assert (result.code, "can't export" in result.err) == (1, True)
    assert sorted(path.name for path in Path().iterdir()) == ["c.yaml", "p.safetensors"]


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
    save("mlp")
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
    save("Branching")
    foreign_export(actors.Branching())
    assert "differs by up to" in parity(cli, "--config=c.yaml")["failures"][0]


def test_batch_norm_in_training_mode_fails(cli):
    save("mlp", factory_kwargs={"batch_norm": True})
    foreign_export(actors.mlp(batch_norm=True), training=torch.onnx.TrainingMode.TRAINING)
    result = cli("parity", "p.safetensors", "b.onnx", "--config=c.yaml")
    assert (result.code, "training mode" in result.err) == (1, True)
    save("StuckInTraining")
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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("file", ["demo:step83124.safetensors", "demo:step83124.onnx"])
def test_cpu_against_cuda_records_tf32(cli, file):
    found = parity(cli, "--device-b=cuda", "--atol=0.02", a=file, b=file)
    assert found["passed"]
    assert any("tf32" in key for key in found["b"]["details"])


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
