"""Any LeRobot policy with its own processors, as a module from raw observations to actions."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import io
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.processor import (
    bind_relative_anchor,
    policy_output_to_transition,
    transition_to_policy_action,
)
from lerobot.utils.import_utils import register_third_party_plugins, require_package
from safetensors import safe_open
from torch.overrides import TorchFunctionMode

from roboeval.config.env import EnvSpec
from roboeval.config.rollout import RolloutConfig
from roboeval.errors import CheckpointError, ConfigError, RoboevalError, first_line
from roboeval.policy.base import Inputs, Model, Port
from roboeval.policy.fit import vector_keys
from roboeval.policy.formats.lerobot_training import TrainingEnv, training_env
from roboeval.policy.formats.torch_model import TorchModel, choose_device
from roboeval.policy.spec import BUILD_KEYS, resolve_spec, without_unused

log = logging.getLogger(__name__)

_STATE_KEYS = ("agent_pos", "observation.state", "state", "qpos")
_WITHOUT_LANGUAGE = ("act", "diffusion", "gaussian_actor", "tdmpc", "vqbet")
"""No policy declares that it reads text, so every other type is refused a task without any."""


def load_lerobot(main: Path, weights: Sequence[Path], config: RolloutConfig) -> Model:
    """The model of a checkpoint's folder.

    Args:
        weights: The whole policy's. If `main` isn't among them, it is an adapter for them.
    """
    folder, device = main.parent, choose_device(config.device)
    trust = {"trust_remote_code": config.trust_checkpoint}
    with _loading(folder, config.trust_checkpoint):
        register_third_party_plugins()
        settings = PreTrainedConfig.from_pretrained(folder, **trust)
        # The backbone's weights are in the checkpoint, so there is nothing to download.
        settings.device, settings.pretrained_backbone_weights = str(device), None
        policy = _with_weights(settings, weights)
        if main not in weights:
            policy = _with_adapter(policy, main)
        on_device = {"device_processor": {"device": str(device)}}
        before, after = make_pre_post_processors(
            settings, folder, preprocessor_overrides=on_device, **trust
        )
        module = LeRobotModule(policy.to(device), before, after)
        _check_statistics(settings, _fed_features(settings), before, folder)
        _check_statistics(settings, settings.output_features, after, folder)
        own, ports = _describe(module, device)
    if (env := training_env(folder)) and env.gymnasium_id:
        own |= {"env": env.gymnasium_id, "control_hz": env.fps}
        if env.instruction and "task" in ports and env.holds_for(config.env, config.suite):
            own["prompt"] = env.instruction
    spec = resolve_spec(own, config, main)
    spec = without_unused(spec, BUILD_KEYS, "a LeRobot checkpoint", config)
    usual = functools.partial(_usual_inputs, ports, settings, env)
    details = {"format": "LeRobot", "policy_type": settings.type}
    return LeRobotModel(module, spec, device, config, ports, usual, **details)


class Chunks(NamedTuple):
    """The rows that a policy predicts in one call, and how many of them LeRobot would run."""

    horizon: int
    action_steps: int


class LeRobotModule(torch.nn.Module):
    """A policy between its processors.

    Attributes:
        chunks: If it gives whole chunks, its action queue is never used. Otherwise each call is one
            of `select_action`, and this is the reason.
    """

    def __init__(self, policy: Any, before: Any, after: Any) -> None:
        super().__init__()
        self.policy, self.before, self.after = policy, before, after
        self.chunks = _chunks_of(policy)
        if isinstance(self.chunks, str):
            bind_relative_anchor(policy, before)

    def forward(self, inputs: dict[str, Any]) -> Any:
        noise = {"noise": inputs.pop("noise")} if "noise" in inputs else {}
        if isinstance(self.chunks, str):
            result = self.policy.select_action(self.before(inputs))
        else:
            result = self.policy.predict_action_chunk(self.before(inputs), **noise)
        action = transition_to_policy_action(policy_output_to_transition(result))
        if torch.is_autocast_enabled(action.device.type):
            action = action.float()  # Or LeRobot would round its statistics to the action's type.
        return self.after(action)

    def reset(self) -> None:
        for part in (self.policy, self.before, self.after):
            part.reset()


class LeRobotModel(TorchModel):
    """The model of a `LeRobotModule`."""

    def __init__(self, module: LeRobotModule, *args: Any, **details: Any) -> None:
        super().__init__(module, *args, **details)
        if isinstance(module.chunks, str):
            self._info = dataclasses.replace(self._info, why_no_chunks=module.chunks)


@contextmanager
def _loading(folder: Path, trusted: bool) -> Iterator[None]:
    """Keep LeRobot's printing off stdout, and turn its errors into ours."""
    printed = io.StringIO()
    # transformers asks on stdin whether to run a model's own code, and takes no answer for a no.
    answers = io.StringIO("y\n" * 100 if trusted else "")
    try:
        with redirect_stdout(printed), mock.patch("sys.stdin", answers):
            yield
    except RoboevalError:
        raise
    except Exception as error:  # LeRobot and its parsers share no error type.
        raise CheckpointError(
            f"LeRobot can't load {folder}: {' '.join(str(error).split())[:400]}"
        ) from None
    finally:
        log.debug("LeRobot printed: %s", printed.getvalue())


