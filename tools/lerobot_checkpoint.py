"""LeRobot checkpoints for ALOHA with random weights, made with LeRobot's own API."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors

IMAGE = "observation.images.top"
ARM_POSE = [0, -0.96, 1.16, 0, -0.3, 0, 0.1]


def save_checkpoint(
    folder: Path,
    kind: str,
    size: tuple[int, int],
    target: Sequence[float] | None = None,
    **settings: Any,
) -> Path:
    """Its actions wander about the start pose, or keep close to `target`, 14 joint positions."""
    torch.manual_seed(0)
    config = make_policy_config(
        kind,
        input_features={
            "observation.state": PolicyFeature(FeatureType.STATE, (14,)),
            IMAGE: PolicyFeature(FeatureType.VISUAL, (3, size[1], size[0])),
        },
        output_features={"action": PolicyFeature(FeatureType.ACTION, (14,))},
        pretrained_backbone_weights=None,
        device="cpu",
        **settings,
    )
    pose, spread = torch.tensor(ARM_POSE * 2), torch.linspace(0.05, 0.15, 14)
    joints = {"mean": pose, "std": spread, "min": pose - spread, "max": pose + spread}
    pixels = {"mean": torch.full((3, 1, 1), 0.4), "std": torch.full((3, 1, 1), 0.25)}
    statistics = {"observation.state": joints, "action": joints, IMAGE: pixels}
    if target is not None:
        statistics["action"] = joints | {"mean": torch.tensor(target), "std": spread / 100}
    for part in (
        get_policy_class(kind)(config),
        *make_pre_post_processors(config, dataset_stats=statistics),
    ):
        part.save_pretrained(folder)
    return folder
