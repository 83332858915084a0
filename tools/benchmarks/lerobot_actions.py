"""The real `lerobot-eval`, with each action that it takes saved to actions.npy in a folder."""

import sys
from pathlib import Path

import numpy as np
from gym_aloha.env import AlohaEnv
from lerobot.scripts.lerobot_eval import main

taken, step = [], AlohaEnv.step


def noting(self: AlohaEnv, action: np.ndarray) -> tuple:
    taken.append(action.copy())
    return step(self, action)


if __name__ == "__main__":
    folder = Path(sys.argv.pop(1))
    AlohaEnv.step = noting
    main()
    np.save(folder / "actions.npy", taken)
