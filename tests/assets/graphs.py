"""Graphs with constants, which `Module.to` leaves where they are."""

from pathlib import Path

import torch


class WithConstants(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = torch.nn.Linear(2, 2), torch.tensor([2.0, 3.0])

    def forward(self, state):
        made_here = torch.arange(2, device=state.device)
        return self.layer(state) * self.scale + made_here


def save_graph(kind):
    module, example = WithConstants().eval(), (torch.zeros(1, 2),)
    if kind == "pt2":
        torch.export.save(torch.export.export(module, example), "p.pt2")
        return Path("p.pt2")
    graph = torch.jit.script(module) if kind == "script" else torch.jit.trace(module, example)
    (torch.jit.freeze(graph) if kind == "frozen" else graph).save("p.pt")
    return Path("p.pt")
