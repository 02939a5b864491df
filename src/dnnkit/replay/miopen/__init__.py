"""MIOpenDriver, as people type it and as MIOpen logs it."""

import re
from collections.abc import Sequence

from dnnkit.replay.job import Job, Overrides, UnknownCommand
from dnnkit.replay.miopen import convolution, layers, normalization, pooling, recurrent
from dnnkit.replay.miopen.command import FLOAT_SUFFIXES, Command

_PARSERS = {
    "conv": convolution.parse,
    "bnorm": normalization.parse,
    "pool": pooling.parse,
    "softmax": layers.softmax,
    "lrn": layers.lrn,
    "activ": layers.activation,
    "dropout": layers.dropout,
    "rnn": recurrent.parse,
}
_BASE = re.compile(f"({'|'.join(_PARSERS)})(.*)")


def parse(words: Sequence[str], text: str, overrides: Overrides, *, logged: bool) -> list[Job]:
    """A job for each direction. Lines that MIOpen has `logged` differ in places from those that its driver reads."""
    found = _BASE.fullmatch(first := "".join(words[:1]))
    if not found or found[2] not in (*FLOAT_SUFFIXES, *convolution.OTHER_SUFFIXES * (found[1] == "conv")):
        raise UnknownCommand(
            f"MIOpenDriver's command must be one of {', '.join(_PARSERS)}, with any type suffix; got {first!r}"
        )
    return _PARSERS[found[1]](Command(found[1], found[2], words[1:], text, overrides, logged))
