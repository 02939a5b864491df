"""The positional arguments of the operations on windows: some settings, and then the sizes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dnnkit.core.errors import InvalidArgument
from dnnkit.core.geometry import Axis
from dnnkit.replay import building
from dnnkit.replay.job import Overrides
from dnnkit.replay.words import integer, switch

USUAL = ("dtype", "layout", "verify", "init", "log", "time")
FILLS = {"0": None, "1": (-5, 4), "2": None}  # by init
LISTS = {"filter": 1, "input": 1, "stride": 1, "dilation": 1, "left pad": 0, "right pad": 0}  # with their least values


class Sizes(NamedTuple):
    groups: int
    batch: int
    outputs: int  # of a group
    channels: int  # likewise
    axes: tuple[Axis, ...]

    def fields(self, overrides: Overrides) -> dict[str, Any]:
        shape = overrides.batched((self.batch, self.groups * self.channels, *(axis.size for axis in self.axes)))
        return building.geometry(self.axes) | {"input": shape, "groups": self.groups, "device": overrides.device}

    @property
    def window(self) -> tuple[int, ...]:
        return tuple(axis.window for axis in self.axes)


def numbered(name: str, word: str, choices: Sequence[Any]) -> Any:
    return choices[integer(name, word, 0, len(choices) - 1)]


def split(
    operation: str, words: Sequence[str], before: Sequence[str], after: Sequence[str] = ()
) -> tuple[dict[str, str], Sizes]:
    """Those before and after the sizes by name, and the sizes."""
    middle = words[len(before) : len(words) - len(after)]
    rank, extra = divmod(len(middle) - 5, len(LISTS))
    if extra or not 1 <= rank <= 3 or middle[0] != str(rank):
        lists = ", then ".join([", ".join(f"{name}s" for name in LISTS), *after])
        raise InvalidArgument(
            f"{operation} takes {' '.join(before)} ndim G N K C, then ndim each of {lists};"
            f" got {len(words)} arguments" + (f" with ndim {middle[0]}" if middle else "")
        )
    groups, batch, outputs, channels = (integer(name, word, 1) for name, word in zip("GNKC", middle[1:]))
    windows, sizes, *others = (
        [integer(f"each {name}", word, least) for word in middle[5 + place * rank :][:rank]]
        for place, (name, least) in enumerate(LISTS.items())
    )
    given = dict(zip(before, words)) | dict(zip(after, words[-1:]))
    return given, Sizes(groups, batch, outputs, channels, tuple(map(Axis, sizes, windows, *others)))


def switches_in(given: dict[str, str]) -> dict[str, bool]:
    choices = ("dtype", "layout", "init", "splitk")
    return {name: switch(name, word) for name, word in given.items() if name not in choices}
