"""The epilogue on vectors: out = alpha * activation(sum + residual) + beta * out. The sum holds the bias already."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.activation import activate
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import Type, Value
from dnnkit.core.dtypes import DType
from dnnkit.core.epilogue import Epilogue

if TYPE_CHECKING:
    from dnnkit.backends.cpu.runs import Run, Span


class Cell(NamedTuple):
    """A vector of sums, and where it goes."""

    total: Value
    lanes: int  # those that are stored
    out: Value
    residual: Value | None


class EpilogueForm(NamedTuple):
    """What a kernel is specialised on. The numbers themselves arrive at run time."""

    activation: str
    parameters: int
    scales: bool
    reads_out: bool

    @classmethod
    def of(cls, epilogue: Epilogue) -> Self:
        return cls(epilogue.activation.name, len(_parameters(epilogue)), epilogue.alpha != 1, epilogue.beta != 0)

    @property
    def is_exact(self) -> bool:
        """Whether its results are among its inputs, their negatives and 0, and so need no rounding."""
        return self.activation in ("identity", "relu", "abs") and not (self.scales or self.reads_out)

    def activation_parameters(self, b: KernelBuilder, type: Type) -> list[Value]:
        return [b.real(f"activation.{index}", type) for index in range(self.parameters)]

    def blend(self, b: KernelBuilder, result: Value, load_old: Callable[[], Value]) -> Value:
        if self.scales:
            result *= b.real("blend.alpha", result.type)
        return b.fma(load_old(), b.real("blend.beta", result.type), result) if self.reads_out else result

    def emit(
        self,
        b: KernelBuilder,
        cells: Sequence[Cell],
        out_dtype: DType,
        residual_dtype: DType | None = None,
        *,
        may_flush: bool = False,
    ) -> None:
        """Finish and store the cells, in order. All reads come first, so two cells may share an address."""
        parameters = self.activation_parameters(b, cells[0].total.type)
        results = []
        for total, count, out, residual in cells:
            if residual is not None and residual_dtype is not None:
                total += floats.load(b, residual_dtype, residual, count)
            result = activate(b, self.activation, total, parameters)
            results.append(self.blend(b, result, functools.partial(floats.load, b, out_dtype, out, count)))
        for cell, result in zip(cells, results):
            floats.store(b, out_dtype, result, cell.out, cell.lanes, may_flush=may_flush)

    def write_span(
        self, b: KernelBuilder, total: Value, parameters: list[Value], out: "Run", residual: "Run | None", span: "Span"
    ) -> None:
        """Likewise for one vector of a run. `parameters` are the activation's."""
        result = activate(b, self.activation, total + residual.load(b, span) if residual else total, parameters)
        out.store(b, span, self.blend(b, result, functools.partial(out.load, b, span)))


def _parameters(epilogue: Epilogue) -> tuple[float, ...]:
    return epilogue.activation.parameters + (epilogue.power_floor,) * (epilogue.activation.name == "power")


def epilogue_arguments(epilogue: Epilogue) -> dict[str, float]:
    named = {f"activation.{index}": value for index, value in enumerate(_parameters(epilogue))}
    return named | {"blend.alpha": epilogue.alpha, "blend.beta": epilogue.beta}
