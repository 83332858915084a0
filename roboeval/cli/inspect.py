"""`roboeval inspect` and `doctor`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Argument, Exit

from roboeval.cli import options as shared
from roboeval.errors import ConfigError, printable


def inspect_command(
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
    from pydantic_core import to_json

    from roboeval.engine.request import make_request
    from roboeval.policy.checkpoint import Checkpoint
    from roboeval.policy.inspection import inspect_checkpoint

    request = make_request(ckpt, config, options)
    if not isinstance(request.source, Checkpoint):
        raise ConfigError("A server doesn't describe its model, so there is nothing to inspect.")
    facts = inspect_checkpoint(request.source, request.config)
    print(to_json(facts, indent=2).decode() if json else _describe(facts))


def _describe(facts: dict[str, Any]) -> str:
    import yaml

    spec, lines = facts.pop("spec"), []
    for name, fact in facts.items():
        first, *rest = map(printable, _texts(fact))
        lines += [f"{name:<11} {first}", *(f"{'':<11} {text}" for text in rest)]
    if not spec:
        return "\n".join([*lines, "spec        none"])
    as_yaml = yaml.safe_dump({"policy": spec}, sort_keys=False, default_flow_style=None)
    return "\n".join([*lines, "", as_yaml.rstrip()])


def _texts(fact: Any) -> list[str]:
    if isinstance(fact, dict):
        return [f"{name}  {port}" for name, port in fact.items()]
    if isinstance(fact, int):
        return [f"{fact:,}"]
    return [fact or "not known until it runs"]


def doctor_command() -> None:
    """Check OpenGL, ffmpeg, CUDA and clashing wheels, and give the fix for each problem.

    \b
    Example:
      roboeval doctor
    """
    from roboeval.engine.doctor import examine

    failed = False
    for name, finding in examine():
        print(f"{finding.level:<8} {name:<13} {finding.detail}")
        if finding.fix:
            print(f"{'':<22} {finding.fix}")
        failed |= finding.level == "problem"
    raise Exit(failed)
