"""Small torch models, written as a user would write them."""

import torch
from torch import nn


class Chunker(nn.Module):
    def __init__(self, inputs=2, horizon=16, width=8):
        super().__init__()
        self.horizon = horizon
        self.net = nn.Sequential(
            nn.Linear(inputs, width),
            nn.BatchNorm1d(width),
            nn.Dropout(0.5),
            nn.Linear(width, 2 * horizon),
        )

    def forward(self, state):
        return self.net(state).reshape(-1, self.horizon, 2)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(2, 16)
        self.register_buffer("hidden", torch.zeros(1, 16))
        self.register_buffer("memory", torch.zeros(1, 16))

    def forward(self, state):
        hidden, memory = self.cell(state * 0, (self.hidden, self.memory))
        self.hidden.copy_(hidden)
        self.memory.copy_(memory)
        return hidden.reshape(1, 8, 2)


class Noisy(nn.Module):
    def forward(self, state):
        return state + 0.1 * torch.randn_like(state)


class Corners(nn.Module):
    """Acts out the red at the top left and the blue at the bottom right of a CHW image."""

    def forward(self, image):
        return torch.stack([image[:, 0, 2, 2], image[:, 2, -3, -3]], dim=1)
