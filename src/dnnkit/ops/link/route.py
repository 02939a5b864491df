"""Kernels that run in turn on named arrays, laid out once so that a call only allocates and launches."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from dnnkit.core.arrays import addresses, allocator, describe, signatures
from dnnkit.core.forking import import_module
from dnnkit.core.settings import chosen
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Candidate, Run
from dnnkit.dispatch.primitive import COMPOUND_PLANS, MOST_PLANS, Primitive

Build = Callable[[], Callable[[float], Run]]  # compiles, and gives what binds a momentum
Call = Callable[[Sequence[Any], float], Sequence[Any]]  # from the arguments and the momentum to the results


class Route:
    """A name that has no spec stands for None."""

    def __init__(self, given: Mapping[str, ArraySpec | None], results: tuple[str, ...]) -> None:
        self.specs = {name: spec for name, spec in given.items() if spec}
        self._given, self._results = tuple(given), results
        self._made: dict[str, tuple[int, ...]] = {}  # each with the order of its dimensions
        self._rows: dict[str, tuple[str, int]] = {}
        self._parts: list[tuple[Build, Sequence[str]]] = []

    def make(self, name: str, spec: ArraySpec, order: tuple[int, ...] = ()) -> ArraySpec:
        self._made[name] = order or spec.order
        return self.specs.setdefault(name, spec)

    def name_rows(self, matrix: str, names: Sequence[str]) -> None:
        """Kernels get only their addresses."""
        spec = self.specs[matrix]
        for index, name in enumerate(names):
            self.specs[name] = ArraySpec.dense(spec.shape[1:], (0,), spec.dtype, spec.device)
            self._rows[name] = matrix, index * spec.strides[0]

    def add(self, build: Build, *names: str) -> None:
        self._parts.append((build, names))

    def offer(self, primitive: Primitive, *names: str, **options: Any) -> tuple[Any, Candidate]:
        return primitive.offer(dict(zip(primitive.arrays, map(self.specs.get, names))), **options)

    def add_offer(self, candidate: Candidate, *names: str) -> None:
        def build() -> Callable[[float], Run]:
            run = candidate.build().run
            return lambda momentum: run

        self.add(build, *names)

    def call(self, primitive: Primitive, *names: str, **options: Any) -> None:
        self.add_offer(self.offer(primitive, *names, **options)[1], *names)

    def build(self) -> Callable[[float], list[Run]]:
        """A GPU's kernels compile side by side, and nothing waits for them yet."""
        with _side_by_side(self):
            binders = [build() for build, _ in self._parts]
            bound = functools.lru_cache(maxsize=8)(lambda momentum: [bind(momentum) for bind in binders])
            bound(0.0)
        return bound

    def finish(self, like: Any) -> Call:
        bound = self.build()
        allocators = [allocator(like, self.specs[name], order) for name, order in self._made.items()]
        places = {name: place for place, name in enumerate((*self._given, *self._made, "", *self._rows))}
        rows, no_arrays = [(places[matrix], offset) for matrix, offset in self._rows.values()], [None] * len(self._rows)

        def picker(names: Sequence[str]) -> Any:
            return operator.itemgetter(*(places.get(name, places[""]) for name in names))

        pickers, results = [picker(names) for _, names in self._parts], picker(self._results)

        def call(given: Sequence[Any], momentum: float) -> Sequence[Any]:
            arrays = [*given, *[allocate() for allocate in allocators], None]
            at = addresses(arrays)
            at += [at[matrix] + offset for matrix, offset in rows]
            arrays += no_arrays
            for run, pick in zip(bound(momentum), pickers):
                run(pick(arrays), list(pick(at)))
            return results(arrays)

        return call


def _side_by_side(route: Route) -> AbstractContextManager[None]:
    on_gpu = any(spec.device.kind == "gpu" for spec in route.specs.values())
    return import_module("dnnkit.backends.gpu.launch").deferred() if on_gpu else nullcontext()


def planned(
    lay_out: Callable[..., Route], names: Sequence[str], arrays: Sequence[Any], options: tuple[Any, ...]
) -> Call:
    """`lay_out` takes the arrays' specs by name, and the options."""
    key = lay_out, options, chosen.get(), *signatures(arrays)
    if (call := COMPOUND_PLANS.get(key)) is None:
        specs = {name: None if array is None else describe(name, array) for name, array in zip(names, arrays)}
        call = lay_out(specs, *options).finish(next(array for array in arrays if array is not None))
        if len(COMPOUND_PLANS) >= 2 * MOST_PLANS:
            COMPOUND_PLANS.clear()
        COMPOUND_PLANS[key] = call
    return call
