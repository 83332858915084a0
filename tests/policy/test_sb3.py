"""Stable-Baselines3's zips give the actions of SB3's own loop."""

import json
import pickle
import shutil
from collections import OrderedDict
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from sb3_contrib import TQC, RecurrentPPO
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)

from roboeval import rollout
from roboeval.policy.lookup import find_checkpoint, find_checkpoints
from tests.support import ECHO, actions, read_json, write_onnx, write_yaml

STEPS = 12
PENDULUM, CART = "Pendulum-v1", "CartPole-v1"
OPTIONS = {"episodes": 2, "max_steps": STEPS, "no_video": True, "trust_checkpoint": True}
FLAGS = ("--env", PENDULUM, "--episodes=1", "--max-steps=3", "--no-video", "--trust-checkpoint")
TIME = "sb3_contrib.common.wrappers.TimeFeatureWrapper"


class Seen(gymnasium.Env):
    """A dict observation with a picture, a vector and an index, and uneven action bounds."""

    metadata = {"render_fps": 10}
    action_space = gymnasium.spaces.Box(np.float32([-1, 0]), np.float32([3, 0.5]))

    def __init__(self):
        spaces = gymnasium.spaces
        self.observation_space = spaces.Dict(
            picture=spaces.Box(0, 255, (36, 40, 3), np.uint8),
            observation=spaces.Box(-5, 5, (3,), np.float64),
            stage=spaces.Discrete(4),
        )

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action[0]), False, False, {}


def vec_env(env, wrapper=lambda env: env):
    return DummyVecEnv([lambda: wrapper(gymnasium.make(env) if isinstance(env, str) else env())])


def trained(algorithm, env, callback=None, **options):
    """A small model after a few steps, with weights large enough to reach the action's bounds."""
    kind = "MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy"
    network = {"net_arch": [8], "activation_fn": torch.nn.Softsign}
    network |= {"lstm_hidden_size": 5, "n_lstm_layers": 2} if algorithm is RecurrentPPO else {}
    if algorithm in (PPO, RecurrentPPO):
        options |= {"n_steps": 16, "batch_size": 16, "n_epochs": 1}
    elif algorithm is not A2C:
        options |= {"buffer_size": 50}
    kind = options.pop("policy", kind)
    model = algorithm(kind, env, policy_kwargs=network, seed=0, device="cpu", **options)
    for name, weights in model.policy.named_parameters():
        if name.endswith("weight") and "std" not in name and "extractors" not in name:
            torch.nn.init.normal_(weights, std=0.8)
        elif algorithm is DQN:  # So that neither choice always wins.
            torch.nn.init.zeros_(weights)
    return model.learn(16, callback)


def own_actions(model, env, seed):
    if normaliser := model.get_vec_normalize_env():
        normaliser.training = False
    env.seed(seed)
    observation, state, taken = env.reset(), None, []
    for _ in range(STEPS):
        action, state = model.predict(observation, state, deterministic=True)
        observation, _, done, _ = env.step(action)
        taken.append(np.ravel(action))
        if done[0]:
            break
    return np.array(taken)


def assert_same_actions(run, model, env, atol=0):
    for seed in (0, 1):
        np.testing.assert_allclose(actions(run, seed), own_actions(model, env, seed), 0, atol)
    assert len(np.unique([*actions(run, 0), *actions(run, 1)])) > 1


def warnings_of(run):
    return [each for each in run.manifest.warnings if "control rates" not in each]


def write_zoo_config(folder, **settings):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.yml").write_text(yaml.dump(OrderedDict(n_timesteps=16, **settings)))


@pytest.mark.parametrize("algorithm", [PPO, A2C, SAC, TD3, DQN, TQC, RecurrentPPO])
def test_each_algorithm_acts_as_in_its_own_loop_alone_and_in_a_batch(algorithm):
    name = CART if algorithm is DQN else PENDULUM
    env = VecNormalize(vec_env(name), clip_obs=1.5)
    model = trained(algorithm, env)
    model.save("policy.zip")
    env.save("statistics.pkl")
    run = rollout("policy.zip", env=name, **OPTIONS)
    assert_same_actions(run, model, env)
    assert warnings_of(run) == []
    assert_same_actions(rollout("policy.zip", env=name, batch_size=2, **OPTIONS), model, env, 1e-3)


def test_a_dict_of_a_picture_a_vector_and_an_index():
    env = VecNormalize(VecTransposeImage(vec_env(Seen)), norm_obs_keys=["observation"])
    model = trained(SAC, env, policy="MultiInputPolicy")
    model.save("policy.zip")
    env.save("vec_normalize.pkl")
    assert_same_actions(rollout("policy.zip", env=f"{__file__}:Seen", **OPTIONS), model, env, 1e-5)


