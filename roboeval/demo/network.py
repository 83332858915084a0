"""The demo policy: a small CNN with spatial softmax, then an MLP that predicts a chunk."""

from __future__ import annotations

import torch
from torch import nn

HORIZON = 16
JOINTS = 14
IMAGE_SIZE = 96
_KEYPOINTS = 16


class DemoNetwork(nn.Module):
    """The demo policy's network. Its inputs and its output are normalised."""

    grid: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.heatmaps = nn.Sequential(
            nn.Conv2d(3, 16, 4, stride=4),
            nn.ReLU(inplace=True),
            nn.Conv2d(16, 16, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(16, _KEYPOINTS, 1),
        )
        axis = torch.linspace(-1, 1, IMAGE_SIZE // 4)
        self.register_buffer("grid", torch.cartesian_prod(axis, axis), persistent=False)
        self.head = nn.Sequential(
            nn.Linear(2 * _KEYPOINTS + JOINTS, 256),
            nn.SiLU(),
            nn.Linear(256, 256),
            nn.SiLU(),
            nn.Linear(256, 192),
            nn.SiLU(),
            nn.Linear(192, HORIZON * JOINTS),
        )

    def forward(self, qpos: torch.Tensor, image: torch.Tensor) -> torch.Tensor:
        """Predict actions [B, 16, 14] from qpos [B, 14] and an image [B, 3, 96, 96]."""
        attention = (4 * self.heatmaps(image)).flatten(2).softmax(dim=2)
        keypoints = (attention @ self.grid).flatten(1)
        actions: torch.Tensor = self.head(torch.cat([qpos, 3 * keypoints], dim=1))
        return actions.reshape(-1, HORIZON, JOINTS)
