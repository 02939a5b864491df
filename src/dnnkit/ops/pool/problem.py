"""What a pooling or its gradient computes, without its data."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from dnnkit.core import checks, operands
from dnnkit.core.command_lines import array_line, changed, geometry_flags, one_or_each, switched
from dnnkit.core.dtypes import DTYPES, INT8, INT32, INT64, UINT8, DType, as_dtype
from dnnkit.core.epilogue import Epilogue
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.operands import Given
from dnnkit.core.spec import MOST_ELEMENTS, ArraySpec
from dnnkit.ops.pool import windows
from dnnkit.ops.pool.windows import POINT, Windows

INDEX_TYPES = (INT64, INT32)
MAX_TYPES = (*DTYPES.values(), INT8, UINT8)


@dataclass(frozen=True, kw_only=True)
class PoolProblem:
    """A kernel's arrays are:

    forward: x and out, then the indices to write if there are any;
    backward: dy, then the indices if it is a max pooling's, then out.

    The maximum is the first of equal values, in C order. With `propagate_nan` the last NaN wins, as in PyTorch, and
    without it NaN counts as -inf. A window without a cell gives the type's lowest finite value and index -1, or an
    average of 0. Backward ignores an index that is not a cell of its window.
    """

    mode: str  # "max" or "avg"
    backward: bool
    image: ArraySpec  # x, or dx
    pooled: ArraySpec  # y, or dy
    indices: Given = None  # shaped like `pooled`; flat within one N, C plane of the image
    axes: tuple[Windows, ...]
    adaptive: bool = False
    ceil_mode: bool = False
    count_padding: bool = True
    propagate_nan: bool = True
    epilogue: Epilogue

    @classmethod
    def parse(cls, *, mode: str, x: Given, out: Given = None, blend: Any, **options: Any) -> Self:
        x = operands.operand("x", x, MAX_TYPES if mode == "max" else DTYPES.values())
        geometry = _geometry("x", x.shape, options)
        pooled = operands.result(out, x, (*x.shape[:2], *(axis.output for axis in geometry["axes"])))
        epilogue = Epilogue.parse(None, blend, x.dtype, has_out=out is not None)
        if x.dtype.is_integer and (epilogue.alpha, epilogue.beta) != (1, 0):
            raise InvalidArgument(f"blend={blend!r} needs a floating type, and x has type {x.dtype}")
        problem = cls(mode=mode, backward=False, image=x, pooled=pooled, epilogue=epilogue, **geometry)
        if mode == "max":
            dtype = as_dtype("index_dtype", options["index_dtype"], INDEX_TYPES)
            if checks.flag("return_indices", options["return_indices"]):
                indices = ArraySpec.dense(pooled.shape, x.order, _holding("index_dtype", dtype, x.shape), x.device)
                return replace(problem, indices=indices)
        return problem

    @classmethod
    def parse_backward(
        cls, *, mode: str, dy: Given, indices: Given = None, out: Given = None, x_shape: Any, blend: Any, **options: Any
    ) -> Self:
        dy, x_shape = operands.operand("dy", dy), checks.shape("x_shape", x_shape, MOST_ELEMENTS)
        if len(dy.shape) != len(x_shape):
            raise InvalidArgument(f"dy has shape {dy.shape}, whose dimensions are not those of x_shape {x_shape}")
        geometry = _geometry("x_shape", x_shape, options if "window" in options else {"output_size": dy.shape[2:]})
        if dy.shape != (expected := (*x_shape[:2], *(axis.output for axis in geometry["axes"]))):
            raise InvalidArgument(f"dy must have shape {expected}, which pooling {x_shape} gives; got {dy.shape}")
        if mode == "max":
            indices = operands.companion("indices", indices, "dy", dy, INDEX_TYPES)
            _holding("indices", indices.dtype, x_shape)
        epilogue = Epilogue.parse(None, blend, dy.dtype, has_out=out is not None)
        image = operands.result(out, dy, x_shape)
        return cls(mode=mode, backward=True, image=image, pooled=dy, indices=indices, epilogue=epilogue, **geometry)

    @property
    def source(self) -> ArraySpec:
        """x, or dy."""
        return self.pooled if self.backward else self.image

    @property
    def out(self) -> ArraySpec:
        return self.image if self.backward else self.pooled

    @property
    def results(self) -> dict[str, ArraySpec]:
        return {"indices": self.indices} if self.indices and not self.backward else {}

    @property
    def volume(self) -> tuple[Windows, ...]:
        """Depth, height and width."""
        return (POINT,) * (3 - len(self.axes)) + self.axes

    @property
    def taps(self) -> int:
        """The most cells of the image that a window has."""
        return math.prod(min(each.axis.window, each.size) for each in self.axes)

    @property
    def operations(self) -> int:
        return self.pooled.size * self.taps

    @property
    def bytes_moved(self) -> int:
        arrays = self.image, self.pooled, self.indices, self.out if self.epilogue.beta else None
        return sum(array.nbytes for array in arrays if array)

    @property
    def name(self) -> str:
        return "adaptive_" * self.adaptive + f"{self.mode}_pool" + "_backward" * self.backward

    def command_line(self) -> str:
        if self.adaptive:
            flags = [("output-size", one_or_each([each.output for each in self.axes]), "1")]
        else:
            axes = [each.axis for each in self.axes]
            window, (stride, *others) = one_or_each([axis.window for axis in axes]), geometry_flags(axes)
            flags = [("window", window, ""), (*stride[:2], window), *others]
        flags.append(("index-dtype", self.indices.dtype.name if self.indices else "int64", "int64"))
        switches = [
            ("ceil-mode", self.ceil_mode, False),
            ("count-padding", self.count_padding, True),
            ("propagate-nan", self.propagate_nan, True),
            ("return-indices", bool(self.results), False),
        ]
        return array_line(self.name, self.image, changed(flags) + switched(switches), self.epilogue)


def _geometry(name: str, shape: tuple[int, ...], options: dict[str, Any]) -> dict[str, Any]:
    """The fields that follow from the image's shape and the options."""
    if not 3 <= len(shape) <= 5:
        raise InvalidArgument(f"{name} must have dimensions N, C and 1 to 3 spatial ones, got shape {shape}")
    if 0 in shape[2:]:
        raise InvalidArgument(f"{name} has an empty spatial dimension: {shape}")
    names = "ceil_mode", "count_padding", "propagate_nan"
    fields: dict[str, Any] = {each: checks.flag(each, options[each]) for each in names if each in options}
    if "output_size" in options:
        return fields | {"axes": windows.adaptive(shape[2:], options["output_size"]), "adaptive": True}
    given = (options[each] for each in ("window", "stride", "padding", "dilation"))
    return fields | {"axes": windows.sliding(shape[2:], *given, ceil_mode=fields["ceil_mode"])}


def _holding(name: str, dtype: DType, x_shape: tuple[int, ...]) -> DType:
    if (cells := math.prod(x_shape[2:])) > dtype.limits[1]:
        raise InvalidArgument(f"{name} must be int64 for a plane of {cells} cells, got {dtype}")
    return dtype
