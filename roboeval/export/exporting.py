"""`export`: convert, check, and only then give the file its name."""

from __future__ import annotations

import logging
import os
import tempfile
from pathlib import Path

from roboeval.config.policy_spec import PolicySpec
from roboeval.engine.request import Request
from roboeval.errors import ConfigError
from roboeval.export.findings import Export
from roboeval.export.onnx_export import write_onnx
from roboeval.export.parity import check_margin_testable, check_parity
from roboeval.export.subject import open_subject
from roboeval.export.verdict import Tolerance
from roboeval.policy.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def export(
    request: Request,
    out: Path,
    tolerance: Tolerance | None,
    episodes: int,
    margin: float | None,
    optimize: bool,
) -> Export:
    """With no `tolerance` the file isn't checked. If the check fails, `out` isn't written."""
    out = Path(os.path.abspath(out))
    if out.suffix != ".onnx":
        raise ConfigError(f"The file's name must end in .onnx, unlike {out}.")
    if os.path.lexists(out):
        raise ConfigError(f"{out} already exists. Remove it, or choose another name.")
    if margin is not None and tolerance is None:
        raise ConfigError("--margin is part of the parity check. Drop it, or --no-parity.")
    nearest = next(folder for folder in out.parents if folder.exists())
    with (
        open_subject(request) as subject,
        tempfile.TemporaryDirectory(prefix=".exporting-", dir=nearest) as scratch,
    ):
        check_margin_testable(margin, subject, episodes)
        log.info("gathering inputs")
        rows, draft, parity = subject.rows(), Path(scratch, out.name), None
        left_to_spec = write_onnx(subject, rows, draft, optimize)
        if tolerance:
            # The file must stand on its own spec.
            alone = {"policy": PolicySpec(), "backend": None, "ckpt": str(draft), "device": "cpu"}
            config = request.config.model_copy(update=alone)
            parity = check_parity(
                subject, rows, Request(Checkpoint(draft), config), tolerance, episodes, margin
            )
            parity = parity.model_copy(update={"b": parity.b.model_copy(update={"path": str(out)})})
        written = parity is None or parity.passed
        if written:
            out.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(out)
    return Export(path=str(out), written=written, left_to_spec=left_to_spec, parity=parity)
