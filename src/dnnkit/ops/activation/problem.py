"""What an activation or its gradient computes, without its data."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dnnkit.core import checks, operands
from dnnkit.core.activation import Activation
from dnnkit.core.command_lines import activation_text, array_line, switched
from dnnkit.core.epilogue import Epilogue
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.operands import Given
from dnnkit.core.spec import ArraySpec


@dataclass(frozen=True, kw_only=True)
class ActivationProblem:
    """A kernel's arrays are x and out, or going backward dy, x and out. `out` may be exactly one of the others."""

    dy: Given = None
    x: ArraySpec
    out: ArraySpec
    epilogue: Epilogue
    propagate_nan: bool = True  # if not, a NaN in x counts as 0
    from_output: bool = False  # whether x holds the activation's result

    @classmethod
    def parse(cls, *, x: Given, out: Given = None, activation: Any, propagate_nan: Any, blend: Any) -> Self:
        x = operands.operand("x", x)
        epilogue = Epilogue.parse(activation, blend, x.dtype, has_out=out is not None)
        propagate_nan = checks.flag("propagate_nan", propagate_nan)
        return cls(x=x, out=operands.result(out, x), epilogue=epilogue, propagate_nan=propagate_nan)

    @classmethod
    def parse_backward(
        cls, *, dy: Given, x: Given, out: Given = None, activation: Any, from_output: Any, blend: Any
    ) -> Self:
        dy = operands.operand("dy", dy)
        x = operands.companion("x", x, "dy", dy)
        epilogue = Epilogue.parse(activation, blend, x.dtype, has_out=out is not None)
        if (from_output := checks.flag("from_output", from_output)) and not epilogue.activation.output_fixes_slope:
            raise InvalidArgument(
                f"from_output=True cannot serve {epilogue.activation}, which gives one output at different slopes;"
                " pass its input as x"
            )
        return cls(dy=dy, x=x, out=operands.result(out, dy), epilogue=epilogue, from_output=from_output)

    @property
    def activation(self) -> Activation:
        """What a kernel computes with. An output that was clipped holds the bound as its type rounds it."""
        given = self.epilogue.activation
        if not self.from_output or given.name not in ("clip", "clipped_relu"):
            return given
        with np.errstate(over="ignore"):
            bounds = np.array(given.parameters).astype(self.x.dtype.accumulator.numpy).astype(self.x.dtype.numpy)
        return Activation(given.name, *map(float, bounds))

    @property
    def arrays(self) -> tuple[ArraySpec, ...]:
        return (self.x, self.out) if self.dy is None else (self.dy, self.x, self.out)

    @property
    def operations(self) -> int:
        return self.x.size

    @property
    def bytes_moved(self) -> int:
        return self.x.nbytes * (len(self.arrays) + bool(self.epilogue.beta))

    def command_line(self) -> str:
        switches = [("propagate-nan", self.propagate_nan, True), ("from-output", self.from_output, False)]
        words = ["--activation", activation_text(self.epilogue.activation), *switched(switches)]
        return array_line("activate_backward" if self.dy else "activate", self.x, words, self.epilogue)
