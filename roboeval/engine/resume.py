"""Taking a run up again: the same checkpoint, the same config, the episodes that it lacks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from roboeval.config.base import validated
from roboeval.config.layers import Layer, merged
from roboeval.config.rollout import RolloutConfig
from roboeval.errors import ConfigError, RunFolderError
from roboeval.store import layout
from roboeval.store.episode import Episode
from roboeval.store.manifest import Manifest, read_manifest

HOW_NOT_WHAT = ("workers", "ray", "gpus_per_worker", "episode_timeout", "trust_checkpoint")
_MAY_CHANGE = ("ckpt", "episodes", "resume", "out", *HOW_NOT_WHAT)


def with_stored_config(asked: Layer, say: Callable[..., None]) -> Layer:
    folder = Path(asked["resume"])
    if not (folder / layout.MANIFEST).is_file():
        raise RunFolderError(f"{folder} has no {layout.MANIFEST}, so there is no run to resume.")
    if asked.get("out") and Path(asked["out"]).absolute() != folder.absolute():
        raise ConfigError("--resume writes into the run's own folder. Drop --out.")
    stored = read_manifest(folder).config
    if not (stored["ckpt"] or asked.get("ckpt")):
        raise ConfigError(f"{folder} is the run of a live policy, which can't be resumed.")
    code = (stored["env"], stored["policy"]["factory"])
    say("resuming, which loads %s", ", ".join(filter(None, (stored["ckpt"], *code))))
    # A cluster is joined only when it is named on this command line.
    left_behind = {"ray": None, "gpus_per_worker": 0, "workers": None} if stored["ray"] else {}
    if asked.get("latency_ms") == "measured":
        asked = asked | {"latency_ms": stored["latency_ms"]}
    return merged(stored, left_behind, asked)


def check_same_run(before: Manifest, now: Manifest) -> list[str]:
    """Refuse what would change results, and return warnings about what might."""
    stored = validated(RolloutConfig, before.config, layout.MANIFEST).model_dump(mode="json")
    changed = [
        f"{key} was {stored[key]}" if key != "policy" else "the policy's spec"
        for key, value in now.config.items()
        if key not in _MAY_CHANGE and _plain(value) != _plain(stored[key])
    ]
    hashes = [
        (each.checkpoint.sha256, sorted(each.checkpoint.companions.values()))
        for each in (before, now)
    ]
    if hashes[0] != hashes[1] or (
        not now.checkpoint.sha256 and stored["ckpt"] != now.config["ckpt"]
    ):
        changed.append("the checkpoint")
    old, new = before.provenance, now.provenance
    changed += ["the MuJoCo model or version"] * (old.model_hash != new.model_hash)
    changed += [
        f"the code of {k}" for k, v in new.code_sha256.items() if old.code_sha256.get(k) != v
    ]
    if changed:
        raise ConfigError(
            f"This would no longer be the same run. What differs: {'; '.join(changed)}. "
            "Undo that, or start a new run."
        )
    if now.config["episodes"] < stored["episodes"]:
        raise ConfigError(f"The run has {stored['episodes']} episodes, and can only be extended.")
    others = ("cpu", "device", "gl_renderer", "packages", "beside_loop")
    moved = [name for name in others if getattr(old, name) != getattr(new, name)]
    return [f"It was resumed with another {', '.join(moved)}."] if moved else []


def _plain(value: Any) -> Any:
    """Without the one part of a spec that repeats a key of the config."""
    return value | {"env": None} if isinstance(value, dict) and "inputs" in value else value


def remaining(
    folder: Path, config: RolloutConfig, episodes: Sequence[Episode], replayed: bool
) -> tuple[list[int], list[int]]:
    """The episodes to run, and the others to film. What is unfinished is cleared away."""

    def unfilmed(episode: Episode) -> bool:
        inside = folder / layout.episode_name(episode.index)
        there = ((inside / layout.video_name(camera)).is_file() for camera in config.filmed)
        return bool(episode.num_steps) and not all(there)

    # Without snapshots, the only way to a lost video is to run its episode again.
    settled = [
        e
        for e in episodes
        if e.status not in ("error", "timeout") and (replayed or not unfilmed(e))
    ]
    indices = sorted(set(range(config.episodes)) - {episode.index for episode in settled})
    for partial in [*folder.glob(".*.partial"), *folder.glob("ep*/.*.partial")]:
        partial.unlink(missing_ok=True)
    for index in indices:
        layout.remove_episode(folder, index)
    return indices, [episode.index for episode in settled if unfilmed(episode)]
