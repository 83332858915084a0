"""Turning the random numbers that a torch model draws into inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from roboeval.export.subject import NOISE_PREFIX
from roboeval.policy.torch_backend import TorchBackend

Draw = Callable[[Sequence[Any], torch.Tensor | None], torch.Tensor]
"""Gives standard normal values of a shape, and is told of a tensor that they go with."""


def _uniform(normal: torch.Tensor) -> torch.Tensor:
    return ((1 + torch.erf(normal / 2**0.5)) / 2).clamp(1e-7, 1 - 1e-7)


def _size(*size: Any, **options: Any) -> Sequence[Any]:
    given = options.get("size", size)
    return given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given  # type: ignore[no-any-return]


def _normal(draw: Draw, mean: Any = 0.0, std: Any = 1.0, size: Any = None, **_: Any) -> Any:
    like = next((each for each in (mean, std) if isinstance(each, torch.Tensor)), None)
    return mean + std * draw(size if like is None else (mean * std).shape, like)


def _multinomial(draw: Draw, input: torch.Tensor, num_samples: int, *_: Any, **__: Any) -> Any:
    if num_samples != 1:
        return NotImplemented
    gumbel = -torch.log(-torch.log(_uniform(draw(input.shape, input))))
    return (input.log() + gumbel).argmax(dim=-1, keepdim=True)


_REWRITES: dict[Any, Callable[..., Any]] = {
    torch.randn: lambda draw, *size, **options: draw(_size(*size, **options), None),
    torch.rand: lambda draw, *size, **options: _uniform(draw(_size(*size, **options), None)),
    torch.randn_like: lambda draw, like, **_: draw(like.shape, like),
    torch.rand_like: lambda draw, like, **_: _uniform(draw(like.shape, like)),
    torch.normal: _normal,
    torch.Tensor.normal_: lambda draw, self, mean=0, std=1, **_: self.copy_(
        mean + std * draw(self.shape, self)
    ),
    torch.multinomial: _multinomial,
    torch.Tensor.multinomial: _multinomial,
}


class _Drawing(TorchFunctionMode):
    def __init__(self, draw: Draw) -> None:
        super().__init__()
        self._draw = draw

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rewrite = _REWRITES.get(func)
        result = rewrite(self._draw, *args, **kwargs or {}) if rewrite else NotImplemented
        return func(*args, **kwargs or {}) if result is NotImplemented else result


def noise_shapes(
    policy: TorchBackend, rows: Mapping[str, np.ndarray]
) -> dict[str, tuple[int, ...]]:
    """The noise inputs that could stand for the model's draws: none, unless each has a batch."""
    drawn: list[tuple[int, ...]] = []

    def draw(shape: Sequence[int], like: torch.Tensor | None) -> torch.Tensor:
        drawn.append(tuple(shape))
        return torch.zeros(tuple(shape), device=policy.device)

    policy.reset(0)
    with torch.no_grad(), _Drawing(draw):
        policy.forward(policy.to_device({name: value[:1].copy() for name, value in rows.items()}))
    if not all(shape[:1] == (1,) and len(shape) > 1 for shape in drawn):
        return {}
    return {f"{NOISE_PREFIX}{position}": shape[1:] for position, shape in enumerate(drawn)}


def forward_with_noise(
    policy: TorchBackend, inputs: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    noise = [value for name, value in inputs.items() if name.startswith(NOISE_PREFIX)]
    own = {name: value for name, value in inputs.items() if not name.startswith(NOISE_PREFIX)}
    if not noise:
        return policy.forward(own)
    with _Drawing(lambda _, like: noise.pop(0) if like is None else noise.pop(0).to(like.dtype)):
        return policy.forward(own)
