"""A prepared model."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from onnx.backend.base import BackendRep, namedtupledict

from dnnkit.core import foreign, forking, settings
from dnnkit.core.errors import InvalidArgument, Unsupported
from dnnkit.onnx.builder import NeedsValues
from dnnkit.onnx.graph import Graph, Signature, listed
from dnnkit.onnx.running.devices import Host
from dnnkit.onnx.running.program import Program

MOST_PROGRAMS = 8  # each with its arenas; the one that has been idle for longest goes first
MOST_KNOWN_ELEMENTS = 4096  # of an input whose values decide the steps, as a shape or a scale does
INPUTS_NAMED = 8  # in an error


class PreparedModel(BackendRep):
    """A model that is ready to run, from `prepare`. Any number of threads may run it at once.

    inputs: the `name`, `dtype` and `shape` of each, in order.
    outputs: their names.
    """

    def __init__(self, graph: Graph, device: Host) -> None:
        self.inputs: tuple[Signature, ...] = tuple(graph.inputs)
        self.outputs: tuple[str, ...] = tuple(graph.outputs)
        self._graph, self._device, self._results = graph, device, namedtupledict("Outputs", graph.outputs)
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()
        self._known: frozenset[str] = frozenset()
        self._lock = forking.new_lock()
        if all(each.is_fixed for each in self.inputs):
            self._compile_ahead()

    def run(self, inputs: Any, **ignored: Any) -> tuple[np.ndarray, ...]:
        """The outputs, as a tuple of new NumPy arrays that also takes their names.

        inputs: a dict by name, a list in the order of the model's `inputs`, or one array.
        """
        arrays = self._checked(inputs)
        return self._results(*self._program(arrays).run(arrays))

    def program_for(self, inputs: Any) -> Program:
        return self._program(self._checked(inputs))

    def _checked(self, inputs: Any) -> dict[str, np.ndarray]:
        arrays = arrays_by_name([each.name for each in self.inputs], inputs)
        for signature, array in zip(self.inputs, arrays.values()):
            if array.dtype != signature.dtype:
                raise InvalidArgument(f"the input {signature.name!r} must be {signature.dtype}, got {array.dtype}")
            if not signature.fits(array.shape):
                raise InvalidArgument(
                    f"the input {signature.name!r} must have shape {signature.shape}, got {array.shape}"
                )
        return arrays

    def _program(self, arrays: dict[str, np.ndarray]) -> Program:
        with self._lock:
            while (key := self._key(arrays)) not in self._programs:
                try:
                    self._programs[key] = Program(self._graph, self._device, arrays, self._known)
                except NeedsValues as need:
                    self._learn(need, arrays)
            self._programs.move_to_end(key)
            if len(self._programs) > MOST_PROGRAMS:
                self._programs.popitem(last=False)
            return self._programs[key]

    def _key(self, arrays: dict[str, np.ndarray]) -> Hashable:
        return settings.current(), *((a.shape, name in self._known and a.tobytes()) for name, a in arrays.items())

    def _learn(self, need: NeedsValues, arrays: dict[str, np.ndarray]) -> None:
        if not need.names or any(arrays[name].size > MOST_KNOWN_ELEMENTS for name in need.names):
            raise Unsupported(f"{need.node}: its shape or its scale follows from the values of a tensor") from None
        self._known |= need.names

    def _compile_ahead(self) -> None:
        """So that a model's own mistakes show in `prepare`."""
        arrays = {each.name: np.broadcast_to(np.zeros((), each.dtype), each.shape) for each in self.inputs}  # type: ignore[arg-type]
        try:
            program = self._programs[self._key(arrays)] = Program(self._graph, self._device, arrays, ())
        except NeedsValues as need:
            self._learn(need, arrays)
        else:
            with program.instance():
                pass


def arrays_by_name(names: list[str], inputs: Any) -> dict[str, np.ndarray]:
    """`inputs` is a dict, a list in the order of `names`, or one array."""
    if not isinstance(inputs, Mapping):
        given = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(given) != len(names):
            raise InvalidArgument(
                f"the model's inputs are {listed(names, INPUTS_NAMED)}, but {len(given)} arrays were given"
            )
        inputs = dict(zip(names, given))
    if inputs.keys() != set(names):
        strange, missing = [name for name in inputs if name not in names], [n for n in names if n not in inputs]
        fault = f"there is no input {strange[0]!r}" if strange else f"the input {missing[0]!r} is missing"
        raise InvalidArgument(f"{fault}; the model's inputs are {listed(names, INPUTS_NAMED)}")
    return {name: foreign.to_host(f"the input {name!r}", inputs[name]) for name in names}
