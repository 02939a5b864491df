"""Rows for programs, as JSON lines or CSV. Each is written as soon as it exists."""

import csv
import json
import sys
from dataclasses import asdict, fields
from typing import Any

from dnnkit.profiler.peers import LIBRARIES
from dnnkit.profiler.rows import PHASES, Row, peer_seconds
from dnnkit.profiler.workload import Layer

FIELDS = list(dict.fromkeys(["primitive", "problem", "name", "algorithm", *(field.name for field in fields(Row))]))
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class JsonReport:
    def add(self, layer: Layer, rows: list[Row]) -> None:
        for record in map(asdict, rows):
            print(json.dumps({name: record[name] for name in FIELDS}, allow_nan=False), flush=True)

    def finish(self) -> None:
        pass


class CsvReport:
    """In place of the nested `peers`, it has a column with each peer's best time, and likewise for `breakdown`."""

    def __init__(self) -> None:
        columns = [name for name in FIELDS if name not in ("peers", "breakdown")]
        columns += [f"{name}_seconds" for name in (*LIBRARIES, *PHASES)]
        self._writer = csv.DictWriter(sys.stdout, columns, extrasaction="ignore", lineterminator="\n")
        self._writer.writeheader()

    def add(self, layer: Layer, rows: list[Row]) -> None:
        for row in rows:
            record = vars(row) | {f"{peer}_seconds": peer_seconds(row, peer) for peer in LIBRARIES}
            record |= {f"{phase}_seconds": seconds for phase, seconds in (row.breakdown or {}).items()}
            self._writer.writerow({name: _inert(value) for name, value in record.items()})
        self.finish()

    def finish(self) -> None:
        sys.stdout.flush()


def _inert(value: Any) -> Any:
    """A leading quote keeps a spreadsheet from running text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value
