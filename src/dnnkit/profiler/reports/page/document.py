"""The whole page."""

from collections.abc import Sequence
from html import escape

from dnnkit.profiler.reports.terminal import printable
from dnnkit.profiler.rows import Row

COLUMNS = ("name", "problem", "algorithm", "status", "seconds", "reason")


def document(rows: Sequence[Row]) -> str:
    ordered = sorted(rows, key=lambda row: row.status != "failed")
    lines = [COLUMNS, *([str(getattr(row, name) or "") for name in COLUMNS] for row in ordered)]
    body = "".join("<tr>" + "".join(f"<td>{escape(printable(cell))}" for cell in line) for line in lines)
    return f'<!doctype html><meta charset="utf-8"><title>dnnkit</title><table>{body}</table>'
