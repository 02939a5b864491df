import json
import shlex

import pytest

from dnnkit.cli import main
from tests.profiler.conftest import Run

CONV = "MIOpenDriver conv -n 1 -c 4 -H 6 -W 6 -k 4 -F 1"
CONV_PROBLEM = "conv --input 1,4,6,6 --weight 4,4,3,3 --layout contiguous --no-pack"


class Replay:
    """Runs `dnnkit replay` in this process, on one input."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, text, options=""):
        return Run(main(["replay", str(text), *shlex.split(options)]), *self._capsys.readouterr())

    def rows(self, text, options="--list"):
        run = self(text, f"{options} --json")
        assert run.status == 0, run.err + "".join(json.dumps(row) for row in run.rows if row["status"] == "failed")
        return run.rows

    def problems(self, text, options=""):
        return [row["problem"] for row in self.rows(text, f"--list {options}")]

    def passes(self, text, options=""):
        rows = self.rows(text, f"--no-time {options}")
        assert {row["status"] for row in rows} == {"passed"}
        return rows

    def refuses(self, text, *causes, options="--list"):
        run = self(text, f"{options} --json")
        assert (run.status, run.out) == (2, "")
        for cause in causes:
            assert cause in run.err


def cases(table):
    """Each text, with what it gives."""
    return pytest.mark.parametrize(("text", "expected"), table.items(), ids=[text[-60:] for text in table])
