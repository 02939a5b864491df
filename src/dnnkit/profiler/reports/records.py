"""Rows for programs, as JSON lines or CSV. Each is written as soon as it exists."""

import csv
import json
import sys
from dataclasses import fields
from typing import Any

from dnnkit.profiler.peers import LIBRARIES
from dnnkit.profiler.reports.terminal import printable
from dnnkit.profiler.rows import PHASES, Row, Run, peer_seconds

FIELDS = list(dict.fromkeys(["primitive", "problem", "name", "algorithm", *(field.name for field in fields(Row))]))
# Scripts read columns by position, so new ones go at the end.
COLUMNS = [
    *(name for name in FIELDS[: FIELDS.index("peers")] if name != "breakdown"),
    *(f"{name}_seconds" for name in (*LIBRARIES, *PHASES)),
    *("shape", "compute_dtype", "operations", "bytes_moved", "source", "original", "format"),
    *("date", "machine", "versions", "note", "fastest_seconds", "plan_seconds"),
]
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class JsonReport:
    def add(self, rows: list[Row]) -> None:
        for row in rows:
            record = {name: getattr(row, name) for name in FIELDS}
            print(json.dumps(record, allow_nan=False, default=vars), flush=True)

    def finish(self) -> None:
        pass


class CsvReport:
    """In place of the nested `peers`, it has a column with each peer's best time, and likewise for `breakdown`."""

    def __init__(self) -> None:
        self._writer = csv.DictWriter(sys.stdout, COLUMNS, extrasaction="ignore", lineterminator="\n")
        self._writer.writeheader()

    def add(self, rows: list[Row]) -> None:
        for row in rows:
            run = row.run or Run()
            record = vars(row) | {f"{peer}_seconds": peer_seconds(row, peer) for peer in LIBRARIES}
            record |= {f"{phase}_seconds": seconds for phase, seconds in (row.breakdown or {}).items()}
            record |= {"date": run.date, "machine": run.machine}
            record["versions"] = ", ".join(map(" ".join, run.versions.items()))
            self._writer.writerow({name: _inert(value) for name, value in record.items()})
        self.finish()

    def finish(self) -> None:
        sys.stdout.flush()


def _inert(value: Any) -> Any:
    """A leading quote keeps a spreadsheet from running text as a formula. Control characters are spelled out: a
    terminal would obey them, and before Python 3.13 `csv` lets a carriage return end the record."""
    if not isinstance(value, str):
        return value
    return "'" * value.startswith(FORMULA_STARTS) + "\n".join(map(printable, value.split("\n")))
