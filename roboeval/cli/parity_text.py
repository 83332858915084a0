"""The findings of a parity check, for a terminal."""

from __future__ import annotations

from tabulate import tabulate

from roboeval.analysis.tables import mean_ms, verdicts
from roboeval.cli.printing import short_path
from roboeval.export.findings import ClosedLoop, OutputError, Parity, Side
from roboeval.messages import printable


def describe_parity(parity: Parity) -> str:
    origin = "recorded from episodes" if parity.recorded else "drawn from a seed"
    inputs = ", ".join(f"{name} {port}" for name, port in parity.inputs.items())
    blocks = [
        f"first   {_side(parity.a)}\nsecond  {_side(parity.b)}\n"
        f"inputs  {inputs}; {parity.rows} rows {origin}"
    ]
    if parity.open_loop:
        blocks.append(_open_loop(parity.open_loop))
    if parity.closed_loop:
        blocks.append(f"{_scores(parity.closed_loop)}\n{_partings(parity.closed_loop)}")
    endings = [
        *(f"note: {note}" for note in parity.notes),
        *(f"FAILED: {failure}" for failure in parity.failures),
        "Parity passed." if parity.passed else "Parity failed.",
    ]
    return "\n\n".join([*blocks, "\n".join(map(printable, endings))])


def _side(side: Side) -> str:
    facts = [f"{side.backend} on {side.device}"]
    if side.parameters is not None:
        facts.append(f"{side.parameters:,} parameters")
    facts += [f"{key} {value}" for key, value in side.details.items() if "tf32" in key]
    return f"{short_path(side.path)}: {', '.join(facts)}"


def _open_loop(errors: list[OutputError]) -> str:
    rows = [
        {
            "output": printable(error.output),
            "batch": error.batch_size,
            "shape": list(error.shape),
            "max abs": error.max_abs_error,
            "max rel": error.max_rel_error,
            "where": error.where and list(error.where),
            "": "ok" if error.passed else "FAILED",
        }
        for error in errors
    ]
    return tabulate(rows, "keys", floatfmt=".1e", missingval="-")


def _scores(closed_loop: ClosedLoop) -> str:
    rows = [
        {
            "": run.label,
            "success": None if run.successes is None else f"{run.successes}/{run.episodes}",
            "reward": run.avg_reward,
            "ms a call": mean_ms(run, "model_forward_steps_ms", "inference"),
        }
        for run in closed_loop.comparison.runs
    ]
    return tabulate(rows, "keys", floatfmt=("", "", ".6g", ".3f"), missingval="-")


def _partings(closed_loop: ClosedLoop) -> str:
    episodes = len(closed_loop.first_parting_step)
    steps = [step for step in closed_loop.first_parting_step.values() if step is not None]
    if not steps:
        return f"The actions agree at every step of all {episodes} episodes."
    verdict = verdicts(closed_loop.comparison)[0]
    return (
        f"The actions part in {len(steps)} of {episodes} episodes, first at step {min(steps)}.\n"
        f"{verdict.headline}: {verdict.details[0]}"
    )
