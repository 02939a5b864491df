"""Figures as the columns of a terminal's tables."""

from collections.abc import Callable, Iterable

from dnnkit.profiler.reports.terminal import Column

STATUS_STYLES = {"failed": "bold red", "unsupported": "yellow"}


def figures(heading: str, spell: Callable[[float], str], values: Iterable[float | None], spare: int = 0) -> Column:
    return Column(heading, ["" if value is None else spell(value) for value in values], spare=spare)


def microseconds(heading: str, seconds: Iterable[float | None]) -> Column:
    return figures(heading, lambda value: f"{value * 1e6:,.{0 if value >= 1e-2 else 1}f}", seconds)
