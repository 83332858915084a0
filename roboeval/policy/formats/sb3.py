"""Stable-Baselines3's zips, with their VecNormalize statistics and rl-zoo's wrappers.

SB3's own policy class is the model. What the wrappers did to an observation becomes the spec, in
the zoo's order: the time feature, then normalisation, then the stack of frames.
"""

from __future__ import annotations

import base64
import functools
import io
import json
import logging
import os
import pickle
import pickletools
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from roboeval.config.env import EnvSpec
from roboeval.config.rollout import RolloutConfig
from roboeval.errors import CheckpointError, NotLoadedError, RoboevalError, first_line, listed
from roboeval.policy.base import Inputs, Model, PolicyFormat, Port
from roboeval.policy.fit import vector_keys
from roboeval.policy.formats.training_config import (
    action_spec,
    asks_for_samples,
    read_training_config,
    users_settings,
)
from roboeval.policy.spec import OPT_IN, resolve_spec, without_unused

if TYPE_CHECKING:
    import torch

    from roboeval.policy.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_NAME = "Stable-Baselines3"
_WHOLE = "observation"
"""The input of a policy whose observation is one array, and the key that gets the time feature."""
_STATES = ("lstm_hidden", "lstm_cell")
_SETTINGS = ("normalize", "frame_stack", "env_wrapper", "vec_env_wrapper")
_STEP = re.compile(r"_\d+_steps$")


class Sb3Format(PolicyFormat):
    """The zip that `model.save` writes."""

    backend = "torch"
    suffixes = (".zip",)
    gives_way = True

    def recognises(self, path: Path, head: bytes) -> bool:
        if not head.startswith(b"PK"):
            return False
        try:
            with zipfile.ZipFile(path) as archive:
                return {"data", "policy.pth"} <= set(archive.namelist())
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            return False

    def companions(self, path: Path) -> list[Path]:
        configs = [
            each / name for each in _zoo_folders(path) for name in ("config.yml", "args.yml")
        ]
        return [*_statistics_files(path), *filter(Path.is_file, configs)]

    def may_carry_spec(self, path: Path) -> bool:
        return False

    def load(self, checkpoint: Checkpoint, config: RolloutConfig) -> Model:
        return _load(checkpoint.path, config)


def _zoo_folders(path: Path) -> list[Path]:
    """The folders that may hold rl-zoo's config for a zip. More than one is an error."""

    def has_config(folder: Path) -> bool:
        config = folder / "config.yml"
        return os.path.isfile(config) and (
            b"n_timesteps" in config.read_bytes() or os.path.isfile(folder / "args.yml")
        )

    for folder in (path.with_suffix(""), path.parent):  # As trained, and as on a model hub.
        if has_config(folder):
            return [folder]
    # A subfolder with zips of its own is another run.
    inside = sorted(each for each in path.parent.iterdir() if has_config(each))
    return [each for each in inside if not any(each.glob("*.zip"))]


def _saved_normalisers(folder: Path) -> list[Path]:
    """The pickled VecNormalize objects in a folder, known by content, as their names are free."""
    found = []
    for path in sorted(filter(Path.is_file, folder.glob("*.pkl"))):
        with path.open("rb") as file:
            if b"VecNormalize" in file.read(200):
                found.append(path)
    return found


def _words(path: PurePath) -> list[str]:
    """The words of a name, which a zip shares with the statistics that are named after it."""
    return re.findall(r"[^\W_]+", re.sub(r"vec_?norm(ali[sz]e)?", "_", path.stem.lower()))


def _statistics_files(path: Path) -> list[Path]:
    """The files that may be a zip's VecNormalize. More than one is an error."""
    beside = _saved_normalisers(path.parent)
    if own := [each for each in beside if _words(each) == _words(path)]:
        return own
    subfolders = [each for each in _zoo_folders(path) if each != path.parent]
    subfolders = subfolders or [path.with_suffix("")]  # The statistics may be all that was copied.
    if in_zoo := [file for each in subfolders for file in _saved_normalisers(each)]:
        return in_zoo
    taken = [_words(each) for each in path.parent.glob("*.zip")]
    return [each for each in beside if _words(each) not in taken and not _STEP.search(each.stem)]


