"""Figures for people, in the terminal and on the page."""

from collections.abc import Callable, Sequence

TIME_UNITS = (("s", 1.0), ("ms", 1e-3), ("us", 1e-6))
FEW = 3


def figure(value: float) -> str:
    """To about three digits."""
    if value and not 1e-3 <= value < 1e9:
        return f"{value:.1e}"
    return f"{value:,.0f}" if value >= 99.95 or not value else f"{value:#.3g}"


def duration(seconds: float, micro: str = "µs") -> str:
    unit, length = next((each for each in TIME_UNITS if seconds >= 0.9995 * each[1]), TIME_UNITS[-1])
    return f"{figure(seconds / length)} {micro if unit == 'us' else unit}"


def size(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.{int(power > 1)}f} {('B', 'KB', 'MB', 'GB')[power]}"


def rate(value: float) -> str:
    return f"{value:,.{0 if value >= 10 else 1}f}"


def error(value: float) -> str:
    return f"{value:.0e}" if value else "0"


def share(value: float) -> str:
    return f"{value:.{int(value < 0.0995)}%}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def span(values: Sequence[float], spell: Callable[[float], str] = figure) -> str:
    return " to ".join(dict.fromkeys((spell(min(values)), spell(max(values)))))


def few(texts: Sequence[str], separator: str = ", ") -> str:
    """The first distinct ones, and a count of the rest."""
    distinct = list(dict.fromkeys(texts))
    return separator.join(distinct[:FEW]) + f" and {len(distinct) - FEW:,} more" * (len(distinct) > FEW)


def ratio(value: float) -> str:
    return f"{value:.2f}x" if 0.1 <= value < 10 else f"{figure(value)}x"
