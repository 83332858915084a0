"""An edit to a module that the user's code imports never leaves an old result standing."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest
import torch

from roboeval import compare, rollout
from roboeval.config.sources import imported_files
from tests.assets import models
from tests.support import ASSETS, write_yaml

TASK = """
from tasks import Slider
from limits import TOLERANCE

class Near(Slider):
    def success(self):
        return self.data.time > 0 and -self.reward() < TOLERANCE
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture
def project(seeker, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("tasks.py", "models.py", "slider.xml"):
        shutil.copy(ASSETS / name, "runs/x")
    write({"runs/x/near.py": TASK, "runs/x/limits.py": "TOLERANCE = 10"})
    write_yaml("runs/x/roboeval.yaml", env="near.py:Near", no_video=True, episodes=2)
    yield
    for name in ("limits", "tasks", "models"):
        sys.modules.pop(name, None)


def tighten():
    write({"runs/x/limits.py": "TOLERANCE = 0"})


def test_imports_are_followed_through_packages_and_functions(monkeypatch):
    used = {
        "a/beside.py": "import task, lab.robots.arm",
        "lab/__init__.py": "",
        "lab/robots/arm.py": "from .. import units\nfrom .parts import *",
        "lab/robots/parts.py": "def broken(",
        "lab/units.py": "",
        "src/editable.py": "",
    }
    task = "import json, numpy, roboeval, absent, editable\ndef late():\n    import beside"
    write(used | {"a/task.py": task, "a/unused.py": "", "lab/unused.py": ""})
    monkeypatch.syspath_prepend(Path("src").absolute())
    expected = {Path(name).absolute() for name in used}
    assert imported_files(str(Path("a/task.py").absolute())) == expected
    assert imported_files("lab.robots.arm") == {file for file in expected if "lab" in file.parts}


def test_a_sweep_starts_new_cells(cli, project):
    assert "100.0%  " in cli("sweep", "runs/x").out
    assert "keeping those" in cli("sweep", "runs/x").err
    tighten()
    assert " 0.0%  " in cli("sweep", "runs/x", "--episodes=4").out


def test_an_edit_during_a_sweep_is_reported(cli, project):
    shutil.copy("runs/x/step7.onnx", "runs/x/step8.onnx")
    assert "was edited" not in cli("sweep", "runs/x").err
    editor = "    def close(self):\n        open('runs/x/limits.py', 'a').write('0')"
    write({"runs/x/near.py": TASK + editor})
    assert "was edited during the sweep" in cli("sweep", "runs/x").err


def test_the_next_rollout_sees_the_edit_and_the_last_cannot_be_resumed(refused, project):
    before = rollout("step7")
    tighten()
    after = rollout("step7")
    assert (before.success_rate, after.success_rate) == (1, 0)
    assert any("same task" in warning for warning in compare(before, after).warnings)
    assert "a module that env imports" in refused("rollout", "--resume", before.path)


def test_a_python_policys_imports_count_too(refused, project):
    policy = "import gain\ndef make():\n    return lambda inputs: gain.GAIN * inputs['goal']"
    write({"p/policy.py": policy, "p/gain.py": "GAIN = 1"})
    spec = {"inputs": {"goal": {"state": "goal"}}}
    run = rollout("p/policy.py:make", config="runs/x/roboeval.yaml", policy=spec)
    write({"p/gain.py": "GAIN = -1"})
    assert "a module that ckpt imports" in refused("rollout", "--resume", run.path)


def test_a_module_that_the_caller_imported_is_left_alone_with_a_warning(project):
    sys.path.insert(0, str(Path("runs/x").absolute()))
    limits = importlib.import_module("limits")
    assert not rollout("step7").manifest.warnings
    tighten()
    assert "Restart Python" in rollout("step7").manifest.warnings[0]
    assert sys.modules["limits"] is limits


def test_an_export_warns_once_its_model_is_built_another_way(cli, project):
    torch.save(models.Chunker().state_dict(), "runs/x/step1.pt")
    policy = {"factory": "models.py:Chunker", "inputs": {"state": {"state": "goal"}}}
    write_yaml("runs/x/roboeval.yaml", env="near.py:Near", no_video=True, policy=policy)
    assert cli("export", "--ckpt=step1", "-o", "runs/x/step1.onnx", "--no-parity").code == 0

    def warnings(**options):
        return "".join(rollout("step1", episodes=1, **options).manifest.warnings)

    assert not warnings()
    assert "Export it again" in warnings(policy={"weights": "ema"})
    assert "Export it again" in warnings(policy={"factory_kwargs": {"horizon": 8}})
    model = Path("runs/x/models.py")
    model.write_text(model.read_text().replace("return self.net", "return -self.net"))
    assert "Export it again" in warnings()
