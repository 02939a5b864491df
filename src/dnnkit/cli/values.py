"""The text of each option, turned into the value that the library takes. The library checks the rest."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, TypeVar

from dnnkit.core import checks, settings
from dnnkit.core.activation import DEFAULTS, Activation
from dnnkit.core.dtypes import ALL_DTYPES, DTYPES, DType
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.spec import CPU, Device
from dnnkit.profiler.workload import Layer
from dnnkit.replay.words import pattern

Number = TypeVar("Number", int, float)


def numbers(flag: str, text: str, kind: Callable[[str], Number], separator: str = ",") -> tuple[Number, ...]:
    try:
        return tuple(map(kind, text.split(separator)))
    except ValueError:
        kinds = "integers" if kind is int else "numbers"
        raise InvalidArgument(f"{flag} takes {kinds} separated by {separator!r}, got {text!r}") from None


def shape(flag: str, text: str) -> tuple[int, ...]:
    return tuple(checks.integer(f"each size of {flag}", size, 0, 2**63) for size in numbers(flag, text, int))


def per_axis(flag: str, text: str) -> int | tuple[int, ...]:
    values = numbers(flag, text, int)
    return values[0] if len(values) == 1 else values


def padding(text: str, rank: int) -> Any:
    """A name, or for all axes or for each one a number or `before:after`."""
    if text.isalpha():
        return text
    if not re.fullmatch(r"-?\d+(:-?\d+)?(,-?\d+(:-?\d+)?)*", text):
        raise InvalidArgument(f"--padding takes same, valid, or N or BEFORE:AFTER for all axes or each; got {text!r}")
    entries = [numbers("--padding", entry, int, ":") for entry in text.split(",")]
    pairs = tuple((entry[0], entry[-1]) for entry in entries)
    return pairs * rank if len(pairs) == 1 else pairs


def activation(text: str) -> Activation:
    """`name`, or `name:alpha:beta:gamma` with as many parameters as it takes."""
    name, colon, rest = text.partition(":")
    most = len(DEFAULTS[checks.one_of("--activation", name, DEFAULTS)])
    parameters = numbers(f"--activation {name}", rest, float, ":") if colon else ()
    if len(parameters) > most:
        raise InvalidArgument(f"--activation {name} takes at most {most} parameters, got {text!r}")
    return Activation(name, *parameters)


def dtype(text: str, flag: str = "--dtype", allowed: Collection[str] = DTYPES) -> DType:
    return ALL_DTYPES[checks.one_of(flag, text, allowed)]


def optional_dtype(text: str | None, flag: str, allowed: Collection[str] = ALL_DTYPES) -> DType | None:
    return None if text is None else dtype(text, flag, allowed)


def device(text: str) -> Device:
    if text == "cpu":
        return CPU
    if gpu := re.fullmatch(r"(?:cuda|gpu)(?::(\d{1,4}))?", text):
        return Device("gpu", int(gpu[1] or 0))
    raise InvalidArgument(f"--device must be cpu, cuda or cuda:N; got {text!r}")


def threads(count: int | None) -> int | None:
    """Without `--threads`, the setting stays as it is."""
    return settings.current().threads if count is None else checks.integer("--threads", count, 1, settings.MOST_THREADS)


def names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip() for name in text.split(",")))


def pairs(flag: str, text: str) -> tuple[tuple[str, str], ...]:
    if not re.fullmatch(r"([^=,]+=[^=,]+(,|$))*", text):
        raise InvalidArgument(f"{flag} takes NAME=VALUE, with commas between several; got {text!r}")
    return tuple(re.findall(r"([^=,]+)=([^=,]+)", text))


def span(flag: str, text: str) -> tuple[int, int] | None:
    if not text:
        return None
    ends = [checks.integer(f"each end of {flag}", end, -(2**15), 2**15) for end in numbers(flag, text, int, ":")]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise InvalidArgument(f"{flag} takes LOW:HIGH, got {text!r}")
    return ends[0], ends[1]


def directions(text: str) -> tuple[str, ...]:
    every = ("forward", "data", "weights")
    given = [checks.one_of("each of --direction", name, (*every, "all")) for name in names(text)]
    return every if "all" in given else tuple(given)


def matching(layers: list[Layer], match: str) -> list[Layer]:
    wanted = pattern("--match", match)
    if chosen := [layer for layer in layers if wanted.search(layer.name)]:
        return chosen
    raise InvalidArgument(f"--match {match!r} is in no layer's name; --list shows the names")


def check_apart(flag: str, output: Path | None, inputs: Iterable[str | Path]) -> None:
    """Refuses an output file that is also an input."""
    if output and output.exists() and any(Path(each).exists() and output.samefile(each) for each in inputs):
        raise InvalidArgument(f"{flag} {output} would overwrite an input")