def owners_of_statistics(path: PurePath, files: Collection[PurePath]) -> list[PurePath]:
    """The zips that must lie beside this one, or their statistics could be taken for its own."""
    beside = [each for each in files if each.parent == path.parent and path.suffix == ".zip"]
    named = [_words(each) for each in beside if each.suffix == ".pkl"]
    zips = [each for each in beside if each.suffix == ".zip" and not _STEP.search(each.stem)]
    return [] if _words(path) in named else [each for each in zips if _words(each) in named]


def _at_most_one(found: list[Path], what: str, path: Path) -> Path | None:
    if len(found) > 1:
        raise CheckpointError(
            f"Any of {listed(each.name for each in found)} could be the {what} of {path}. Name "
            f"the right one after the zip ({path.stem}), or move the others away."
        )
    return found[0] if found else None


class _Wrappers(NamedTuple):
    """What stood between the environment and the policy in training.

    Args:
        time_feature: The arguments of TimeFeatureWrapper, if it was used.
        statistics: The file of the VecNormalize.
        frames: How many observations were stacked.
    """

    time_feature: Mapping[str, Any] | None
    statistics: Path | None
    frames: int

    def described(self, folder: Path) -> list[str]:
        """Each one in words, with files named from the zip's folder."""
        lines = [] if self.time_feature is None else ["TimeFeatureWrapper"]
        if self.statistics:
            lines.append(f"VecNormalize from {self.statistics.relative_to(folder)}, frozen")
        else:
            lines.append("no VecNormalize")
        if self.frames > 1:
            lines.append(f"a stack of {self.frames} frames")
        return lines


def _wrappers(path: Path, data: Mapping[str, Any], config: RolloutConfig) -> _Wrappers:
    settings: dict[str, Any] = {}
    if zoo := _at_most_one(_zoo_folders(path), "rl-zoo folder", path):
        settings = read_training_config(zoo / "config.yml")
        _check_env_kwargs(zoo, settings, config)
    given = users_settings(config, _SETTINGS)
    settings |= given
    time_feature = None
    for key in ("env_wrapper", "vec_env_wrapper"):
        entries = settings.get(key) or []
        for entry in entries if isinstance(entries, list) else [entries]:
            name, arguments = next(iter(entry.items())) if isinstance(entry, dict) else (entry, {})
            is_time = re.fullmatch(r"(sb3_contrib|rl_zoo3|utils)\..*\.TimeFeatureWrapper", name)
            if not is_time or time_feature is not None:
                raise CheckpointError(
                    f"{path} was trained with the {key} {name}, which roboeval can't apply. Give "
                    f"--env a function that returns the wrapped environment, and set "
                    f"policy.factory_kwargs.{key} to []."
                )
            time_feature = dict(arguments or {})
            if "'gym." in data["observation_space"][":type:"]:
                time_feature["dtype"] = "float64"  # Gym declared MuJoCo's float64 as float32.
    frames = settings.get("frame_stack") or 1
    if not isinstance(frames, int) or frames < 1:
        raise CheckpointError(f"frame_stack must be a number of frames, not {frames!r}.")
    if given.get("normalize") is False:
        return _Wrappers(time_feature, None, frames)
    return _Wrappers(time_feature, _statistics(path, data, settings.get("normalize")), frames)


def _check_env_kwargs(zoo: Path, settings: Mapping[str, Any], config: RolloutConfig) -> None:
    arguments = read_training_config(zoo / "args.yml") if (zoo / "args.yml").is_file() else {}
    trained = arguments.get("env_kwargs") or settings.get("env_kwargs") or {}
    if other := {key: v for key, v in trained.items() if config.env_kwargs.get(key) != v}:
        log.warning("The policy was trained with the env_kwargs %s, and this run isn't.", other)


