"""Figures for people, to about three digits."""

from collections.abc import Sequence

TIME_UNITS = (("s", 1.0), ("ms", 1e-3), ("us", 1e-6))


def figure(value: float) -> str:
    if value and not 1e-3 <= value < 1e9:
        return f"{value:.1e}"
    return f"{value:,.0f}" if value >= 99.95 or not value else f"{value:#.3g}"


def duration(seconds: float, micro: str = "µs") -> str:
    unit, length = next((each for each in TIME_UNITS if seconds >= 0.9995 * each[1]), TIME_UNITS[-1])
    return f"{figure(seconds / length)} {micro if unit == 'us' else unit}"


def share(value: float) -> str:
    return f"{value:.{int(value < 0.0995)}%}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def span(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys((figure(min(values)), figure(max(values)))))


def few(texts: Sequence[str], most: int = 3, separator: str = ", ") -> str:
    """The first distinct ones, and a count of the rest."""
    distinct = list(dict.fromkeys(texts))
    return separator.join(distinct[:most]) + f" and {len(distinct) - most:,} more" * (len(distinct) > most)


def ratio(value: float) -> str:
    return f"{value:.2f}x" if 0.1 <= value < 10 else f"{figure(value)}x"
