"""Files are written whole or not at all."""

from pathlib import Path

import pytest

from roboeval.store.files import atomic
from tests.support import (
    contents,
)


def test_a_file_cut_off_in_mid_write_never_has_its_name():
    def write():
        with atomic(Path("run.json")) as file:
            file.write(b"{")
            file.flush()
            assert Path("run.json").read_text() == "before"
            raise KeyboardInterrupt

    Path("run.json").write_text("before")
    with pytest.raises(KeyboardInterrupt):
        write()
    assert contents(".") == {Path("run.json"): b"before"}
