"""Running the `privrec` command inside the test's process."""

import contextlib
import io
import sys
from typing import NamedTuple
from unittest.mock import patch

import pytest

from privrec.cli.main import main


class Finished(NamedTuple):
    code: int
    out: str
    err: str


def privrec_command(*words):
    out, err = io.StringIO(), io.StringIO()
    with (
        patch.object(sys, "argv", ["privrec", *map(str, words)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stopped,
    ):
        main()
    return Finished(stopped.value.code, out.getvalue(), err.getvalue())
