"""The main jobs once each. `make test-lowest` runs them on the oldest allowed libraries."""

import json
from pathlib import Path

import pytest

from roboeval import load_run
from tests.support import read_video, write_onnx


@pytest.mark.slow
def test_rollouts_an_export_and_their_comparison(cli):
    def succeeds(*command):
        result = cli(*command)
        assert result.code == 0, result
        return result.out

    succeeds("doctor")
    assert "--ckpt" in succeeds("rollout", "--help")
    assert cli("rollout", "--episodes=many").code == 2
    weights = "--ckpt=demo:step83124.safetensors"
    assert "Parity passed" in succeeds("export", weights, "--out=p.onnx", "--episodes=1")
    for name, flags in {"torch": [weights], "onnx": ["--ckpt=p.onnx", "--workers=2"]}.items():
        succeeds("rollout", *flags, "--episodes=2", "--video-size=64x48", f"--out=runs/{name}")
        run = load_run(f"runs/{name}")
        assert (run.manifest.provenance.backend, run.score.successes) == (name, 2)
        _, frames = read_video(next(run.path.glob("ep00/*.mp4")))
        assert frames[-1].shape == (48, 64, 3)
        assert frames[-1].std() > 10
    assert len(json.loads(succeeds("compare", "runs", "--json"))["runs"]) == 2
    assert "plotly" in Path(succeeds("report", "runs").strip()).read_text()

    gain = "<float[4, 1] gain = {0, 3, 0, 1}>"
    write_onnx("g.onnx", f"(float[N, 4] x) => (float[N, 1] y) {gain} {{ y = MatMul(x, gain) }}")
    succeeds(
        "rollout", "--ckpt=g.onnx", "--env=InvertedPendulum-v5", "--episodes=1", "--max-steps=5"
    )
