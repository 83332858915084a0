"""The units of work that a run is made of."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from roboeval.config.env_spec import EnvSpec
from roboeval.config.rollout import RolloutConfig

Kind = Literal["episodes", "video"]


@dataclass(frozen=True)
class Plan:
    """All that another process needs to know of a run."""

    source: object
    """A Checkpoint or a Server. A live object only where everything runs in the caller."""
    sha256: str | None
    code: dict[Path, str | None]
    """The hash of each of the user's Python files, when the run began."""
    config: RolloutConfig
    folder: Path
    env: EnvSpec
    gives_success: bool
    replayable: bool


@dataclass(frozen=True)
class Job:
    kind: Kind
    indices: tuple[int, ...]
    """Several episodes where they share a batch, else one."""
    attempt: int = 1
