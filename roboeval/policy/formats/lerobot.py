"""LeRobot's ACT and diffusion checkpoints, with their own processors."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roboeval.config.env import EnvSpec
from roboeval.config.rollout import RolloutConfig
from roboeval.errors import CheckpointError, RoboevalError, first_line
from roboeval.policy.base import Inputs, Model, PolicyFormat, Port
from roboeval.policy.fit import vector_keys
from roboeval.policy.spec import BUILD_KEYS, OPT_IN, resolve_spec, without_unused

if TYPE_CHECKING:
    import torch

    from roboeval.policy.checkpoint import Checkpoint

_STATE_KEYS = ("agent_pos", "observation.state", "state", "qpos")
_PROCESSORS = ("policy_preprocessor.json", "policy_postprocessor.json")
_KINDS = ("act", "diffusion")


class LeRobotFormat(PolicyFormat):
    """A `pretrained_model` folder, known by its `model.safetensors`."""

    backend = "torch"
    suffixes = (".safetensors",)
    named_by_folder = True

    def recognises(self, path: Path, head: bytes) -> bool:
        settings = path.with_name("config.json")
        named = path.name == "model.safetensors" and settings.is_file()
        return named and b'"input_features"' in settings.read_bytes()

    def companions(self, path: Path) -> list[Path]:
        patterns = ("config.json", "policy_p*processor*")
        return [file for pattern in patterns for file in sorted(path.parent.glob(pattern))]

    def missing_from(self, folder: Path) -> str | None:
        if os.path.isfile(folder / "config.json"):
            return f"{folder} has a config.json but no model.safetensors."
        return None

    def load(self, checkpoint: Checkpoint, config: RolloutConfig) -> Model:
        return _load(checkpoint, config)


def _load(checkpoint: Checkpoint, config: RolloutConfig) -> Model:
    from roboeval.policy.formats.torch_model import TorchModel, choose_device

    folder, device = checkpoint.path.parent, choose_device(config.device)
    _check_files(folder, config.trust_checkpoint)
    try:
        from lerobot.configs.policies import PreTrainedConfig
        from lerobot.policies.factory import get_policy_class, make_pre_post_processors
    except ImportError as error:
        raise CheckpointError(
            f"{folder} is a LeRobot checkpoint, which needs Python 3.12 and roboeval's "
            f'"lerobot" extra ({first_line(error)}).'
        ) from None
    trust = {"trust_remote_code": config.trust_checkpoint}
    try:
        settings = PreTrainedConfig.from_pretrained(folder, **trust)
        # The backbone's weights are in the checkpoint, so there is nothing to download.
        settings.device, settings.pretrained_backbone_weights = str(device), None
        policy = get_policy_class(settings.type).from_pretrained(
            folder, config=settings, strict=True
        )
        on_device = {"device_processor": {"device": str(device)}}
        before, after = make_pre_post_processors(
            settings, folder, preprocessor_overrides=on_device, **trust
        )
    except RoboevalError:
        raise
    except Exception as error:  # LeRobot and its parsers share no error type.
        raise CheckpointError(
            f"LeRobot can't load {folder}: {' '.join(str(error).split())[:400]}"
        ) from None
    _check_statistics(settings, settings.input_features, before, folder)
    _check_statistics(settings, settings.output_features, after, folder)
    own, ports = _describe(settings, before)
    spec = resolve_spec(own | _trained_on(folder), config, checkpoint.path)
    spec = without_unused(spec, BUILD_KEYS, "a LeRobot checkpoint", config)
    module, usual = _as_module(policy, before, after), functools.partial(_usual_inputs, ports)
    return TorchModel(module, spec, device, config.threads, ports, usual, format="LeRobot")


def _as_module(policy: Any, before: Any, after: Any) -> torch.nn.Module:
    """A module from raw observations to a whole chunk. The policy's action queue is never used."""
    import torch

    class LeRobotModule(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.policy, self._before, self._after = policy, before, after

        def forward(self, inputs: dict[str, torch.Tensor]) -> Any:
            noise = {"noise": inputs.pop("noise")} if "noise" in inputs else {}
            return self._after(self.policy.predict_action_chunk(self._before(inputs), **noise))

        def reset(self) -> None:
            for part in (self.policy, self._before, self._after):
                part.reset()

    return LeRobotModule()


def _usual_inputs(ports: Mapping[str, Port], env: EnvSpec) -> Inputs:
    """The state key or camera that each of LeRobot's feature names stands for."""
    inputs: Inputs = {}
    for name in ports:
        feature = name.removeprefix("observation.")
        if feature == "state":
            only = vector_keys(env) if len(vector_keys(env)) == 1 else [_STATE_KEYS[0]]
            inputs[name] = {"state": next((k for k in _STATE_KEYS if k in env.state), only)}
        elif feature.startswith("image"):
            camera = feature.partition(".")[2]
            observed = f"pixels.{camera}".removesuffix(".")
            inputs[name] = {"camera": observed if observed in env.cameras else camera or observed}
        elif name != "noise":
            inputs[name] = {"state": feature}
    return inputs


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Can't read {path}: {first_line(error)}") from None


def _check_files(folder: Path, trusted: bool) -> None:
    kind = _read(folder / "config.json").get("type")
    if kind not in _KINDS:
        raise CheckpointError(
            f"{folder} is a LeRobot '{kind}' policy, and only {' and '.join(_KINDS)} run as they "
            "are. Wrap it in a Python policy, or serve it remotely."
        )
    for name in _PROCESSORS:
        if not (folder / name).is_file():
            raise CheckpointError(
                f"{folder} has no {name}. An older checkpoint gets one from "
                "`python -m lerobot.processor.migrate_policy_normalization`."
            )
        code = [step["class"] for step in _read(folder / name).get("steps", ()) if "class" in step]
        if code and not trusted:
            raise CheckpointError(f"{folder / name} names code to import: {code[0]}. {OPT_IN}")


def _check_statistics(settings: Any, features: dict[str, Any], pipeline: Any, folder: Path) -> None:
    """LeRobot passes a feature on unnormalised if it has no statistics."""
    known = {key for step in pipeline.steps for key in getattr(step, "_tensor_stats", ())}
    for key, feature in features.items():
        mode = settings.normalization_mapping.get(feature.type.value, "IDENTITY")
        if mode != "IDENTITY" and key not in known:
            raise CheckpointError(
                f"{folder} has no normalisation statistics for '{key}'. "
                f"It has them for: {', '.join(sorted(known)) or 'nothing'}."
            )


def _describe(settings: Any, preprocessor: Any) -> tuple[dict[str, Any], dict[str, Port]]:
    """The spec and the inputs. Which state key or camera feeds each depends on the environment."""
    diffusion = settings.type == "diffusion"
    history = settings.n_obs_steps if diffusion else None
    renames = (getattr(step, "rename_map", {}) for step in preprocessor.steps)
    original = {new: old for each in renames for old, new in each.items()}
    inputs: dict[str, Any] = {}
    ports = {}
    for key, feature in settings.input_features.items():
        name = original.get(key, key)
        inputs[name] = {"history": history}
        shape = feature.shape
        if key in settings.image_features:
            inputs[name]["size"] = shape[:0:-1]
            shape = (shape[0], None, None)  # lerobot-eval feeds frames of any size.
        leading = (None, history) if diffusion else (None,)
        ports[name] = Port((*leading, *shape), "float32")
    if diffusion:
        inputs["noise"] = {"noise": (settings.horizon, *settings.action_feature.shape)}
        ports["noise"] = Port((None, *inputs["noise"]["noise"]), "float32")
    spec = {
        "call": "dict",
        "inputs": inputs,
        "horizon": settings.n_action_steps if diffusion else settings.chunk_size,
        "action_steps": settings.n_action_steps,
        "ensemble_decay": getattr(settings, "temporal_ensemble_coeff", None),
    }
    return spec, ports


def _trained_on(folder: Path) -> dict[str, Any]:
    file = folder / "train_config.json"
    env = (_read(file).get("env") if file.is_file() else None) or {}
    if env.get("type") not in ("aloha", "pusht") or not env.get("task"):
        return {}
    return {"env": f"gym_{env['type']}/{env['task']}", "control_hz": env.get("fps")}
