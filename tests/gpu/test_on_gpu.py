"""What only a GPU can show. `make test-gpu` runs these with `--gpu=cuda`.

With `--gpu=cpu` the CPU stands in, which shows only that the tests' own code works.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from roboeval import cuda, rollout
from tests.assets.graphs import save_graph
from tests.assets.models import Chunker
from tests.support import (
    ASSETS,
    CHUNKER,
    COUNTER,
    ROOT,
    SLIDER,
    Scripted,
    actions,
    python,
    write_onnx,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

SHORT = {"episodes": 1, "max_steps": 8, "no_video": True}
GOAL = {"inputs": {"goal": {"state": "goal"}}, "stateful": False}
COUNT = {"env": COUNTER, "seed": 3, "trust_checkpoint": True}
TF32 = 1e-2
"""A GPU's convolutions keep 10 bits of each input."""


@pytest.fixture
def device(request):
    return request.config.getoption("--gpu") or pytest.skip("needs an NVIDIA GPU and --gpu=cuda")


@pytest.fixture
def real_gpu(device):
    if device != "cuda":
        pytest.skip("needs an NVIDIA GPU")


def recorded(device):
    return "cuda:0" if device == "cuda" else device


def weights():
    torch.manual_seed(0)
    torch.save(Chunker().state_dict(), "p.pt")
    return "p.pt", COUNT | {"policy": {"factory": CHUNKER}}


def whole_module():
    torch.save(Chunker(), "p.pt")
    return "p.pt", COUNT


def sb3():
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", "Pendulum-v1", seed=0, device="cpu")
    torch.nn.init.normal_(model.policy.action_net.weight, std=0.5)
    model.save("p.zip")
    return "p.zip", {"env": "Pendulum-v1", "trust_checkpoint": True}


def lerobot():
    pytest.importorskip("lerobot", reason="needs the lerobot extra")
    from tools.lerobot_checkpoint import save_checkpoint

    small = {"chunk_size": 8, "n_action_steps": 8, "dim_model": 32, "dim_feedforward": 32}
    frames = {"observation_width": 64, "observation_height": 48}
    options = {"env": "gym_aloha/AlohaTransferCube-v0", "env_kwargs": frames}
    return save_checkpoint(Path("act"), "act", (64, 48), **small), options


FORMATS = {
    "safetensors": lambda: ("demo:step83124.safetensors", {}),
    "onnx": lambda: ("demo:step83124.onnx", {}),
    "weights": weights,
    "pickle": whole_module,
    "python": lambda: (f"{ASSETS}/on_gpu.py:seeded", COUNT),
    **{
        kind: lambda kind=kind: (save_graph(kind), COUNT)
        for kind in ("pt2", "script", "trace", "frozen")
    },
    "sb3": sb3,
    "rsl_rl": lambda: (ROOT / "tests/fixtures/rsl_rl/2.3.3/lstm/model_1.pt", COUNT),
    "lerobot": lerobot,
}


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_gives_the_cpus_actions(device, kind):
    file, options = FORMATS[kind]()
    on_cpu, run = (
        rollout(file, device=name, out=out, **SHORT, **options)
        for name, out in (("cpu", "a"), (device, "b"))
    )
    assert (run.manifest.provenance.device, run.score.statuses) == (recorded(device), {"ok": 1})
    assert np.abs(actions(on_cpu)).max() > 5 * TF32
    np.testing.assert_allclose(actions(run), actions(on_cpu), TF32, TF32)


@pytest.mark.parametrize("file", ["demo:step83124.safetensors", "demo:step83124.onnx"])
def test_a_shared_model_answers_each_row_of_a_batch_as_it_would_alone(device, file):
    options = SHORT | {"episodes": 6, "max_steps": 32, "device": device}
    alone = rollout(file, **options)
    shared = rollout(file, workers=3, model_copies=1, batch_size=3, **options)
    assert shared.manifest.provenance.device == recorded(device)
    assert shared.manifest.shared_calls.copies == 1
    for index in range(6):  # The first chunk, before any rounding is fed back.
        np.testing.assert_allclose(actions(shared, index)[:8], actions(alone, index)[:8], 0, TF32)


def test_a_shared_model_really_batches(device):
    options = {"env": SLIDER, "episodes": 6, "workers": 3}
    policy = {"factory_kwargs": {"device": device}}
    run = rollout(
        f"{ASSETS}/on_gpu.py:Slow", model_copies=1, batch_size=3, policy=policy, **SHORT | options
    )
    assert (run.manifest.provenance.device, run.score.statuses) == (recorded(device), {"ok": 6})
    assert run.manifest.shared_calls.mean_batch > 1


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_reduced_precision_changes_the_actions_a_little(device, precision):
    full, reduced = (
        rollout("demo:step83124.safetensors", device=device, precision=each, **SHORT)
        for each in ("fp32", precision)
    )
    assert reduced.manifest.provenance.backend_details["precision"] == precision
    assert 0 < np.abs(actions(reduced) - actions(full)).max() < 0.1


def test_a_python_policy_returns_tensors_of_the_gpu(device):
    answer = torch.tensor([[0.5, -0.25]], dtype=torch.bfloat16, device=device)
    run = rollout(Scripted(lambda inputs: answer, **GOAL), env=SLIDER, **SHORT)
    assert run.manifest.provenance.device == recorded(device)
    np.testing.assert_array_equal(actions(run), [[0.5, -0.25]] * 8)


