"""What a dropout or its gradient computes, without its data."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from dnnkit.core import checks, operands
from dnnkit.core.command_lines import array_line, changed
from dnnkit.core.dtypes import BOOLEAN
from dnnkit.core.operands import Given
from dnnkit.core.spec import ArraySpec, dense_strides
from dnnkit.ops.dropout.generators import GENERATORS


class Chances(NamedTuple):
    """The checked parameters of a call."""

    scale: float  # of what is kept. It is 0 for p = 1, and then nothing is kept, whatever the mask or the draws.
    least_kept: int  # the lowest 32-bit draw that keeps its element
    seed: int
    offset: int  # the first element's position in the stream


@dataclass(frozen=True, kw_only=True)
class DropoutProblem:
    """out = mask ? x * scale : 0, which going backward serves dy. `out` may be exactly x.

    A kernel's arrays are x, mask and out. If it `draws`, that mask is None, and the one to write follows `out`.
    """

    x: ArraySpec
    mask: ArraySpec
    out: ArraySpec
    generator: str | None  # None if the mask is given
    backward: bool = False

    @classmethod
    def parse(cls, *, x: Given, mask: Given = None, out: Given = None, generator: Any) -> Self:
        x, generator = operands.operand("x", x), checks.one_of("generator", generator, GENERATORS)
        out = operands.result(out, x)
        if mask is None:
            return cls(x=x, mask=ArraySpec.dense(x.shape, x.order, BOOLEAN, x.device), out=out, generator=generator)
        return cls(x=x, mask=operands.companion("mask", mask, "x", x, [BOOLEAN]), out=out, generator=None)

    @classmethod
    def parse_backward(cls, *, dy: Given, mask: Given, out: Given = None) -> Self:
        dy = operands.operand("dy", dy)
        mask = operands.companion("mask", mask, "dy", dy, [BOOLEAN])
        return cls(x=dy, mask=mask, out=operands.result(out, dy), generator=None, backward=True)

    @staticmethod
    def parameters(*, p: Any, seed: Any = 0, offset: Any = 0) -> Chances:
        scale, least_kept = _odds(checks.between("p", p, 0, 1))
        seed, offset = checks.integer("seed", seed, 0, 2**64 - 1), checks.integer("offset", offset, 0, 2**63 - 1)
        return Chances(scale, least_kept, seed, offset)

    @property
    def draws(self) -> bool:
        return self.generator is not None

    @property
    def draw_strides(self) -> tuple[int, ...]:
        """How far a step along each dimension moves in the stream."""
        return dense_strides(self.x.shape, tuple(range(len(self.x.shape))), 1)

    @property
    def results(self) -> dict[str, ArraySpec]:
        return {"mask": self.mask} if self.draws else {}

    @property
    def operations(self) -> int:
        return self.x.size

    @property
    def bytes_moved(self) -> int:
        return 2 * self.x.nbytes + self.mask.nbytes

    def command_line(self) -> str:
        words = changed([("generator", self.generator, "philox")]) if self.draws else ["--masked"] * (not self.backward)
        return array_line("dropout" + "_backward" * self.backward, self.x, words)


@functools.lru_cache(maxsize=256)
def _odds(p: float) -> tuple[float, int]:
    """A draw v keeps its element if (v + 1) / 2 ** 32 is over p, with both rounded to float32, as in MIOpen."""
    rounded = np.float32(p)
    if rounded == 1:
        return 0.0, 0
    halfway = math.floor((float(rounded) + float(np.nextafter(rounded, np.float32(2)))) * 2**31)
    return 1 / (1 - p), halfway - bool(np.float32(halfway / 2**32) > rounded)
