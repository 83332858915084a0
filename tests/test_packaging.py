"""The package as users install it."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import ROOT, python, read_json

MAIN_JOB = ["rollout", "--ckpt", "step83124", "--episodes", "5", "--camera", "front"]


def built_wheel():
    result = python("-m", "build", "--outdir", "dist", ROOT)
    assert result.returncode == 0, result.stderr
    return str(next(Path("dist").glob("*.whl")))


def install(requirement):
    """Into a new environment that borrows this one's dependencies, but not its roboeval."""
    venv.create("env", symlinks=True)
    site = next(Path("env/lib").glob("python*/site-packages"))
    pip = [sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-deps"]
    subprocess.run([*pip, requirement], check=True, capture_output=True)
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return Path("env/bin").absolute()


@pytest.mark.slow
@pytest.mark.parametrize(
    "requirement", [built_wheel, lambda: f"git+file://{ROOT}"], ids=["wheel", "git"]
)
def test_an_installed_package_runs_the_main_job_anywhere(requirement):
    scripts = install(requirement())
    Path("a földer").mkdir()
    subprocess.run([scripts / "roboeval", *MAIN_JOB], cwd="a földer", check=True)
    (run,) = Path("a földer/runs/demo").iterdir()
    manifest = read_json(run / "run.json")
    assert Path(manifest["checkpoint"]["path"]).is_relative_to(scripts.parent)
    assert manifest["score"]["successes"] >= 4
    assert len(list(run.glob("ep*/rollout_front.mp4"))) == 5
