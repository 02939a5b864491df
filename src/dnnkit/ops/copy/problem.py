"""What a copy computes, without its data."""

from dataclasses import dataclass, replace
from typing import Any, Self

from dnnkit.core import operands
from dnnkit.core.command_lines import changed
from dnnkit.core.dtypes import as_dtype
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.any_type import EVERY_TYPE, carrier, typed_line, with_type


@dataclass(frozen=True, kw_only=True)
class CopyProblem:
    x: ArraySpec
    out: ArraySpec

    @classmethod
    def parse(cls, *, x: ArraySpec | None, out: ArraySpec | None = None, dtype: Any = None) -> Self:
        x = operands.operand("x", x, EVERY_TYPE)
        dtype = (out or x).dtype if dtype is None else as_dtype("dtype", dtype, EVERY_TYPE)
        return cls(x=x, out=operands.result(out, with_type(x, dtype)))

    @property
    def out_order(self) -> tuple[int, ...]:
        return self.out.order

    @property
    def converts(self) -> bool:
        return self.x.dtype != self.out.dtype

    @property
    def arrays(self) -> tuple[ArraySpec, ArraySpec]:
        """x and out, as a kernel sees them."""
        if self.converts:
            return self.x, self.out
        return replace(self.x, dtype=carrier(self.x.dtype)), replace(self.out, dtype=carrier(self.x.dtype))

    @property
    def operations(self) -> int:
        return self.x.size

    @property
    def bytes_moved(self) -> int:
        return self.x.nbytes + self.out.nbytes

    def command_line(self) -> str:
        return typed_line("copy", self.x, changed([("y-dtype", self.out.dtype, self.x.dtype)]))
