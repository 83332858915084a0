"""A task that prints."""

import os
import sys
import time
from pathlib import Path

from tests.assets.tasks import Slider


class Talkative(Slider):
    """From seed 1 on, it waits for a file that says that its reader has gone."""

    def reset(self, seed):
        deadline = time.monotonic() + 60
        while seed and not Path("gone").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        print("resetting", flush=True)
        print("resetting", file=sys.stderr)
        os.write(2, b"as a C library would\n")
        return super().reset(seed)
