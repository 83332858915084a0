"""The findings of a parity check, for a terminal."""

from __future__ import annotations

from pathlib import Path

from tabulate import tabulate

from roboeval.analysis.tables import mean_ms, verdicts
from roboeval.cli.printing import short_path
from roboeval.errors import printable
from roboeval.export.results import ClosedLoop, Export, OutputError, Parity, Side


def describe_export(export: Export, out: Path) -> str:
    """An export's result as text. `out` is the file's path as the user gave it."""
    blocks = [describe_parity(export.parity)] if export.parity else []
    if export.written and export.left_to_spec:
        heading = (
            "The graph holds only the model. These steps are left to the spec in the file's "
            "metadata:\nroboeval takes them, and any other runtime must too."
        )
        blocks.append("\n  ".join([heading, *map(printable, export.left_to_spec)]))
    blocks.append(f"Wrote {out}." if export.written else f"{out} was not written.")
    return "\n\n".join(blocks)


def describe_parity(parity: Parity) -> str:
    """A parity check's result as text, ending in its conclusion."""
    origin = "recorded from episodes" if parity.recorded else "drawn from a seed"
    inputs = ", ".join(f"{name} {port}" for name, port in parity.inputs.items())
    blocks = [
        f"first   {_side(parity.a)}\nsecond  {_side(parity.b)}\n"
        f"inputs  {inputs}; {parity.rows} rows {origin}"
    ]
    if parity.open_loop:
        blocks.append(_open_loop(parity.open_loop))
    if parity.closed_loop:
        blocks.append(f"{_scores(parity.closed_loop)}\n{_divergence(parity.closed_loop)}")
        if parity.margin is not None or not parity.scores_agree:
            verdict = verdicts(parity.closed_loop.comparison)[0]
            blocks.append(f"{verdict.headline}: {verdict.details[0]}")
    endings = [
        *(f"note: {note}" for note in parity.notes),
        *(f"FAILED: {failure}" for failure in parity.failures),
        _conclusion(parity),
    ]
    return "\n\n".join([*blocks, "\n".join(map(printable, endings))])


def _conclusion(parity: Parity) -> str:
    if not parity.passed:
        return "Parity failed."
    if parity.within_margin:
        return f"Parity passed within the margin of {parity.margin:g}."
    if parity.scores_agree is None:
        return "Parity passed in the open loop. No scores were compared."
    if not parity.scores_agree:
        return (
            "No check failed, but the scores aren't shown to be the same. "
            "--margin POINTS tests whether the second model is close enough."
        )
    return "Parity passed."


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


def _divergence(closed_loop: ClosedLoop) -> str:
    episodes = len(closed_loop.first_parting_step)
    steps = [step for step in closed_loop.first_parting_step.values() if step is not None]
    if not steps:
        return f"The actions agree at every step of all {episodes} episodes, within the tolerance."
    return (
        f"The actions diverge in {len(steps)} of {episodes} episodes, first at step {min(steps)}."
    )
