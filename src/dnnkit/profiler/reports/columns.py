"""Figures as the columns of a terminal's tables."""

from collections.abc import Callable, Iterable

from dnnkit.profiler.reports.terminal import Column

STATUS_STYLES = {"failed": "bold red", "unsupported": "yellow"}


def figures(heading: str, spell: Callable[[float], str], values: Iterable[float | None], spare: int = 0) -> Column:
    return Column(heading, ["" if value is None else spell(value) for value in values], spare=spare)


def microseconds(heading: str, seconds: Iterable[float | None]) -> Column:
    return figures(heading, lambda value: f"{value * 1e6:,.{0 if value >= 1e-2 else 1}f}", seconds)


def size(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.{int(power > 1)}f} {('B', 'KB', 'MB', 'GB')[power]}"


def rate(value: float) -> str:
    return f"{value:,.{0 if value >= 10 else 1}f}"
