"""Following a training run, and giving each checkpoint once it has been written."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from pathlib import Path

from roboeval.errors import CheckpointError, NoFactoryError, RunFailedError
from roboeval.messages import first_line
from roboeval.policy.checkpoint import Checkpoint
from roboeval.policy.lookup import checkpoints_under, one_format_each

log = logging.getLogger(__name__)

SETTLE_S = 3.0


def follow(
    folder: Path, backend: str | None, evaluate: Callable[[Checkpoint], None], idle_s: float | None
) -> None:
    """Until nothing has changed for `idle_s`. A file is complete once it rests, and loads."""
    log.info("watching %s", folder)
    before: dict[Checkpoint, object] = {}
    tried: dict[Checkpoint, object] = {}
    evaluated: dict[tuple[Path, str], Checkpoint] = {}
    last_change = time.monotonic()
    while idle_s is None or time.monotonic() - last_change < idle_s:
        now = {each: _signature(each) for each in checkpoints_under(folder)}
        resting = [each for each, state in now.items() if state and before.get(each) == state]
        due = [each for each in resting if tried.get(each) != now[each]]
        tried |= {each: now[each] for each in due}
        for checkpoint in one_format_each(due, backend):
            name = checkpoint.training_run, checkpoint.name
            if evaluated.get(name, checkpoint) == checkpoint and _attempt(evaluate, checkpoint):
                evaluated[name] = checkpoint  # Its export, if one follows, is the same checkpoint.
        if due or now != before:
            last_change = time.monotonic()
        before = now
        time.sleep(SETTLE_S)


def _signature(checkpoint: Checkpoint) -> object:
    try:
        files = (checkpoint.path, *checkpoint.companions)
        return [(state.st_size, state.st_mtime_ns) for state in map(Path.stat, files)]
    except OSError:  # Trainers delete their old checkpoints.
        return None


def _attempt(evaluate: Callable[[Checkpoint], None], checkpoint: Checkpoint) -> bool:
    try:
        evaluate(checkpoint)
    except NoFactoryError:
        raise
    except (CheckpointError, RunFailedError) as error:
        log.warning("%s It will be tried again if it changes.", first_line(error))
        return False
    return True
