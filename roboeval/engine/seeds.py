"""The streams of randomness that an episode's seed gives rise to."""

from __future__ import annotations

import random
from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """The numbers are part of every stored result, so they never change."""

    POLICY = 1
    GLOBALS = 2
    INPUT_NOISE = 3
    SAMPLING = 4
    PERTURBATION = 5


def derived_seed(seed: int, stream: Stream) -> int:
    """Independent of `default_rng(seed)`, which the environment may be using."""
    return int(np.random.SeedSequence(seed, spawn_key=(stream,)).generate_state(1)[0] >> 1)


def seed_globals(seed: int) -> None:
    """Code that draws from `random` or `np.random` must not depend on the episode before."""
    derived = derived_seed(seed, Stream.GLOBALS)
    random.seed(derived)
    np.random.seed(derived)
