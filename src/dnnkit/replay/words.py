"""Numbers, choices and patterns among a command's words, with errors that name them."""

import math
import re
from collections.abc import Mapping
from typing import TypeVar

from dnnkit.core import checks
from dnnkit.core.errors import InvalidArgument

Choice = TypeVar("Choice")

REAL = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_INTEGER, _REAL = re.compile(r"[-+]?\d{1,30}", re.ASCII), re.compile(REAL, re.ASCII)


def integer(name: str, word: str, least: int = 0, most: int = checks.LARGEST_OPTION) -> int:
    if not _INTEGER.fullmatch(word):
        raise InvalidArgument(f"{name} must be an integer, got {word!r}")
    return number if least <= (number := int(word)) <= most else checks.integer(name, number, least, most)


def real(name: str, word: str) -> float:
    if not _REAL.fullmatch(word) or not math.isfinite(float(word)):
        raise InvalidArgument(f"{name} must be a finite number, got {word!r}")
    return float(word)


def switch(name: str, word: str) -> bool:
    return bool(integer(name, word, 0, 1))


def chosen(name: str, word: str, choices: Mapping[str, Choice]) -> Choice:
    return choices[checks.one_of(name, word, choices)]


def pattern(name: str, word: str) -> re.Pattern[str]:
    try:
        return re.compile(word)
    except (re.error, OverflowError, RecursionError) as error:
        raise InvalidArgument(f"{name} takes a regular expression, got {word!r}: {error}") from None
