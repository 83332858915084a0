"""`roboeval parity`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from roboeval.cli import options as shared
from roboeval.errors import ExportError, TrainingModeError, printable

if TYPE_CHECKING:
    from roboeval.export.findings import ClosedLoop, Parity

_DEVICES = "cpu|cuda[:N]|mps"


def command(
    a: Annotated[str, Argument(metavar="A", help="The checkpoint that is taken as right.")],
    b: Annotated[str, Argument(metavar="B", help="The one to check.")],
    env: shared.Env = None,
    config: shared.Config = None,
    episodes: shared.ParityEpisodes = 10,
    max_steps: shared.MaxSteps = None,
    atol: shared.Atol = 1e-4,
    rtol: shared.Rtol = 1e-4,
    device_a: Annotated[str, Option(metavar=_DEVICES)] = "cpu",
    device_b: Annotated[str, Option(metavar=_DEVICES)] = "cpu",
    trust_checkpoint: shared.Trust = None,
    json: shared.Json = False,
) -> None:
    """Check that two checkpoints are the same policy: on the same inputs, and in episodes.

    \b
    Example:
      roboeval parity demo:step83124.safetensors demo:step83124.onnx
    """
    from roboeval.engine.request import make_request
    from roboeval.export.parity import check_parity
    from roboeval.export.subject import open_subject
    from roboeval.export.verdict import Tolerance

    options = shared.given(
        {"env": env, "max_steps": max_steps, "trust_checkpoint": trust_checkpoint}
    )
    first = make_request(a, config, options | {"device": device_a})
    second = make_request(b, config, options | {"device": device_b})
    try:
        with open_subject(first) as subject:
            parity = check_parity(subject, subject.rows(), second, Tolerance(atol, rtol), episodes)
    except TrainingModeError as error:
        raise ExportError(str(error)) from None
    print(parity.model_dump_json(indent=2) if json else describe(parity))
    raise Exit(not parity.passed)


def describe(parity: Parity) -> str:
    from tabulate import tabulate

    from roboeval.cli.printing import short_path

    lines = []
    for name, side in (("first", parity.a), ("second", parity.b)):
        size = "" if side.parameters is None else f", {side.parameters:,} parameters"
        tf32 = "".join(f", {key} {value}" for key, value in side.details.items() if "tf32" in key)
        lines.append(
            f"{name:<7} {short_path(side.path)}: {side.backend} on {side.device}{size}{tf32}"
        )
    origin = "recorded from episodes" if parity.recorded else "drawn from a seed"
    inputs = ", ".join(f"{name} {port}" for name, port in parity.inputs.items())
    lines.append(f"inputs  {inputs}; {parity.rows} rows {origin}")
    rows = [
        [
            printable(e.output),
            e.batch_size,
            list(e.shape),
            e.max_abs_error,
            e.max_rel_error,
            e.where and list(e.where),
            "ok" if e.passed else "FAILED",
        ]
        for e in parity.open_loop
    ]
    headers = ["output", "batch", "shape", "max abs", "max rel", "where", ""]
    blocks = [
        "\n".join(lines),
        tabulate(rows, headers, floatfmt=".1e", missingval="-") if rows else "",
    ]
    if parity.closed_loop:
        blocks.append(_describe_episodes(parity.closed_loop))
    endings = [f"note: {note}" for note in parity.notes] + [f"FAILED: {f}" for f in parity.failures]
    blocks.append(
        "\n".join([*map(printable, endings), f"Parity {'passed' if parity.passed else 'failed'}."])
    )
    return "\n\n".join(block for block in blocks if block)


def _describe_episodes(closed_loop: ClosedLoop) -> str:
    from tabulate import tabulate

    from roboeval.analysis.tables import mean_ms, verdicts

    rows = [
        [
            run.label,
            None if run.successes is None else f"{run.successes}/{run.episodes}",
            run.avg_reward,
            mean_ms(run, "model_forward_steps_ms", "inference"),
        ]
        for run in closed_loop.comparison.runs
    ]
    table = tabulate(
        rows,
        ["", "success", "reward", "ms a call"],
        floatfmt=("", "", ".6g", ".3f"),
        missingval="-",
    )
    partings = closed_loop.first_parting_step
    steps = [step for step in partings.values() if step is not None]
    if not steps:
        return f"{table}\nThe actions agree at every step of all {len(partings)} episodes."
    verdict = verdicts(closed_loop.comparison)[0]
    return (
        f"{table}\nThe actions part in {len(steps)} of {len(partings)} episodes, first at step "
        f"{min(steps)}.\n{verdict.headline}: {verdict.details[0]}"
    )
