"""The two paths by which a benchmark sees that start-up is over, and that the work is done.

roboeval makes them by itself when it is given `--out run`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

BEGUN, DONE = Path("run/ep00"), Path("run/rollout_summary.json")


@contextmanager
def working() -> Iterator[None]:
    BEGUN.mkdir(parents=True)
    yield
    DONE.touch()
