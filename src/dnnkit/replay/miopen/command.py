"""One MIOpenDriver command: its type, its flags, and the jobs made from it."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dnnkit.core.checks import LARGEST_OPTION
from dnnkit.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from dnnkit.core.errors import InvalidArgument
from dnnkit.profiler.workload import Layer
from dnnkit.replay import building, words
from dnnkit.replay.job import Job, Overrides, Refusal
from dnnkit.replay.miopen.output import Lines

FLOAT_SUFFIXES = {
    **dict.fromkeys(("", "fp32"), FLOAT32),
    **dict.fromkeys(("fp16", "fp16fp32"), FLOAT16),
    **dict.fromkeys(("bfp16", "bfp16fp32"), BFLOAT16),
    "fp64": FLOAT64,
}

# A table of flags has, between commas, each one's letter, its long name and any default.
COMMON = "F forw 0, i iter 10, V verify 1, t time 1, w wall 0"
SHAPE = "n batchsize 100, c in_channels 3, H in_h 32, W in_w 32"

_FILES = ("in_data", "out_data", "weights", "in_bias", "dout_data", "dump_root", "dump_output", "gen_file")
_LEADING_DIGITS = re.compile(r"[-+]?\d+", re.ASCII)


class _Table(NamedTuple):
    names: dict[str, str]  # the long name of each spelling
    defaults: dict[str, str]


@functools.cache
def _table(text: str) -> _Table:
    entries = [entry.split() for entry in f"{COMMON}, {text}".split(", ")]
    names = {spelling: long for short, long, *_ in entries for spelling in (f"-{short}", f"--{long}")}
    return _Table(names, {long: "".join(default) for _, long, *default in entries})


@dataclass(frozen=True)
class Command:
    base: str
    suffix: str
    words: Sequence[str]
    text: str
    overrides: Overrides
    logged: bool

    @property
    def dtype(self) -> DType:
        return FLOAT_SUFFIXES[self.suffix]

    def flags(self, table: str) -> "Flags":
        names, defaults = _table(table)
        spellings = self.words[::2]
        if unknown := next((word for word in spellings if word not in names), None):
            hint = "; a flag and its value are two words" * (unknown.partition("=")[0] in names)
            raise InvalidArgument(f"{self.base} has no flag {unknown!r}{hint}")
        if len(self.words) % 2:
            raise InvalidArgument(f"{spellings[-1]} needs a value")
        return Flags(self, dict(zip(map(names.get, spellings), self.words[1::2])), defaults)


@dataclass(frozen=True)
class Flags:
    command: Command
    given: Mapping[Any, str]
    defaults: Mapping[str, str]

    def __getitem__(self, name: str) -> str:
        return self.given.get(name, self.defaults[name])

    def integer(self, name: str, least: int = 0, most: int = LARGEST_OPTION) -> int:
        digits = _LEADING_DIGITS.match(self[name])
        return words.integer(f"--{name}", digits[0] if digits else self[name], least, most)

    def integers(self, name: str, least: int) -> list[int]:
        return [words.integer(f"each of --{name}", word, least) for word in self[name].removesuffix(",").split(",")]

    def switch(self, name: str) -> bool:
        return bool(self.integer(name, 0, 1))

    def real(self, name: str) -> float:
        return words.real(f"--{name}", self[name])

    def chosen(self, name: str, choices: Mapping[str, words.Choice]) -> words.Choice:
        return words.chosen(f"--{name}", self[name], choices)

    def shape(self, axes: str = "hw") -> tuple[int, ...]:
        names = "batchsize", "in_channels", *(f"in_{axis}" for axis in axes)
        return self.command.overrides.batched([self.integer(name, 1) for name in names])

    def directions(self, *names: str) -> list[str]:
        """--forw has a bit for each, and 0 is all."""
        mask = self.integer("forw", 0, 2 ** len(names) - 1)
        return [name for bit, name in enumerate(names) if not mask or mask >> bit & 1]

    def job(self, part: Layer | Refusal, label: str, note: str | None = None, **options: Any) -> Job:
        """`label` is what the driver's output calls it."""
        files = [f"--{name}" for name in _FILES if self.given.get(name, "0") != "0"]
        notes = [note, f"no file is read or written, so {' and '.join(files)} had no effect" if files else None]
        options["no_time"] = not self.integer("time")
        return Job((part,), Lines(label), tuple(options.items()), note="; ".join(filter(None, notes)) or None)


def layout(name: str, word: str, rank: int) -> str:
    """From letters such as NHWC."""
    letters = "NC" + "DHW"[5 - rank :]
    if sorted(word) != sorted(letters):
        raise InvalidArgument(f"{name} must be the letters {letters} in some order, got {word!r}")
    return building.layout_of([letters.index(letter) for letter in word])
