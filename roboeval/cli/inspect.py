"""`roboeval inspect`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument

from roboeval.cli import options as shared
from roboeval.errors import ConfigError, printable


def command(
    ckpt: Annotated[str, Argument(metavar="CKPT", help="A path, or a name under runs/.")],
    config: shared.Config = None,
    backend: shared.Backend = None,
    trust_checkpoint: shared.Trust = None,
    json: shared.Json = False,
) -> None:
    """Show a checkpoint's format, inputs, outputs, size, hash and spec.

    \b
    Example:
      roboeval inspect demo:step83124
    """
    options = shared.given(locals(), leave_out=("ckpt", "config", "json"))
    import yaml
    from pydantic_core import to_json

    from roboeval.engine.request import make_request
    from roboeval.policy.checkpoint import Checkpoint
    from roboeval.policy.inspection import inspect_checkpoint

    request = make_request(ckpt, config, options)
    if not isinstance(request.source, Checkpoint):
        raise ConfigError("A server doesn't describe its model, so there is nothing to inspect.")
    facts = inspect_checkpoint(request.source, request.config)
    if json:
        print(to_json(facts, indent=2).decode())
        return
    spec = facts.pop("spec")
    for name, fact in facts.items():
        lines = [f"{k}  {v}" for k, v in fact.items()] if isinstance(fact, dict) else [fact]
        for position, line in enumerate(lines):
            text = (
                "not known until it runs"
                if line is None
                else f"{line:,}"
                if isinstance(line, int)
                else line
            )
            print(f"{'' if position else name:<11} {printable(text)}")
    print(
        "\n" + yaml.safe_dump({"policy": spec}, sort_keys=False, default_flow_style=None)
        if spec
        else "spec        none"
    )
