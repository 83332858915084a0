from pathlib import Path
from typing import NamedTuple

import hypothesis
import pytest

from roboeval.cli.main import run
from tests.support import ECHO, ROOT, SEEK_GOAL, write_onnx

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def shared():
    """Other projects' files, which are kept beside the repository."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("../shared, which holds other projects' checkpoints, is absent")
    return folder


@pytest.fixture
def seeker():
    """A checkpoint that drives the Slider to its goal."""
    return write_onnx(Path("runs/x/step7.onnx").absolute(), ECHO, SEEK_GOAL)


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def invoke(*arguments):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        return Result(code, *capsys.readouterr())

    return invoke


@pytest.fixture
def refused(cli):
    """Runs a command that must be turned down cleanly, and returns its message."""

    def invoke(*arguments):
        before = set(Path().rglob("*"))
        result = cli(*arguments)
        assert result.code == 2, result
        assert "Traceback" not in result.err
        assert not result.out
        # Python itself caches the user's code.
        assert not {p for p in set(Path().rglob("*")) ^ before if "__pycache__" not in p.parts}
        return result.err[result.err.index("error:") :]

    return invoke