def test_the_driver_shows_a_python_policy_that_hides_its_gpu(device):
    script = f"""from roboeval import rollout
policy = dict(factory_kwargs=dict(device={device!r}))
run = rollout("{ASSETS}/on_gpu.py:Hidden", env={SLIDER!r}, policy=policy, **{SHORT})
print(run.manifest.provenance.device)"""
    result = python("-c", script)
    assert result.stdout.split() == [recorded(device)], result.stderr


@pytest.mark.parametrize("backend", ["torch", "onnx"])
def test_a_model_that_draws_random_numbers_repeats_by_seed(device, backend):
    graph = "(float[N, 2] obs) => (float[N, 2] actions) { actions = RandomNormalLike(obs) }"
    file = write_onnx("p.onnx", graph) if backend == "onnx" else f"{ASSETS}/models.py:Noisy"
    options = SHORT | {"env": COUNTER, "device": device}
    both, second = rollout(file, **options | {"episodes": 2}), rollout(file, seed=1, **options)
    assert both.manifest.provenance.device == recorded(device)
    np.testing.assert_array_equal(actions(both, 1), actions(second))
    assert not np.array_equal(actions(both, 0), actions(both, 1))


def test_the_callers_seed_is_left_alone_if_the_run_starts_cuda(device):
    script = f"""import torch
from roboeval import rollout
torch.manual_seed(123)
policy = dict(factory_kwargs=dict(device={device!r}))
rollout("{ASSETS}/on_gpu.py:Hidden", env={SLIDER!r}, policy=policy, **{SHORT})
drawn = torch.rand(4, device={device!r})
torch.manual_seed(123)
rollout("demo:step5000.safetensors", device={device!r}, **{SHORT})
print(torch.equal(drawn, torch.rand(4, device={device!r})))"""
    result = python("-c", script)
    assert result.stdout.split() == ["True"], result.stderr


@pytest.fixture
def one_gigabyte(real_gpu):
    """torch's allocator then fails as on a full GPU, without taking the memory of other users."""
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**30) / total)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_batch_that_runs_out_of_memory_is_split(one_gigabyte, caplog):
    class Hungry(torch.nn.Module):
        def forward(self, goal):
            return goal + torch.zeros(len(goal), 10**8, device=goal.device)[:, :2]  # 0.4 GB a row.

    model, options = Hungry(), SHORT | {"env": SLIDER, "policy": GOAL, "episodes": 8}
    model.register_buffer("place", torch.zeros(1, device="cuda"))
    alone, split = rollout(model, **options), rollout(model, batch_size=8, **options)
    assert "A batch of 8 runs out of memory" in caplog.text
    assert split.score.statuses == {"ok": 8}
    for index in range(8):
        np.testing.assert_array_equal(actions(split, index), actions(alone, index))


def test_a_model_that_does_not_fit_is_one_sentence(one_gigabyte, refused):
    message = refused("rollout", f"--ckpt={ASSETS}/on_gpu.py:too_large", "--env", COUNTER)
    assert message.startswith("error: The GPU ran out of memory")


@pytest.mark.parametrize("file", ["demo:step83124.safetensors", "demo:step83124.onnx"])
def test_cpu_against_cuda_records_tf32(device, cli, file):
    flags = "--json", "--episodes=2", "--device-a=cpu", f"--device-b={device}", "--atol=0.02"
    found = json.loads(cli("parity", file, file, *flags).out)
    assert found["passed"]
    assert any("tf32" in key for key in found["b"]["details"]) == (device == "cuda")


def test_doctor_passes(device, cli):
    result = cli("doctor")
    assert result.code == 0, result.out
    assert (
        result.out.count(f"runs a convolution on the {'GPU' if device == 'cuda' else 'CPU'}") == 2
    )


def test_frames_and_videos_are_drawn_on_the_gpu(device):
    run = rollout("demo:step83124.onnx", device=device, episodes=3, workers=2, video_size="64x64")
    assert ("NVIDIA" in run.manifest.provenance.gl_renderer) == (device == "cuda")
    assert run.score.successes >= 2  # The policy was trained on llvmpipe's frames.
    assert len(list(run.path.glob("ep*/*.mp4"))) == 3


def test_egl_knows_each_gpu_by_the_uuid_that_cuda_gives(real_gpu):
    script = """from roboeval.sim.mujoco import egl_device, gl
gl.renderer_name()
import ctypes, mujoco.egl
displays = egl_device.own_display(), mujoco.egl.EGL_DISPLAY
print(len({ctypes.cast(each, ctypes.c_void_p).value for each in displays}))"""
    for number in range(cuda.gpu_count()):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        variables = {"CUDA_VISIBLE_DEVICES": visible} | cuda.gpu_variables(number, "cuda")
        result = python("-c", script, env=os.environ | variables)
        assert result.stdout.split() == ["1"], result.stderr


@pytest.fixture
def two_gpus(real_gpu):
    if cuda.gpu_count() < 2:
        pytest.skip("needs two GPUs")


def test_a_models_own_cuda_call_means_the_device_that_was_asked_for(two_gpus):
    run = rollout(f"{ASSETS}/on_gpu.py:CallsCuda", device="cuda:1", env=COUNTER, **SHORT)
    assert (run.manifest.provenance.device, run.score.statuses) == ("cuda:1", {"ok": 1})


def test_each_gpu_gets_one_copy(two_gpus):
    count = cuda.gpu_count()
    run = rollout("demo:step5000.onnx", workers=count + 1, **SHORT | {"episodes": count + 1})
    assert run.manifest.shared_calls.copies == count