def _statistics(path: Path, data: Mapping[str, Any], zoo_normalises: Any) -> Path | None:
    """A zip's VecNormalize file, or an error if there is a sign that one is missing."""
    # Only under a VecNormalize does an on-policy algorithm keep this. The others always do.
    kept_original = data.get("_last_original_obs") is not None
    if data.get("_last_obs") is not None and not kept_original and not zoo_normalises:
        if unused := _statistics_files(path):
            log.warning("%s was trained without VecNormalize, so %s isn't used.", path, unused[0])
        return None
    if file := _at_most_one(_statistics_files(path), "VecNormalize", path):
        if _STEP.search(path.stem) and _words(file) != _words(path):
            log.warning("%s has no VecNormalize of its own step, so it gets %s.", path.name, file)
        return file
    if zoo_normalises:
        sign = "Its config.yml says `normalize`"
    elif kept_original and ("gae_lambda" in data or _was_rounded(data)):
        sign = "It was trained with VecNormalize"
    elif _saved_normalisers(path.parent):
        sign = "Other checkpoints in its folder have a VecNormalize"
    else:
        return None
    raise CheckpointError(
        f"{path} has no statistics. {sign}, and without them its actions would be wrong. Put them "
        f"beside it as {path.stem}_vecnormalize.pkl. If its observations weren't normalised, set "
        "policy.factory_kwargs.normalize to false."
    )


def _was_rounded(data: Mapping[str, Any]) -> bool:
    """Whether the last observation was made float32, as VecNormalize does. It unpickles nothing."""

    def has_float32(key: str) -> bool:
        pickled = base64.b64decode((data.get(key) or {}).get(":serialized:", ""))
        return bool(pickled) and any(value == "f4" for _, value, _ in pickletools.genops(pickled))

    return has_float32("_last_obs") and not has_float32("_last_original_obs")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except RoboevalError:
        raise
    except Exception as error:  # A damaged file or a pickled class can raise nearly anything.
        reason = " ".join(str(error).split())[:400]
        raise CheckpointError(f"Can't load {path}: {type(error).__name__}: {reason}") from None


class _Unused:
    """Stands for a space's random generator, whose pickle other NumPy versions can't read."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


class _Unpickler(pickle.Unpickler):
    """Reads the spaces of Gym, which SB3 used before 2.0, as Gymnasium's. It can run any code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith(("numpy.random", "gym.utils.seeding")):
            return _Unused
        return super().find_class(re.sub(r"^gym\.spaces", "gymnasium.spaces", module), name)


def _unpickled(entry: Any) -> Any:
    """One value of a zip's `data`. The rest stay pickled: old schedules crash a newer Python."""
    if isinstance(entry, dict) and ":serialized:" in entry:
        return _Unpickler(io.BytesIO(base64.b64decode(entry[":serialized:"]))).load()
    return entry


def _load(path: Path, config: RolloutConfig) -> Model:
    import torch

    from roboeval.policy.formats.torch_model import TorchModel, choose_device, keeping_settings

    device, samples = choose_device(config.device), asks_for_samples(config)
    with _reading(path), zipfile.ZipFile(path) as archive:
        data = json.loads(archive.read("data"))
        weights = torch.load(io.BytesIO(archive.read("policy.pth")), "cpu", weights_only=True)
        wrappers = _wrappers(path, data, config)
        details: dict[str, Any] = {"format": _NAME, "applies": wrappers.described(path.parent)}
        if obstacle := _obstacle(path, config):
            raise NotLoadedError(obstacle, details | _stated(data, weights))
        with keeping_settings():
            policy = _build(data, weights, path)
        inputs, ports = _inputs(policy, wrappers, path)
    own: dict[str, Any] = {
        "call": "dict",
        "horizon": 1,
        "inputs": inputs,
        "action": action_spec(config),
    }
    if samples and data.get("use_sde"):  # Its noise is drawn at the reset, where no probe looks.
        own["stateful"] = True
    spec = resolve_spec(own, config, path)
    spec = without_unused(spec, ("factory", "weights", "method"), f"a {_NAME} zip", config)
    module = _as_module(policy, data, samples).to(device)
    usual = functools.partial(_usual_inputs, ports, wrappers, policy.observation_space)
    return TorchModel(module, spec, device, config, ports, usual, **details)


