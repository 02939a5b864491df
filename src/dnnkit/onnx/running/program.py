"""A graph's steps for inputs of given shapes, and the instances that run them."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from dnnkit.core.arrays import assign
from dnnkit.core.errors import InvalidArgument
from dnnkit.dispatch.composite import Composite
from dnnkit.dispatch.plan import bind_all
from dnnkit.dispatch.runner import Writing
from dnnkit.onnx.builder import Builder, Step, replaced
from dnnkit.onnx.graph import Graph, Node, blaming
from dnnkit.onnx.operators import lower
from dnnkit.onnx.running import arena
from dnnkit.onnx.running.devices import Host
from dnnkit.onnx.tensors import Tensor
from dnnkit.onnx.values import check_indices
from dnnkit.ops.copy.api import copy


class Program:
    """The inputs named in `known` count as constants."""

    def __init__(self, graph: Graph, device: Host, inputs: Mapping[str, np.ndarray], known: Collection[str]) -> None:
        builder, self.device = Builder(device.pack), device
        self.inputs = {name: _input(name, array) for name, array in inputs.items() if name not in known}
        values = graph.constants | {name: inputs[name].copy() for name in known} | self.inputs
        for node in graph.nodes:
            values |= lower(builder, node, values)
        self.outputs = [_contiguous(builder, name, values[name]) for name in graph.outputs]
        self.steps, self._index_limits = builder.steps, builder.index_limits
        results = [each for each in self.outputs if isinstance(each, Tensor)]
        self.starts, self.arena_bytes = arena.place(list(self.inputs.values()), self.steps, results)
        self._idle: list[Instance] = []  # one for each caller that has run beside others

    def run(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        for name, size in self._index_limits:
            with blaming(f"the input {name!r}"):
                check_indices(inputs[name], size)
        with self.instance() as instance:
            return instance.run(inputs)

    def reference(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """The outputs, by the primitives' NumPy definitions."""
        return Instance(self, "reference").run(inputs)

    @contextmanager
    def instance(self) -> Iterator["Instance"]:
        instance = None
        with suppress(IndexError):
            instance = self._idle.pop()
        instance = instance or Instance(self)
        try:
            yield instance
        finally:
            self._idle.append(instance)


class Call(NamedTuple):
    """A step, on real arrays."""

    node: Node
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    problem: Any
    run: Callable[[], object]


class Instance:
    """An arena, with every kernel chosen, compiled and bound to its addresses. It serves one caller at a time."""

    def __init__(self, program: Program, algorithm: str = "auto") -> None:
        device = self._device = program.device
        try:
            memory = device.arena(program.arena_bytes)
        except (MemoryError, ValueError):
            raise InvalidArgument(f"for these shapes the model needs {program.arena_bytes:,} bytes") from None

        def real(value: Any) -> Any:
            is_tensor = isinstance(value, Tensor)
            return device.view(memory, program.starts[value.owner], value) if is_tensor else device.place(value)

        self._inputs = {name: real(tensor) for name, tensor in program.inputs.items()}
        self._outputs = [real(each) if isinstance(each, Tensor) else each for each in program.outputs]
        self.calls = [_bound(step, real, algorithm) for step in program.steps]
        self._runs = [call.run for call in self.calls]

    def run(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        for name, view in self._inputs.items():
            assign(view, inputs[name])
        for run in self._runs:
            run()
        return [self._device.fetch(each) for each in self._outputs]


def _input(name: str, array: np.ndarray) -> Tensor:
    tensor = Tensor(array.shape, array.dtype)
    tensor.sources, tensor.may_move = frozenset({name}), False
    return tensor


def _contiguous(builder: Builder, name: str, value: Any) -> Any:
    if not isinstance(value, Tensor) or value.is_contiguous:
        return value
    builder.node = Node("Identity", name, [], [], {}, 0)
    return builder.copied(value)


def _bound(step: Step, real: Callable[[Any], Any], algorithm: str) -> Call:
    arguments, keywords, others = replaced((step.arguments, step.keywords, step.others), Tensor | np.ndarray, real)
    keywords["algorithm"] = algorithm
    with blaming(step.node):
        if isinstance(step.keywords.get("lengths"), Tensor):  # Planning reads them, before any run has written them.
            keywords["lengths"][...] = 0
        primitive, arrays, options, parameters = bind_all(step.function, arguments, keywords)
        runner = primitive.bind(primitive.runner(arrays, options, parameters), parameters)
    if isinstance(primitive, Composite):
        run = functools.partial(
            _with_others, step.node, functools.partial(step.function, *arguments, **keywords), others
        )
        return Call(step.node, step.function, arguments, keywords, runner.problem, run)
    assert isinstance(runner, Writing)
    return Call(step.node, step.function, arguments, keywords, runner.problem, runner.pinned(arrays))


def _with_others(node: Node, call: Callable[[], Any], others: dict[int, Any]) -> None:
    """A primitive allocates its further results itself."""
    try:
        results = call()
    except InvalidArgument as error:
        raise InvalidArgument(f"{node}: {error}") from None
    for place, view in others.items():
        copy(results[place], out=view)
