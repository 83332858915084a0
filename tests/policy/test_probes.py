"""Batches: where a model keeps that axis, and whether its rows are independent."""

import json

import numpy as np
import pytest
import torch
from torch import nn

from roboeval import RoboevalError, rollout
from tests.support import COUNTER, actions, write_onnx

pytestmark = pytest.mark.filterwarnings("ignore")

THREE = {"env": COUNTER, "episodes": 3, "no_video": True}


class Stacked(nn.Module):
    def __init__(self, layers):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.head = nn.LSTM(2, 4, layers), nn.Linear(4, 2)

    def forward(self, obs, h, c):
        output, (h, c) = self.lstm(obs[None], (h, c))
        return self.head(output[0]), h, c


def carrying(**keys):
    inputs = {"h": {"previous_output": 1, **keys}, "c": {"previous_output": 2, **keys}}
    return {"inputs": {"obs": {"state": "count"}, **inputs}, "action": {"output": 0}}


def assert_equals_a_plain_loop(run, model):
    for seed in range(3):
        h = c = torch.zeros(model.lstm.num_layers, 1, 4)
        for step, got in enumerate(actions(run, seed)):
            action, h, c = model(torch.tensor([[step, seed]], dtype=torch.float32), h, c)
            np.testing.assert_allclose(got, action.detach()[0], atol=1e-5)
        assert step == 9


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("keys", [{}, {"batch_axis": 1}])
def test_torch_state_of_layers_batch_hidden(layers, batch_size, keys):
    model, spec = Stacked(layers), carrying(shape=[layers, 4], **keys)
    assert_equals_a_plain_loop(rollout(model, policy=spec, batch_size=batch_size, **THREE), model)


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("dynamic", [False, True])
def test_onnx_state_of_layers_batch_hidden(layers, dynamic):
    model, state = Stacked(layers), torch.zeros(layers, 1, 4)
    axes = {"obs": {0: "N"}, "a": {0: "N"}} | {name: {1: "N"} for name in ("h", "c", "h1", "c1")}
    torch.onnx.export(
        model,
        (torch.zeros(1, 2), state, state.clone()),
        "p.onnx",
        input_names=["obs", "h", "c"],
        output_names=["a", "h1", "c1"],
        dynamic_axes=axes if dynamic else None,
        dynamo=False,
    )
    run = rollout("p.onnx", policy=carrying(), batch_size=2 if dynamic else 1, **THREE)
    assert_equals_a_plain_loop(run, model)
    if not dynamic:
        with pytest.raises(RoboevalError, match="fixed batch size"):
            rollout("p.onnx", policy=carrying(), batch_size=2, **THREE)


def test_a_batch_axis_that_the_input_lacks_is_named():
    with pytest.raises(RoboevalError, match="batch_axis is 3 for 'h', whose axes are 0 to 2"):
        rollout(Stacked(2), policy=carrying(shape=[2, 4], batch_axis=3), **THREE)


def test_onnx_outputs_go_by_position_with_repeats_counted(cli):
    graph = """(float[N, 2] obs) => (float[N, 2] same, float[N, 2] same, float[N, 2] minus) {
        same = Identity(obs)
        minus = Neg(obs) }"""
    write_onnx("p.onnx", graph, {"action": {"output": 2}})
    assert actions(rollout("p.onnx", **THREE), 2)[3].tolist() == [-3, -2]
    shown = json.loads(cli("inspect", "p.onnx", "--json").out)["outputs"]
    assert list(shown) == ["same", "same (again at 1)", "minus"]


class Mixing(nn.Module):
    def __init__(self, scale, offset, share):
        super().__init__()
        self.scale, self.offset, self.share = scale, offset, share

    def forward(self, state):
        return self.offset + self.scale * (state + self.share * state.mean(dim=0))


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-6, 0), (1e-2, 1)])
def test_mixed_rows_are_found_at_any_scale(scale, offset):
    with pytest.raises(RoboevalError, match="answers differently in a batch"):
        rollout(Mixing(scale, offset, share=0.1), batch_size=3, **THREE)
    assert rollout(Mixing(scale, offset, share=0), batch_size=3, **THREE).score.statuses == {
        "ok": 3
    }


def test_a_distributions_mode_runs_in_a_batch_and_its_sample_does_not():
    class Actor(nn.Module):
        def forward(self, state):
            return torch.distributions.Normal(state, 1.0)

    run = rollout(Actor(), deterministic=True, batch_size=3, **THREE)
    assert actions(run, 2).tolist() == [[step, 2] for step in range(10)]
    with pytest.raises(RoboevalError, match="randomness of its own"):
        rollout(Actor(), stochastic=True, batch_size=3, **THREE)


class Distributed(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def forward(self, state):
        return self.make(state)


def squashed(mean):
    kinds = torch.distributions
    normal = kinds.TransformedDistribution(kinds.Normal(mean, 0.01), kinds.TanhTransform())
    return kinds.Independent(normal, 1)


def mixture(state):
    logits = torch.tensor([0.0, 30.0, 1.0]).expand(len(state), 3)
    parts = squashed(torch.stack([-state, state, 0 * state], dim=1))
    return torch.distributions.MixtureSameFamily(
        torch.distributions.Categorical(logits=logits), parts
    )


@pytest.mark.parametrize("make", [squashed, mixture])
def test_a_nested_distribution_has_a_centre_and_samples(make):
    expected = np.tanh([[step, 1] for step in range(10)])
    centre = actions(rollout(Distributed(make), batch_size=2, **THREE), 1)
    np.testing.assert_allclose(centre, expected, atol=1e-6)
    sampled = actions(rollout(Distributed(make), stochastic=True, **THREE), 1)
    assert 1e-4 < np.abs(sampled - expected).max() < 0.05


def test_a_distribution_with_no_mode_is_sampled():
    model = Distributed(lambda state: torch.distributions.ContinuousBernoulli(0 * state + 0.5))
    assert len(np.unique(actions(rollout(model, **THREE)))) == 20
    with pytest.raises(RoboevalError, match="no deterministic"):
        rollout(model, deterministic=True, **THREE)
