"""Each operator is a function of the builder, its inputs by position and its attributes by name."""

from collections.abc import Callable
from typing import Any

Lowering = Callable[..., Any]  # It gives a value, or a list of them.

OPERATORS: dict[str, Lowering] = {}
MICROSOFT = "com.microsoft."


def operator(*names: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        OPERATORS.update(dict.fromkeys(names, lowering))
        return lowering

    return register
