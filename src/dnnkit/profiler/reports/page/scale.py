"""Logarithmic axes."""

import math
from collections.abc import Iterable

MOST_TICKS = 7  # that fit across a phone
MARGIN = 0.06
LARGEST_POWER = 100  # so that no saved figure can overflow an axis
PREFIXES = ("", "k", "M", "G", "T", "P")


class LogScale:
    """Spans the values with a margin, and at least a factor of ten so that a lone point has some context."""

    def __init__(self, values: Iterable[float]) -> None:
        powers = list(map(_power, values))
        low, high = min(powers), max(powers)
        extra = max((high - low) * MARGIN, (1.1 - (high - low)) / 2)
        self._low, self._high = low - extra, high + extra
        self.least, self.most = 10**self._low, 10**self._high

    def __call__(self, value: float) -> float:
        """Its position, from 0 to 1 if it is in the span."""
        return (_power(value) - self._low) / (self._high - self._low)

    def ticks(self) -> list[float]:
        """Round values, as dense as there is room for."""
        powers = range(math.floor(self._low), math.ceil(self._high) + 1)
        for steps in ((1, 2, 5), (1, 3), (1,)):
            inside = [
                tick for power in powers for step in steps if self.least <= (tick := step * 10.0**power) <= self.most
            ]
            if len(inside) <= MOST_TICKS:
                return inside
        return inside[:: math.ceil(len(inside) / MOST_TICKS)]


def tick_label(value: float) -> str:
    """Such as 0.5, 300 or 20k."""
    thousands = min(max(math.floor(math.log10(value) / 3 + 1e-9), 0), len(PREFIXES) - 1)
    return f"{value / 1000**thousands:g}{PREFIXES[thousands]}"


def _power(value: float) -> float:
    return min(max(math.log10(value), -LARGEST_POWER), LARGEST_POWER) if value > 0 else -LARGEST_POWER