def _with_weights(settings: Any, files: Sequence[Path]) -> Any:
    """The policy. Loaders such as pi0's catch their own errors, and return random weights."""
    policy_class = get_policy_class(settings.type)
    load_state_dict = policy_class.load_state_dict
    outcomes: list[Exception | None] = []

    def watched(*args: Any, **kwargs: Any) -> Any:
        try:
            result = load_state_dict(*args, **kwargs)
        except Exception as error:
            outcomes.append(error)
            raise
        outcomes.append(None)
        return result

    with mock.patch.object(policy_class, "load_state_dict", watched):
        policy = policy_class.from_pretrained(files[0].parent, config=settings, strict=True)
    if not outcomes:
        _check_holds(policy, files)
    elif outcomes[-1]:
        raise outcomes[-1]
    return policy


def _check_holds(policy: Any, files: Sequence[Path]) -> None:
    """Refuse a policy that differs from its files in a tensor that both have."""
    held = policy.state_dict()
    for file in files:
        with safe_open(file, "pt") as stored:
            for key in stored.keys():  # noqa: SIM118
                own = held.get(key, held.get(f"model.{key}"))
                if own is not None and not torch.equal(own, stored.get_tensor(key).to(own)):
                    raise CheckpointError(
                        f"LeRobot's {policy.config.type} loader didn't take '{key}' from {file}, "
                        "so the weights would be random. Save them as one model.safetensors."
                    )


def _with_adapter(policy: Any, file: Path) -> Any:
    """The policy with a PEFT adapter's layers put into it. PEFT only warns of missing ones."""
    require_package("peft", extra="peft")
    from peft import PeftModel, get_peft_model_state_dict

    adapted = PeftModel.from_pretrained(policy, str(file.parent))
    needed = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    with safe_open(file, "pt") as stored:
        if missing := sorted(needed.keys() - stored.keys()):
            raise CheckpointError(f"{file} lacks the weights '{missing[0]}'. Copy it again.")
    return adapted.get_base_model()


def _chunks_of(policy: Any) -> Chunks | str:
    """The policy's chunks, or why it gives none."""
    settings = policy.config
    if settings.type == "diffusion":  # It declares none, but takes its history as an input.
        return Chunks(settings.n_action_steps, settings.n_action_steps)
    try:  # The harness does the ensembling.
        with mock.patch.object(settings, "temporal_ensemble_coeff", None, create=True):
            declared = policy.chunk_inference_spec()
    except (ValueError, NotImplementedError) as error:
        reason = first_line(error)
    else:
        if declared.current_observation_only:
            return Chunks(declared.prediction_steps, declared.execution_steps)
        reason = "It needs the observations between its chunks."
    return (
        f"This {settings.type} policy runs through select_action, one step at a time, as LeRobot "
        f'gives no whole chunks for it ("{reason}")'
    )


def _fed_features(settings: Any) -> dict[str, Any]:
    """Without the blank cameras that a policy adds by itself."""
    return {k: each for k, each in settings.input_features.items() if ".empty_camera_" not in k}


def _statistics(pipeline: Any) -> dict[str, dict[str, torch.Tensor]]:
    steps = (getattr(step, "_tensor_stats", {}) for step in pipeline.steps)
    return {key: values for each in steps for key, values in each.items()}


def _check_statistics(settings: Any, features: dict[str, Any], pipeline: Any, folder: Path) -> None:
    """LeRobot passes a feature on unnormalised if it has no statistics."""
    has_own_steps = any(not s.__module__.startswith("lerobot.processor") for s in pipeline.steps)
    if has_own_steps and not any(hasattr(step, "_tensor_stats") for step in pipeline.steps):
        return  # This type normalises in a way of its own.
    known = _statistics(pipeline)
    for key, feature in features.items():
        mode = settings.normalization_mapping.get(feature.type.value, "IDENTITY")
        if mode != "IDENTITY" and key not in known:
            raise CheckpointError(
                f"{folder} has no normalisation statistics for '{key}'. "
                f"It has them for: {', '.join(sorted(known)) or 'nothing'}."
            )