def test_the_zoos_layout_with_a_resume_and_an_archive(cli, refused):
    normaliser = VecNormalize(vec_env(PENDULUM, TimeFeatureWrapper))
    env = VecFrameStack(normaliser, 3)
    model = trained(PPO, env)
    Path("zoo").mkdir()
    model.save("zoo/best_model.zip")
    write_zoo_config("zoo/Pendulum-v1", env_wrapper=[TIME], frame_stack=3, normalize=True)
    assert "says `normalize`" in refused("rollout", "--ckpt", "zoo/best_model.zip", *FLAGS)
    normaliser.save("zoo/Pendulum-v1/vecnormalize.pkl")

    run = rollout("zoo/best_model.zip", env=PENDULUM, **OPTIONS | {"episodes": 1})
    printed = cli("rollout", "--resume", run.path, "--episodes=2", FLAGS[-1]).out
    assert_same_actions(run, model, env, 1e-6)
    applies = "TimeFeatureWrapper; VecNormalize from Pendulum-v1/vecnormalize.pkl, frozen; a stack"
    assert applies in printed
    hashed = read_json(run.path / "run.json")["checkpoint"]["companions"]
    assert {Path(each).name for each in hashed} == {"config.yml", "vecnormalize.pkl"}

    assert cli("archive", run.path, "--include-checkpoint", "-o", "all.zip").code == 0
    shutil.unpack_archive("all.zip", "unpacked")
    [copy] = Path("unpacked").rglob("best_model.zip")
    assert_same_actions(rollout(copy, env=PENDULUM, **OPTIONS), model, env, 1e-6)

    normaliser.obs_rms.mean += 1
    normaliser.save("zoo/Pendulum-v1/vecnormalize.pkl")
    assert "checkpoint" in refused("rollout", "--resume", run.path, "--episodes=4", FLAGS[-1])


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_each_step_gets_its_own_statistics_or_none_runs(algorithm, refused):
    saving = CheckpointCallback(8, "runs/x", save_vecnormalize=True)
    trained(algorithm, VecNormalize(vec_env(PENDULUM)), saving)
    run = rollout("step8", env=PENDULUM, **OPTIONS)
    own = Path("runs/x/rl_model_vecnormalize_8_steps.pkl")
    env = VecNormalize.load(own, vec_env(PENDULUM))
    assert_same_actions(run, algorithm.load("runs/x/rl_model_8_steps.zip", env, "cpu"), env)
    own.unlink()
    assert "has no statistics" in refused("rollout", "--ckpt", "step8", *FLAGS)


def test_statistics_are_never_guessed(refused):
    env = VecNormalize(vec_env(PENDULUM))
    trained(PPO, env).save("policy.zip")
    assert "trained with VecNormalize" in refused("rollout", "--ckpt", "policy.zip", *FLAGS)
    raw = rollout(
        "policy.zip", env=PENDULUM, policy={"factory_kwargs": {"normalize": False}}, **OPTIONS
    )
    assert raw.manifest.provenance.backend_details["applies"] == ["no VecNormalize"]
    env.save("a.pkl")
    plain = trained(PPO, vec_env(PENDULUM))
    plain.save("plain.zip")
    run = rollout("plain.zip", env=PENDULUM, **OPTIONS)
    assert_same_actions(run, plain, plain.get_env())
    assert "a.pkl isn't used" in warnings_of(run)[0]
    env.save("b.pkl")
    assert "a.pkl, b.pkl" in refused("rollout", "--ckpt", "policy.zip", *FLAGS)


@pytest.mark.parametrize("algorithm", [SAC, TD3])
def test_an_off_policy_zip_shows_its_lost_statistics_if_observations_are_float64(
    algorithm, refused
):
    name = "InvertedPendulum-v5"
    trained(algorithm, VecNormalize(vec_env(name))).save("lost.zip")
    command = ("rollout", "--ckpt", "lost.zip", "--env", name, *FLAGS[2:])
    assert "trained with VecNormalize" in refused(*command)
    for env in (vec_env(name), VecNormalize(vec_env(name), norm_obs=False)):
        model = trained(algorithm, env)
        model.save("plain.zip")
        assert_same_actions(rollout("plain.zip", env=name, **OPTIONS), model, env)


def test_a_zoo_folder_without_its_config_isnt_passed_over(refused):
    env = VecNormalize(vec_env(PENDULUM))
    model = trained(SAC, env)
    model.save("policy.zip")
    Path("policy").mkdir()
    env.save("policy/vecnormalize.pkl")
    assert_same_actions(rollout("policy.zip", env=PENDULUM, **OPTIONS), model, env)
    write_yaml("policy/args.yml", algo="sac")
    Path("policy/config.yml").touch()
    assert "config.yml holds no settings" in refused("rollout", "--ckpt", "policy.zip", *FLAGS)


