"""Primitives with several results, with arrays that they update in place, or with arguments that hold arrays."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from dnnkit.core import foreign
from dnnkit.core.arrays import addresses, allocator, assign, is_tensor, to_numpy
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.overlap import overlaps, overlaps_itself
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Kernel, OpenKernel, Problem
from dnnkit.dispatch.primitive import Primitive
from dnnkit.dispatch.runner import Runner


class CompositeProblem(Problem, Protocol):
    @property
    def results(self) -> Mapping[str, ArraySpec]:
        """Those to allocate beside `out`. A kernel finds them after `out`, in this order."""


class Outcome(NamedTuple):
    problem: Any
    results: dict[str, Any]  # with "out"
    overwritten: str | None  # the first input that `out` was


@dataclass(frozen=True, kw_only=True, eq=False)
class Composite(Primitive):
    """Its `arrays`, `options` and `parameters` name what `flatten` gives.

    Its reference takes the results too, and gives the values to write, by their places among all those arrays.
    """

    bundles: tuple[str, ...] = ()  # the function's arguments that `flatten` takes apart
    flatten: Callable[[dict[str, Any]], dict[str, Any]] = lambda arguments: arguments
    assemble: Callable[[Outcome, dict[str, Any]], Any]  # what the function returns; it also gets the flat arguments

    def invoke(self, arguments: dict[str, Any]) -> Any:
        """Takes all of the function's arguments, by name."""
        flat = self.flatten(arguments)
        return self.assemble(self.call(*self.sort(flat)), flat)

    def problem(self, specs: dict[str, ArraySpec | None], options: Sequence[Any]) -> Problem:
        problem = super().problem(specs, options)
        for name in self.updated:
            if (spec := specs[name]) and overlaps_itself(spec):
                raise InvalidArgument(f"{name} may overlap itself: it has strides {spec.strides} in bytes")
        return problem

    def hand_back(self, result: Outcome, arrays: Sequence[Any]) -> Outcome:
        foreign.finish_with(arrays, result.results["out"])
        given = {} if arrays[-1] is None else {"out": arrays[-1]}
        made = {
            name: foreign.hand_back(array, arrays[0]) for name, array in result.results.items() if name not in given
        }
        return result._replace(results=made | given)

    def _has_work(self, problem: CompositeProblem) -> bool:
        return problem.bytes_moved > 0

    def _runner(
        self,
        problem: CompositeProblem,
        name: str,
        variant: str,
        kernel: Kernel | OpenKernel,
        arrays: Sequence[Any],
        specs: dict[str, ArraySpec | None],
    ) -> Runner:
        return _Several(problem, name, variant, kernel, self, arrays, specs)

    def _reference_kernel(self, problem: Problem) -> Kernel | OpenKernel:
        def run(arrays: Sequence[Any], *checked: Any) -> None:
            on_host = [None if array is None else to_numpy(array) for array in arrays]
            for place, values in self.reference(problem, on_host, *checked).items():
                with np.errstate(over="ignore"):
                    assign(arrays[place], np.asarray(values).astype(on_host[place].dtype))

        return self._kernel_of(run)


class _Several(Runner):
    def __init__(
        self,
        problem: CompositeProblem,
        algorithm: str,
        variant: str,
        kernel: Kernel | OpenKernel,
        primitive: Composite,
        arrays: Sequence[Any],
        specs: dict[str, ArraySpec | None],
    ) -> None:
        super().__init__(problem, algorithm, variant, kernel)
        self._may_be_out, self._given = primitive.may_be_out, len(arrays) - (arrays[-1] is None)
        made = ({"out": problem.out} if arrays[-1] is None else {}) | dict(problem.results)
        self._allocators = [allocator(arrays[0], spec, spec.order) for spec in made.values()]
        self._names = "out", *problem.results

        present = [(place, name, spec) for place, (name, spec) in enumerate(specs.items()) if spec is not None]
        written = [each for each in present if each[1] in (*primitive.updated, "out")]
        self._tensors = [place for place, _, _ in written if is_tensor(arrays[place])]
        self._ndarrays = [(place, name) for place, name, _ in written if place not in self._tensors]
        # For each written array and each other one, the distances at which their spans meet.
        self._pairs = [
            (place, other, its.span[0] - spec.span[1], its.span[1] - spec.span[0], (name, spec, its_name, its))
            for place, name, spec in written
            for other, its_name, its in present
            if other != place and spec.size and its.size
        ]

    def run(self, arrays: Sequence[Any]) -> Outcome:
        first = len(arrays) - 1
        arrays = [*arrays[: self._given], *[allocate() for allocate in self._allocators]]
        at, overwritten = addresses(arrays), None
        for place, other, nearest, farthest, pair in self._pairs:
            if nearest < at[place] - at[other] < farthest:
                same = self._check_overlap(at[place] - at[other], *pair)
                overwritten = overwritten or same
        for place, name in self._ndarrays:
            if not arrays[place].flags.writeable:
                raise InvalidArgument(f"{name} is read-only")
        self._launch(arrays, at)
        for place in self._tensors:
            sys.modules["torch"].autograd.graph.increment_version(arrays[place])
        return Outcome(self.problem, dict(zip(self._names, arrays[first:])), overwritten)

    def _check_overlap(self, distance: int, name: str, spec: ArraySpec, other: str, its: ArraySpec) -> str | None:
        """Gives the other's name if `out` is exactly that array."""
        same = distance == 0 and (spec.strides, spec.dtype) == (its.strides, its.dtype)
        if same and name == "out" and other in self._may_be_out:
            return other
        if overlaps(its, spec, distance):
            allowed = f"; it may be exactly {' or '.join(self._may_be_out)}" * (name == "out" and any(self._may_be_out))
            raise InvalidArgument(f"{name} overlaps {other}{allowed}")
        return None
