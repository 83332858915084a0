"""The kinds of network that people export. Each takes the Counter's two numbers."""

import torch
from torch import nn


def mlp(outputs=2, batch_norm=False):
    torch.manual_seed(0)
    middle = [nn.BatchNorm1d(16)] if batch_norm else []
    return nn.Sequential(nn.Linear(2, 16), *middle, nn.Tanh(), nn.Linear(16, outputs))


class Gaussian(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(4)

    def forward(self, state):
        mean, log_std = self.net(state).chunk(2, dim=1)
        return torch.distributions.Normal(mean, log_std.exp()).rsample().tanh(), mean.tanh()


class Categorical(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 2)

    def forward(self, state):
        return torch.distributions.Categorical(logits=self.net(state))


class Dueling(nn.Module):
    def __init__(self):
        super().__init__()
        self.value, self.advantage = nn.Linear(4, 1), nn.Linear(4, 2)

    def forward(self, state):
        advantage = self.advantage(state)
        return self.value(state) + advantage - advantage.mean(dim=1, keepdim=True)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(5, 1)

    def forward(self, state, action):
        return self.net(torch.cat([state, action], dim=1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 2, batch_first=True)

    def forward(self, state, hidden, cell):
        output, (hidden, cell) = self.lstm(state[:, None], (hidden[None], cell[None]))
        return {"actions": output, "hidden": hidden[0], "cell": cell[0]}


class Branching(nn.Module):
    def forward(self, state):
        return state if state[0, 0] < 1 else -state


class StuckInTraining(nn.Module):
    def forward(self, state):
        spread = torch.stack([state, 2 * state + 1], dim=2)
        return nn.functional.batch_norm(spread, None, None, training=True)[:, :, 0]


class FrozenNorm(nn.Module):
    """A convolution with no bias and then a fixed scale, as in ACT's backbone."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, 3, bias=False)
        self.register_buffer("variance", torch.rand(4) + 1)

    def forward(self, image):
        return self.convolution(image) * self.variance.rsqrt().reshape(1, -1, 1, 1)
