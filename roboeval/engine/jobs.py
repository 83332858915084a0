"""The units of work that a run is made of."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from roboeval.config.env import EnvSpec
from roboeval.config.rollout import RolloutConfig
from roboeval.engine.repeatability import Opening

Kind = Literal["episodes", "video", "check"]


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
    home: Path
    """The working folder to start from."""
    env: EnvSpec
    gives_success: bool
    replayable: bool


@dataclass(frozen=True)
class Job:
    kind: Kind
    indices: tuple[int, ...]
    """Several episodes where they share a batch, else one."""
    attempt: int = 1
    openings: Sequence[Opening] = ()
    """What a check steps through again."""
