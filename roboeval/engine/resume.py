"""Taking a run up again: the same checkpoint, the same config, the episodes that it lacks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from roboeval.config.base import validated
from roboeval.config.layers import Layer, merged
from roboeval.config.rollout import RolloutConfig
from roboeval.engine.jobs import Plan
from roboeval.engine.relocation import stored_config
from roboeval.errors import ConfigError, RunFolderError
from roboeval.store import layout
from roboeval.store.episode import UNSETTLED, Episode
from roboeval.store.manifest import Manifest, read_manifest
from roboeval.user_code import names_a_file

HOW_NOT_WHAT = ("workers", "ray", "gpus_per_worker", "episode_timeout", "trust_checkpoint")
_MAY_CHANGE = ("ckpt", "episodes", "resume", "out", *HOW_NOT_WHAT)
_SURROUNDINGS = ("cpu", "device", "gl_renderer", "packages", "beside_loop")


def with_stored_config(asked: Layer, say: Callable[..., None]) -> Layer:
    folder = Path(asked["resume"])
    if not (folder / layout.MANIFEST).is_file():
        raise RunFolderError(f"{folder} has no {layout.MANIFEST}, so there is no run to resume.")
    if asked.get("out") and Path(asked["out"]).absolute() != folder.absolute():
        raise ConfigError("--resume writes into the run's own folder. Drop --out.")
    stored = stored_config(read_manifest(folder), folder)
    if not (stored["ckpt"] or asked.get("ckpt")):
        raise ConfigError(f"{folder} is the run of a live policy, which can't be resumed.")
    # A cluster is joined only when it is named on this command line.
    left_behind = {"ray": None, "gpus_per_worker": 0, "workers": None} if stored["ray"] else {}
    if asked.get("latency_ms") == "measured":
        asked = asked | {"latency_ms": stored["latency_ms"]}
    config = merged(stored, left_behind, asked)
    code = (config["ckpt"], config["env"], config["policy"]["factory"])
    say("resuming, which loads %s", ", ".join(filter(None, code)))
    return config


def check_same_run(before: Manifest, now: Manifest) -> list[str]:
    """Refuse what would change results, and return warnings about what might."""
    if changed := [*_changed_options(before, now), *_changed_files(before, now)]:
        raise ConfigError(
            f"This would no longer be the same run. What differs: {'; '.join(changed)}. "
            "Undo that, or start a new run."
        )
    if now.config["episodes"] < (planned := before.config["episodes"]):
        raise ConfigError(f"The run has {planned} episodes, and can only be extended.")
    old, new = before.provenance, now.provenance
    moved = [name for name in _SURROUNDINGS if getattr(old, name) != getattr(new, name)]
    return [f"It was resumed with another {', '.join(moved)}."] if moved else []


def _changed_options(before: Manifest, now: Manifest) -> Iterator[str]:
    # Validating gives the keys that an older release didn't store their defaults.
    stored = validated(RolloutConfig, before.config, layout.MANIFEST).model_dump(mode="json")
    if stored["control_hz"] is None:
        # The first release guessed the rate, on which only a run under latency depends.
        stored["control_hz"] = before.control_hz if stored["latency_ms"] else now.control_hz
    for key, value in now.config.items():
        if key not in _MAY_CHANGE and _essence(key, value) != _essence(key, stored[key]):
            yield "the policy's spec" if key == "policy" else f"{key} was {stored[key]}"


def _changed_files(before: Manifest, now: Manifest) -> Iterator[str]:
    if _checkpoint_identity(before) != _checkpoint_identity(now):
        yield "the checkpoint"
    old, new = before.provenance, now.provenance
    if old.model_hash != new.model_hash:
        yield "the MuJoCo model or version"
    for key in old.code_sha256 | new.code_sha256:
        if old.code_sha256.get(key) != new.code_sha256.get(key):
            named = key.removesuffix(".imports")
            yield f"the code of {key}" if key == named else f"a module that {named} imports"


def _checkpoint_identity(manifest: Manifest) -> object:
    """A file may move. A server has only its address."""
    record = manifest.checkpoint
    return record.sha256 or manifest.config["ckpt"], sorted(record.companions.values())


def _essence(key: str, value: Any) -> Any:
    """Code may move, since its hash is compared. A spec's `env` only repeats the config's."""
    if key == "policy":
        return value | {"env": None, "factory": _essence("factory", value["factory"])}
    is_code = key in ("env", "factory") and value and names_a_file(value)
    return Path(value).name if is_code else value


def remaining(plan: Plan, episodes: Sequence[Episode]) -> tuple[list[int], list[int]]:
    """The episodes to run, and the others to film. What is unfinished is cleared away."""
    folder, config = plan.folder, plan.config

    def unfilmed(episode: Episode) -> bool:
        inside = folder / layout.episode_name(episode.index)
        there = ((inside / layout.video_name(camera)).is_file() for camera in config.filmed)
        return bool(episode.num_steps) and not all(there)

    settled = [episode for episode in episodes if episode.status not in UNSETTLED]
    if not plan.replayable:  # The only way to a lost video is to run its episode again.
        settled = [episode for episode in settled if not unfilmed(episode)]
    indices = sorted(set(range(config.episodes)) - {episode.index for episode in settled})
    for partial in [*folder.glob(".*.partial"), *folder.glob("ep*/.*.partial")]:
        partial.unlink(missing_ok=True)
    for index in indices:
        layout.remove_episode(folder, index)
    return indices, [episode.index for episode in settled if unfilmed(episode)]