def _describe(
    module: LeRobotModule, device: torch.device
) -> tuple[dict[str, Any], dict[str, Port]]:
    """The spec and the inputs. Which state key or camera feeds each depends on the environment."""
    settings, statistics = module.policy.config, _statistics(module.before)
    diffusion, reads_text = settings.type == "diffusion", settings.type not in _WITHOUT_LANGUAGE
    history = settings.n_obs_steps if diffusion else None
    leading = (None, history) if diffusion else (None,)
    renames = (getattr(step, "rename_map", {}) for step in module.before.steps)
    original = {new: old for each in renames for old, new in each.items()}
    inputs: dict[str, Any] = {}
    ports, zeros = {}, {}
    for key, feature in _fed_features(settings).items():
        name, shape = original.get(key, key), tuple(feature.shape)
        inputs[name] = {"history": history}
        if key in settings.image_features:
            inputs[name]["size"] = shape[:0:-1]
            # lerobot-eval feeds frames of any size.
            ports[name] = Port((*leading, shape[0], None, None), "float32", required=not reads_text)
        else:
            # A fine-tuned policy declares its base's state, and only its statistics are its own.
            measured = (tuple(each.shape) for each in statistics.get(key, {}).values())
            if hasattr(settings, "max_state_dim"):
                shape = next((each for each in measured if each not in ((), (1,))), shape)
            ports[name] = Port((*leading, *shape), "float32")
        zeros[name] = torch.zeros(1, *shape, device=device)
    if reads_text:
        inputs["task"], ports["task"] = {"instruction": True}, Port((None,), "object")
    spec: dict[str, Any] = {"call": "dict", "inputs": inputs}
    if isinstance(module.chunks, str):
        return spec | {"horizon": 1, "action_steps": 1, "stateful": True}, ports
    if diffusion:
        noise = (settings.horizon, *settings.action_feature.shape)
    else:
        noise = _noise_shape(module, zeros | {"task": ["wait"]}, module.chunks.horizon)
    if noise:
        inputs["noise"], ports["noise"] = {"noise": noise}, Port((None, *noise), "float32")
    decay = getattr(settings, "temporal_ensemble_coeff", None)
    return spec | module.chunks._asdict() | {"ensemble_decay": decay}, ports


class _Drawn(BaseException):
    """Carries the shape of a draw out of a policy, past any handler of its own."""


class _StopAtFirstDraw(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.normal, torch.randn, torch.randn_like):
            raise _Drawn(*result.shape)
        return result


def _noise_shape(module: LeRobotModule, inputs: dict[str, Any], horizon: int) -> tuple[int, ...]:
    """The [rows, values] of the noise that a policy accepts, or () if that is unknown.

    Each type pads it in its own way and none declares it, so a call is run up to its first draw.
    """
    if "noise" not in inspect.signature(module.policy.predict_action_chunk).parameters:
        return ()
    drawn: tuple[int, ...] = ()
    try:
        # A real fault shows again on the first observation, where it is reported.
        with (
            suppress(Exception),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            _StopAtFirstDraw(),
        ):
            module(inputs)
    except _Drawn as first:
        drawn = first.args
    module.reset()
    return drawn[1:] if len(drawn) == 3 and drawn[0] == 1 and drawn[1] >= horizon else ()


def _usual_inputs(
    ports: Mapping[str, Port], settings: Any, trained_on: TrainingEnv | None, env: EnvSpec
) -> Inputs:
    """The state key or camera that each of LeRobot's feature names stands for."""
    renamed: dict[str, str] = {}
    if "image2" in env.cameras and "robot0_eef_pos" in env.state:
        _check_suits_libero(settings, trained_on)
        if trained_on and trained_on.type == "libero":
            renamed = trained_on.libero_cameras
            if trained_on.fps not in (None, env.control_hz):
                log.warning(
                    "train_config.json has env.fps %g, and LIBERO runs at %g Hz here. If the "
                    "policy acted at another rate in training, its score will be off.",
                    *(trained_on.fps, env.control_hz),
                )
    inputs: Inputs = {}
    for name in ports:
        feature = name.removeprefix("observation.")
        if feature == "state":
            only = vector_keys(env) if len(vector_keys(env)) == 1 else [_STATE_KEYS[0]]
            inputs[name] = {"state": next((k for k in _STATE_KEYS if k in env.state), only)}
        elif feature.startswith("image"):
            camera = feature.partition(".")[2]
            camera = renamed.get(camera, camera)
            observed = f"pixels.{camera}".removesuffix(".")
            inputs[name] = {"camera": observed if observed in env.cameras else camera or observed}
        elif name not in ("noise", "task"):
            inputs[name] = {"state": feature}
    return inputs


def _check_suits_libero(settings: Any, trained_on: TrainingEnv | None) -> None:
    """Refuse a policy whose state or actions mean something else than they do in our LIBERO."""
    from lerobot.envs.factory import make_env_config, make_env_pre_post_processors

    if trained_on and trained_on.control_mode != "relative":
        raise ConfigError(
            f"The policy was trained with control_mode '{trained_on.control_mode}', and roboeval's "
            "LIBERO takes only relative actions. Evaluate it with lerobot-eval."
        )
    pipelines = make_env_pre_post_processors(make_env_config("libero"), settings)
    if steps := [type(step).__name__ for each in pipelines for step in each.steps]:
        raise ConfigError(
            f"On LIBERO, LeRobot gives {settings.type} the processors {', '.join(steps)}, which "
            "roboeval doesn't run. Evaluate it with lerobot-eval, or wrap it in a Python policy."
        )
