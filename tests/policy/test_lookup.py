"""Finding a checkpoint by name."""

from pathlib import Path

import pytest

from roboeval import RoboevalError
from roboeval.policy.lookup import find_checkpoint


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"weights")
    return Path(paths[0]).absolute()


@pytest.mark.parametrize("name", ["step83124", "83124", "x/step83124", "runs/x/step83124"])
@pytest.mark.parametrize(
    "file",
    [
        "step_083124.pt",
        "checkpoints/vla_model_step_83124.pt",
        "checkpoints/083124/model.safetensors",
        "checkpoints/083124/pretrained_model/model.safetensors",
        "epoch=3-step=83124.ckpt",
        "ppo_83124_steps.onnx",
    ],
)
def test_every_spelling_of_a_step(name, file):
    wanted = touch(
        f"runs/x/{file}",
        "runs/x/step_183124.pt",
        "runs/x/step_8312.pt",
        "runs/x/checkpoints/083124/training_state/optimizer_state.safetensors",
        "runs/x/rollout-step83124-front-5x-20260403-090744/step83124.pt",
        "runs/y-step83124-restart/best.pt",
    )
    found = find_checkpoint(name)
    assert (found.path, found.label) == (wanted, "step83124")
    assert found.training_run == Path("runs/x").absolute()


def test_matches_in_two_training_runs_are_listed():
    touch("runs/a/step5.pt", "runs/b/checkpoints/step_005.onnx")
    with pytest.raises(RoboevalError, match=r"(?s)runs/a/step5.pt.*runs/b/checkpoints"):
        find_checkpoint("step5", "onnx")


def test_the_demo_stands_in_only_when_runs_holds_no_checkpoint(caplog):
    assert find_checkpoint("step83124").label == "demo:step83124"
    assert "bundled demo:step83124" in caplog.text
    touch("runs/mine/step83000.pt")
    with pytest.raises(RoboevalError, match="Did you mean 'step83000'"):
        find_checkpoint("step83124")
    assert find_checkpoint("demo:step83124").is_demo


def test_a_wrong_path_never_becomes_the_demo():
    with pytest.raises(RoboevalError, match="no checkpoint at"):
        find_checkpoint("elsewhere/step83124.pt")
    with pytest.raises(RoboevalError, match=r"no checkpoint at"):
        find_checkpoint("step83124.pt")


@pytest.mark.parametrize("name", ["last", "last/pretrained_model", "last/pretrained_model/w.pt"])
def test_a_link_to_the_last_checkpoint_has_its_step_and_run(name):
    weights = touch("train/x/checkpoints/083124/pretrained_model/w.pt")
    Path("train/x/checkpoints/last").symlink_to("083124")
    found = find_checkpoint(f"train/x/checkpoints/{name}")
    assert (found.path, found.label, found.training_run.name) == (weights, "step83124", "x")