def test_the_zoos_other_settings_are_refused_or_named(cli, refused):
    trained(PPO, vec_env(PENDULUM)).save("policy.zip")
    skip = {"rl_zoo3.wrappers.FrameSkip": {"skip": 2}}
    for settings in ({"vec_env_wrapper": skip}, {"env_wrapper": [TIME, skip]}):
        write_zoo_config("policy", env_kwargs={"g": 3}, **settings)
        assert "rl_zoo3.wrappers.FrameSkip" in refused("rollout", "--ckpt", "policy.zip", *FLAGS)
    write_yaml("roboeval.yaml", policy={"factory_kwargs": {"env_wrapper": []}})
    result = cli("rollout", "--ckpt", "policy.zip", *FLAGS)
    assert result.code == 0
    assert "env_kwargs {'g': 3}" in result.err


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [(PPO, {}), (SAC, {"use_sde": True}), (DQN, {"exploration_final_eps": 0.8})],
)
def test_samples_follow_the_episodes_seed(algorithm, options):
    name = CART if algorithm is DQN else PENDULUM
    model = trained(algorithm, vec_env(name), **options)
    model.save("policy.zip")
    both = rollout("policy.zip", env=name, stochastic=True, **OPTIONS)
    second = rollout("policy.zip", env=name, stochastic=True, seed=1, **OPTIONS)
    np.testing.assert_array_equal(actions(both, 1), actions(second, 0))
    best = rollout("policy.zip", env=name, deterministic=True, **OPTIONS)
    np.testing.assert_array_equal(actions(best, 1), own_actions(model, model.get_env(), 1))
    assert not np.array_equal(actions(both, 1), actions(best, 1))
    assert warnings_of(both) == warnings_of(best) == []


def test_a_name_still_means_the_onnx_file_beside_a_zip(caplog):
    export = write_onnx("runs/x/step8.onnx", ECHO).absolute()
    trained(A2C, vec_env(PENDULUM)).save("runs/x/step8.zip")
    assert find_checkpoint("step8").path == find_checkpoint("runs/x").path == export
    assert [each.path for each in find_checkpoints(["runs/x"], None)] == [export]
    assert find_checkpoint("step8", "torch").path.suffix == ".zip"
    assert "Passing over" in caplog.text
    assert [each.path.name for each in find_checkpoints(["runs/x/*.zip"], None)] == ["step8.zip"]


@pytest.mark.slow
def test_workers_give_the_same_samples():
    env = VecNormalize(vec_env(PENDULUM, TimeFeatureWrapper))
    trained(RecurrentPPO, env).save("policy.zip")
    write_zoo_config("policy", env_wrapper=TIME, normalize=True)
    env.save("policy/vecnormalize.pkl")
    options = OPTIONS | {"env": PENDULUM, "stochastic": True}
    alone, shared = (rollout("policy.zip", workers=count, **options) for count in (1, 2))
    for episode in (0, 1):
        np.testing.assert_array_equal(actions(alone, episode), actions(shared, episode))


def test_nothing_is_unpickled_without_trust(cli, refused, monkeypatch):
    trained(SAC, vec_env(PENDULUM)).save("policy.zip")
    trusted = json.loads(cli("inspect", "policy.zip", "--json", FLAGS[-1]).out)
    monkeypatch.delattr("roboeval.policy.formats.sb3._Unpickler")
    assert "--trust-checkpoint" in refused("rollout", "--ckpt", "policy.zip", *FLAGS[:-1])
    facts = json.loads(cli("inspect", "policy.zip", "--json").out)
    for key in ("format", "inputs", "parameters", "applies"):
        assert facts[key] == trusted[key]
    assert facts["inputs"] == {"observation": "float32[?, 3]"}


class WithoutGym(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith(("gym.", "numpy.random")):
            return type(name, (), dict.fromkeys(("__init__", "__setstate__"), lambda *_: None))
        return super().find_class(module, name)


def test_the_zoos_swimmer_gives_its_plain_loops_returns(shared):
    """The loop runs here, since another processor's rounding moves a return by up to 0.2."""
    folder = shared / "policies/sb3_swimmer"
    options = {"trust_checkpoint": True, "no_video": True, "episodes": 2, "out": "run"}
    run = rollout(folder, env="Swimmer-v5", **options)

    env = VecNormalize(vec_env("Swimmer-v5", TimeFeatureWrapper), training=False, norm_reward=False)
    with (folder / "Swimmer-v3/vecnormalize.pkl").open("rb") as file:
        env.obs_rms = vars(WithoutGym(file).load())["obs_rms"]
    replaced = dict.fromkeys(("learning_rate", "lr_schedule", "clip_range"), lambda _: 0.0)
    replaced |= {"observation_space": env.observation_space, "action_space": env.action_space}
    model = PPO.load(folder / "Swimmer-v3.zip", device="cpu", custom_objects=replaced)
    for seed in (0, 1):
        env.seed(seed)
        [plain], _ = evaluate_policy(model, env, 1, return_episode_rewards=True, warn=False)
        assert run.summary.episode_rewards[seed] == pytest.approx(plain, abs=1e-3)
        assert plain > 250


@pytest.mark.parametrize("algorithm", [SAC, RecurrentPPO])
def test_reduced_precision_rounds_its_actions(algorithm):
    trained(algorithm, vec_env(PENDULUM)).save("model.zip")
    options = OPTIONS | {"env": PENDULUM, "max_steps": 3}
    full, half = (actions(rollout("model.zip", precision=p, **options)) for p in ("fp32", "bf16"))
    assert 0 < np.abs(half - full).max() < 0.2