def _obstacle(path: Path, config: RolloutConfig) -> str | None:
    if not config.trust_checkpoint:
        return f"{path} is a {_NAME} zip, whose pickles can run any code. {OPT_IN}"
    try:
        import stable_baselines3  # noqa: F401
    except ImportError as error:
        return (
            f'{path} is a {_NAME} zip, which needs roboeval\'s "sb3" extra ({first_line(error)}).'
        )
    return None


def _stated(data: Mapping[str, Any], weights: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """What `inspect` can show without unpickling."""

    def shape(space: Mapping[str, Any]) -> str:
        axes = space.get("_shape", space.get("shape"))
        return "a dict" if axes is None else str(Port((None, *axes), space.get("dtype")))

    distinct = {each.data_ptr(): each.numel() for each in weights.values()}
    return {
        "parameters": sum(distinct.values()),
        "inputs": {_WHOLE: shape(data["observation_space"])},
        "outputs": {"actions": shape(data["action_space"])},
        "horizon": 1,
    }


def _build(data: Mapping[str, Any], weights: Mapping[str, torch.Tensor], path: Path) -> Any:
    """The policy alone. An algorithm's `load` would also make a replay buffer, and seed NumPy."""
    from stable_baselines3.common.policies import ActorCriticPolicy

    kind, observations, actions, arguments = (
        _unpickled(data[key])
        for key in ("policy_class", "observation_space", "action_space", "policy_kwargs")
    )
    if any(each.__name__.startswith("Maskable") for each in kind.__mro__):
        raise CheckpointError(f"{path} is a MaskablePPO policy. Wrap it in a Python policy.")
    for space in (observations, actions):
        space.seed(0)  # Their generators weren't unpickled, and a CNN is sized on a sample.
    arguments.pop("device", None)
    layers = arguments.get("net_arch")
    if layers and isinstance(layers, list) and isinstance(layers[0], dict):  # Before SB3 1.8.
        arguments["net_arch"] = layers[0]
    if issubclass(kind, ActorCriticPolicy):
        arguments["use_sde"] = data["use_sde"]
    policy = kind(observations, actions, lr_schedule=lambda _: 0.0, **arguments)
    # Before SB3 1.7, a shared extractor was saved under only one of its three names.
    shared = {f"{n}_{k}": v for k, v in weights.items() for n in ("pi", "vf")}
    wanted = policy.state_dict()
    policy.load_state_dict({k: v for k, v in shared.items() if k in wanted} | dict(weights))
    policy.set_training_mode(False)
    return policy


def _spaces(space: Any) -> dict[str, Any]:
    """The arrays of an observation, by the name of their input."""
    return dict(space) if isinstance(space, Mapping) else {_WHOLE: space}


def _inputs(policy: Any, wrappers: _Wrappers, path: Path) -> tuple[Inputs, dict[str, Port]]:
    """What is done to each input, and its port. Its source depends on the environment."""
    normalised = _normalisation(wrappers.statistics) if wrappers.statistics else {}
    spaces = _spaces(policy.observation_space)
    if not normalised.keys() <= spaces.keys():
        raise CheckpointError(f"{wrappers.statistics} is for other observations than {path}'s.")
    inputs: Inputs = {}
    ports = {}
    for name, space in spaces.items():
        inputs[name] = normalised.get(name, {})
        if (inputs[name] or wrappers.frames > 1) and len(space.shape) != 1:
            raise CheckpointError(
                f"{path} has VecNormalize or frame_stack on '{name}', of shape {list(space.shape)}."
                " roboeval applies those only to vectors. Wrap it in a Python policy."
            )
        if wrappers.frames > 1:
            inputs[name] |= {"history": wrappers.frames, "padding": "zeros", "flatten": True}
        is_index = space.dtype.kind in "iu" and name not in normalised
        whole = "uint8" if space.dtype == np.uint8 else "int64"
        ports[name] = Port((None, *map(int, space.shape)), whole if is_index else "float32")
    if hasattr(policy, "lstm_hidden_state_shape"):
        layers, _, width = policy.lstm_hidden_state_shape
        for name in _STATES:
            inputs[name] = {"previous_output": name, "shape": (layers, width), "batch_axis": 0}
            ports[name] = Port((None, layers, width), "float32")
    return inputs, ports


def _normalisation(path: Path) -> Inputs:
    with _reading(path), path.open("rb") as file:
        saved = vars(_Unpickler(file).load())
        if not saved["norm_obs"]:
            return {}
        moments, limit = saved["obs_rms"], float(saved["clip_obs"])
        by_name = moments if isinstance(moments, dict) else {_WHOLE: moments}
        return {
            name: {
                "normalize": {"mean": each.mean, "std": np.sqrt(each.var + saved["epsilon"])},
                "clip": (-limit, limit) if np.isfinite(limit) else None,
            }
            for name, each in by_name.items()
        }


def _usual_inputs(
    ports: Mapping[str, Port], wrappers: _Wrappers, observations: Any, env: EnvSpec
) -> Inputs:
    """The state key or camera of each input, with the time feature joined to `observation`."""
    inputs: Inputs = {}
    for name, space in _spaces(observations).items():
        only = vector_keys(env)
        is_whole = name not in env.state and space is observations and len(only) == 1
        inputs[name] = {"state": only[0] if is_whole else name}
        if name in env.camera_sizes and ports[name].dtype == "uint8" and space.shape[:1] == (3,):
            inputs[name] = {"camera": name, "size": space.shape[:0:-1]}
        if name == _WHOLE and wrappers.time_feature is not None:
            limit = env.max_steps or wrappers.time_feature.get("max_steps", 1000)
            time_left = {"step_index": True, "scale": -1 / limit, "offset": 1}
            feature = {"constant": 1} if wrappers.time_feature.get("test_mode") else time_left
            dtype = wrappers.time_feature.get("dtype", space.dtype.name)
            # Normalising needs all of a float64's digits to give SB3's float32.
            parts = [inputs[name] | {"dtype": "float64"}, feature | {"dtype": dtype}]
            inputs[name] = {"join": parts}
    return inputs


def _as_module(policy: Any, data: Mapping[str, Any], samples: bool) -> torch.nn.Module:
    """SB3's `predict` on tensors, with a recurrent policy's state passed in and out."""
    import torch
    from gymnasium.spaces import Box

    space, is_dict = policy.action_space, isinstance(policy.observation_space, Mapping)
    exploration = data.get("exploration_rate") if samples else None  # DQN's epsilon.

    class Sb3Module(torch.nn.Module):
        low: torch.Tensor
        high: torch.Tensor

        def __init__(self) -> None:
            super().__init__()
            self.policy = policy
            if isinstance(space, Box):
                self.register_buffer("low", torch.tensor(space.low).flatten())
                self.register_buffer("high", torch.tensor(space.high).flatten())

        def forward(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            seen = {name: value for name, value in inputs.items() if name not in _STATES}
            observation, carried = seen if is_dict else seen[_WHOLE], {}
            if _STATES[0] in inputs:
                states = tuple(inputs[name].transpose(0, 1).contiguous() for name in _STATES)
                starts = states[0].new_zeros(states[0].shape[1])
                actions, states = self.policy._predict(observation, states, starts, not samples)
                carried = {n: s.transpose(0, 1) for n, s in zip(_STATES, states, strict=True)}
            else:
                actions = self.policy._predict(observation, deterministic=not samples)
            return {"actions": self._for_env(actions.reshape(actions.shape[0], -1)), **carried}

        def _for_env(self, actions: torch.Tensor) -> torch.Tensor:
            if exploration:
                explores = torch.rand(actions.shape, device=actions.device) < exploration
                return torch.where(explores, torch.randint_like(actions, int(space.n)), actions)
            if not isinstance(space, Box):
                return actions
            if self.policy.squash_output:
                return self.low + 0.5 * (actions + 1.0) * (self.high - self.low)
            return torch.clamp(actions.to(self.low.dtype), self.low, self.high)

        def reset(self) -> None:
            if data.get("use_sde"):
                self.policy.reset_noise()

    return Sb3Module()
