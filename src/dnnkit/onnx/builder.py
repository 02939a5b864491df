"""Turning nodes into steps, for inputs of known shapes.

A value is a Tensor, or a NumPy array if it is known already. Work on known values alone is done at once, so the code
that lowers an operator also folds it.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dnnkit.core.arrays import Packed
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.spec import channels_last_order
from dnnkit.dispatch.plan import bind_all
from dnnkit.onnx import elements, limits
from dnnkit.onnx.graph import Node
from dnnkit.onnx.tensors import Shape, Tensor
from dnnkit.ops.copy.api import copy

Value = Any  # a Tensor, a NumPy array, or for weights a Packed


@dataclass(eq=False)
class Step:
    """One call of a primitive."""

    node: Node
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]  # with `out`
    others: dict[int, Tensor] = field(default_factory=dict)  # for its further results, by their places
    may_overwrite: Sequence[Value] = ()

    @property
    def tensors(self) -> list[Tensor]:
        return [*leaves((self.arguments, self.keywords), Tensor), *self.others.values()]


class NeedsValues(Exception):
    """The steps depend on the values of these inputs, and not only on their shapes."""

    def __init__(self, names: frozenset[str], node: Node) -> None:
        self.names, self.node = names, node


class Builder:
    def __init__(self, pack: Callable[[np.ndarray], Packed]) -> None:
        self.pack = pack
        self.node: Node = Node("Identity", "", [], [], {}, 0)  # the one being lowered
        self.steps: list[Step] = []
        self.index_limits: list[tuple[str, int]] = []  # inputs that hold indices, with the size of their axis
        self._folded_bytes = 0
        self._interleaved: dict[Tensor, Tensor] = {}

    def wants(self, output: int) -> bool:
        return any(self.node.outputs[output : output + 1])

    def known(self, value: Value) -> np.ndarray:
        if isinstance(value, Tensor):
            raise NeedsValues(value.sources, self.node)
        return np.asarray(value)

    def integers(self, value: Value) -> list[int]:
        return [operator.index(each) for each in self.known(value).ravel().tolist()]

    def allow_constant(self, shape: Sequence[int], dtype: Any) -> None:
        self._folded_bytes += limits.constant_bytes(shape, dtype)
        if self._folded_bytes > limits.MOST_FOLDED_BYTES:
            raise InvalidArgument(f"the computed constants pass the limit of {limits.MOST_FOLDED_BYTES:,} bytes")

    def once(self, make: Callable[[], Any], *operands: Value) -> Any:
        """What follows from a node's constants is shared by the programs for every shape."""
        if any(isinstance(each, Tensor) for each in operands):
            return make()
        if not ((kept := self.node.derived) and all(map(operator.is_, kept[0], operands))):
            kept = self.node.derived = operands, make()
        return kept[1]

    def call(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        order: Shape | None = None,
        may_overwrite: Sequence[Value] = (),
        options: dict[str, Any] | None = None,
        **keywords: Any,
    ) -> Value:
        """The primitive's result, which it checks and sizes.

        order: that of the result in memory. () is contiguous, and by default it follows the operands.
        options: more keywords, for a primitive that has an `order` of its own.
        """
        step = Step(self.node, function, arguments, keywords | (options or {}), may_overwrite=may_overwrite)
        if any(leaves((arguments, keywords), Tensor | Packed)):
            return self._add(step, order)
        self.allow_constant((spec := _result_of(step)).shape, spec.dtype.numpy)
        return function(*arguments, **step.keywords)

    def call_for_several(
        self, function: Callable[..., Any], *arguments: Any, others: dict[int, tuple[Any, Any]], **keywords: Any
    ) -> list[Value]:
        """`others` has the shape and the type of each further result. None stands for the first one's shape."""
        first = self._add(step := Step(self.node, function, arguments, keywords), None)
        for place, (shape, dtype) in others.items():
            step.others[place] = Tensor(shape or first.shape, dtype)
            step.others[place].sources = first.sources
        return [first, *step.others.values()]

    def _add(self, step: Step, order: Shape | None) -> Tensor:
        spec, operands = _result_of(step), step.tensors
        out = Tensor(
            spec.shape, spec.dtype.numpy, order_like(spec.shape, *operands) if order is None else order or None
        )
        out.sources, step.keywords["out"] = sources_of(operands), out
        self.steps.append(step)
        return out

    def write(self, value: Value, target: Tensor) -> None:
        elements.check_runs(value.dtype)
        self.steps.append(Step(self.node, copy, (value,), {"out": target}))

    def copied(self, x: Tensor, order: Shape | None = None) -> Tensor:
        out = Tensor(x.shape, x.dtype, order)
        out.sources = x.sources
        self.write(x, out)
        return out

    def channels_last(self, x: Value) -> Value:
        order = channels_last_order(len(x.shape))
        if not isinstance(x, Tensor) or x.ndim < 3 or x.order == order:
            return x
        if x not in self._interleaved:
            self._interleaved[x] = self.copied(x, order)
        return self._interleaved[x]


def order_like(shape: Shape, *values: Value) -> Shape | None:
    """That of the largest tensor of that rank."""
    tensors = [each for each in values if isinstance(each, Tensor) and each.ndim == len(shape)]
    return max(tensors, key=lambda each: each.size).order if tensors else None


def sources_of(values: Sequence[Value]) -> frozenset[str]:
    return frozenset().union(*(each.sources for each in values if isinstance(each, Tensor)))


def leaves(nest: Any, kind: Any) -> Iterator[Any]:
    if isinstance(nest, kind):
        yield nest
    elif isinstance(nest, tuple | list | dict):
        for each in nest.values() if isinstance(nest, dict) else nest:
            yield from leaves(each, kind)


def replaced(nest: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(nest, kind):
        return function(nest)
    if isinstance(nest, dict):
        return {key: replaced(each, kind, function) for key, each in nest.items()}
    return type(nest)(replaced(each, kind, function) for each in nest) if type(nest) in (tuple, list) else nest


def _result_of(step: Step) -> Any:
    def stand_in(value: Tensor | Packed) -> np.ndarray:
        return np.broadcast_to(np.zeros((), elements.numpy_dtype(value.dtype)), value.shape)

    stand_ins = replaced((step.arguments, step.keywords), Tensor | Packed, stand_in)
    primitive, arrays, options, _ = bind_all(step.function, *stand_ins)
    return primitive.problem(primitive.describe(arrays), options).out
