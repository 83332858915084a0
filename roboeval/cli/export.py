"""`roboeval export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from roboeval.cli import options as shared


def command(
    ckpt: Annotated[str, Option(metavar="NAME_OR_PATH", help="A torch checkpoint.")],
    out: Annotated[Path, Option("--out", "-o", metavar="FILE.onnx", help="A new file.")],
    env: shared.Env = None,
    config: shared.Config = None,
    episodes: shared.ParityEpisodes = 10,
    max_steps: shared.MaxSteps = None,
    atol: shared.Atol = 1e-4,
    rtol: shared.Rtol = 1e-4,
    margin: shared.Margin = None,
    no_parity: Annotated[bool, Option("--no-parity", help="Don't check the file.")] = False,
    optimize: Annotated[
        bool, Option("--optimize", help="Also rewrite the graph, for other runtimes. Slow.")
    ] = False,
    trust_checkpoint: shared.Trust = None,
    json: shared.Json = False,
) -> None:
    """Write one ONNX file that carries its own spec, and check that it is the same policy.

    \b
    Example:
      roboeval export --ckpt demo:step83124 -o policy.onnx
    """
    from roboeval.cli.parity_text import describe_export
    from roboeval.export.onnx_export import export
    from roboeval.export.results import Criteria, Tolerance

    options = shared.given(
        {"env": env, "max_steps": max_steps, "trust_checkpoint": trust_checkpoint}
    )
    criteria = Criteria(Tolerance(atol, rtol), episodes, margin)
    result = export(ckpt, out, config, options, criteria, check=not no_parity, optimize=optimize)
    print(result.model_dump_json(indent=2) if json else describe_export(result, out))
    raise Exit(not result.written)
