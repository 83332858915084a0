"""Policies that put themselves on a GPU."""

import time

import torch

from roboeval import PolicySpec


class Hidden:
    """Computes on a device, and shows no module or tensor of it."""

    spec = PolicySpec(inputs={"goal": {"state": "goal"}}, stateful=False)

    def __init__(self, device):
        self.device = device

    def predict(self, inputs):
        return torch.from_numpy(inputs["goal"]).to(self.device).clone().cpu().numpy()


class Slow(Hidden):
    """Takes long enough for the other simulators' calls to be waiting."""

    def predict(self, inputs):
        time.sleep(0.1)
        return super().predict(inputs)


class CallsCuda(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, state):
        return super().forward(state) + torch.ones(2).cuda()


def seeded():
    torch.manual_seed(0)
    return torch.nn.Linear(2, 2)


def too_large():
    return torch.nn.Linear(2**15, 2**15, device="cuda")  # 4 GB.
