"""The task's text, and how it reaches each kind of policy."""

from pathlib import Path

import numpy as np
import pytest
import torch

from roboeval import RoboevalError, rollout
from tests.support import ASSETS, COUNTER, Scripted, actions, write_onnx, write_yaml

SIDE = f"{ASSETS}/suite_tasks.py:Side"
TEXT = {"inputs": {"text": {"instruction": True}}}
LEFT = "go left ← “now”"


@pytest.fixture
def suite():
    left = {"env": SIDE, "env_kwargs": {"side": -1}, "instruction": LEFT}
    return write_yaml("s.yaml", tasks={"l": left, "r": {"env": SIDE, "instruction": "go right"}})


def obey(inputs):
    assert type(inputs["text"]) is list
    return np.array([[-1.0 if text == LEFT else 1.0] * 2 for text in inputs["text"]])


class Obedient(torch.nn.Module):
    def forward(self, text):
        return torch.from_numpy(obey({"text": text}))


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("kind", ["python", "torch", "onnx"])
def test_each_row_gets_its_own_tasks_text(suite, kind, batch_size):
    graph = """(string[N] text) => (float[N, 2] actions) <int64[1] axis = {1}> {
        rows = Unsqueeze(text, axis)
        same = ai.onnx.ml.LabelEncoder<keys_strings = ["go right"], values_floats = [1.0],
            default_float = -1.0>(rows)
        actions = Concat<axis = 1>(same, same)
    }"""
    policy = {
        "python": lambda: Scripted(obey, stateful=False),
        "torch": Obedient,
        "onnx": lambda: write_onnx("a.onnx", graph),
    }[kind]()
    run = rollout(policy, suite=suite, policy=TEXT, episodes=2, batch_size=batch_size)
    assert run.score.successes == 4
    assert [each.instruction for each in run.episodes] == [LEFT, "go right"] * 2


@pytest.mark.parametrize("name", ["Told", "told_gym"])
def test_an_environment_gives_each_episodes_text(name):
    Path("told.py").write_text(
        "import gymnasium\nfrom tests.assets.suite_tasks import Side\n"
        "class Told(Side):\n"
        "    def reset(self, seed):\n"
        "        self.instruction = 'x' * (seed + 1)\n"
        "        super().reset(seed)\n"
        "class Telling(gymnasium.Wrapper):\n"
        "    def reset(self, seed=None, options=None):\n"
        "        self.instruction = 'x' * (seed + 1)\n"
        "        return super().reset(seed=seed)\n"
        "def told_gym():\n"
        "    return gymnasium.Wrapper(Telling(gymnasium.make('Reacher-v5')))\n"
    )
    policy = Scripted(lambda inputs: np.full((1, 2), len(inputs["text"][0]) / 10), **TEXT)
    run = rollout(policy, env=f"told.py:{name}", episodes=3, max_steps=1, no_video=True)
    assert [actions(run, at)[0, 0] for at in range(3)] == [0.1, 0.2, 0.3]
    assert run.episodes[2].instruction == "xxx"


def test_a_prompt_serves_a_task_without_text_and_never_hides_one(suite):
    policy = Scripted(obey, prompt=LEFT, **TEXT)
    assert actions(rollout(policy, env=SIDE, episodes=1))[0, 0] == -1
    with pytest.raises(RoboevalError, match=r"Drop policy\.prompt"):
        rollout(policy, suite=suite)


def test_a_missing_instruction_is_refused_before_any_episode():
    write_yaml("s.yaml", tasks={"a": {"env": SIDE, "instruction": "go"}, "b": {"env": SIDE}})
    with pytest.raises(RoboevalError, match="In the task b: The policy takes an instruction"):
        rollout(Scripted(obey, **TEXT), suite="s.yaml")
    assert not Path("runs").exists()


def test_a_transform_can_turn_the_text_into_tokens(suite):
    Path("tokens.py").write_text("def tokens(text): return [ord(c) for c in text[3:5]]")
    policy = Scripted(inputs={"ids": {"instruction": True, "transform": "tokens.py:tokens"}})
    rollout(policy, suite=suite, episodes=1)
    assert policy.seen[0]["ids"].tolist() == [[ord("r"), ord("i")]]


@pytest.mark.parametrize(
    "entry", [{"instruction": True, "history": 2}, {"join": [{"instruction": True}]}]
)
def test_text_takes_no_arithmetic(entry):
    with pytest.raises(RoboevalError, match="is text"):
        rollout(Scripted(inputs={"text": entry}, prompt="go"), env=COUNTER)
