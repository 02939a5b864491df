"""Plans: a call checked, chosen and compiled ahead of time."""

import inspect
from collections.abc import Callable
from typing import Any

from dnnkit.core import settings
from dnnkit.core.arrays import UNKEYABLE, signatures
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.parameters import snapshot
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.composite import Composite
from dnnkit.dispatch.primitive import PRIMITIVES, Primitive, hashable


class Plan:
    """The cheapest way to repeat a call. It takes the arrays that it was planned with, in the same places.

    It keeps none of them, it freezes the settings, and any number of threads may call it at once. Of scales and zero
    points it keeps a copy, which a call may replace by giving them as the function takes them.

    algorithm, variant: the names of what was chosen.
    workspace_bytes: what a call uses beside its arguments.
    output_shape: that of the main result.
    """

    def __init__(
        self, primitive: Primitive, arrays: tuple[Any, ...], options: tuple[Any, ...], values: tuple[Any, ...]
    ) -> None:
        arrays = primitive.adopt(arrays)
        runner = primitive.runner(arrays, options, values)
        self.algorithm: str = runner.algorithm
        self.variant: str = runner.variant
        self.workspace_bytes: int = runner.workspace_bytes
        self.output_shape: tuple[int, ...] = runner.problem.out.shape
        self.problem = runner.problem

        self._primitive, self._options, self._settings = primitive, hashable(options), settings.current()
        self._specs, self._signatures = primitive.describe(arrays), signatures(arrays)
        self._run = primitive.bind(runner, values).run
        self._runner, self._values = runner, dict(zip(primitive.parameters, map(snapshot, values)))
        self._places = {name: index for index, name in enumerate(primitive.arrays)}
        # For each number of positional arrays that the function takes, the Nones that complete them.
        self._positional = primitive.positional
        self._positional_arrays = sum(name in self._places for name in self._positional)
        self._rest = {n: [None] * (len(arrays) - n) for n in range(self._positional_arrays + 1)}

    def __call__(self, *positional: Any, **named: Any) -> Any:
        values, run = self._values, self._run
        if self._positional_arrays < len(positional) <= len(self._positional):
            positional, named = (), self._by_name(positional, named)
        try:
            arrays = [*positional, *self._rest[len(positional)]]
            for name in named:
                if name in values:
                    values = values | {name: named[name]}
                elif (place := self._places[name]) >= len(positional):
                    arrays[place] = named[name]
                else:
                    self._by_name(positional, named)  # which refuses it
        except KeyError:
            if self._ends_with_planned_shape(positional):
                return self(*positional[:-1], **named)
            raise InvalidArgument(
                f"this plan takes only its arrays ({', '.join(self._given())}), placed as in the function;"
                f" got {len(positional)} by position and {list(named)} by name"
            ) from None
        try:
            planned = signatures(arrays) == self._signatures
        except UNKEYABLE:
            planned = False
        if values is not self._values:
            run = self._primitive.bind(self._runner, tuple(values.values())).run
        return run(arrays) if planned else self._run_equivalent(arrays, tuple(values.values()))

    def __repr__(self) -> str:
        return f"<dnnkit.Plan {self.problem.command_line()}: {self.algorithm} {self.variant}>"

    def _ends_with_planned_shape(self, positional: tuple[Any, ...]) -> bool:
        """A gradient's function takes a shape after its arrays, so a caller may well repeat it."""
        code, last = self._primitive.function.__code__, positional[-1] if positional else None
        if not len(self._positional) + 1 == len(positional) <= code.co_argcount or not isinstance(last, tuple | list):
            return False
        return hashable(last) == self._options[self._primitive.options.index(code.co_varnames[len(self._positional)])]

    def _by_name(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        placed = dict(zip(self._positional, positional))
        if twice := placed.keys() & named.keys():
            raise InvalidArgument(f"{min(twice)} was given both by position and by name")
        return placed | named

    def _given(self) -> list[str]:
        return [name for name, spec in self._specs.items() if spec is not None]

    def _run_equivalent(self, arrays: list[Any], values: tuple[Any, ...]) -> Any:
        """Arrays may differ in their library, their alignment, or in being packed since. All else is refused."""
        native = self._primitive.adopt(arrays)
        for name, spec in self._primitive.describe(native).items():
            planned = self._specs[name]
            if not _equivalent(spec, planned):
                raise InvalidArgument(f"{name} was planned as {_summary(planned)}, got {_summary(spec)}")
        with settings.use(self._settings):
            runner = self._primitive.runner(native, (*self._options[:-1], self.algorithm), values)
        return self._primitive.hand_back(self._primitive.bind(runner, values).run(native), arrays)


class CompositePlan(Plan):
    """It also takes the arguments that hold arrays, such as `saved`."""

    def __init__(self, primitive: Composite, arguments: dict[str, Any]) -> None:
        super().__init__(primitive, *primitive.sort(primitive.flatten(arguments)))
        self._composite = primitive
        self._open = {*primitive.arrays, *primitive.bundles, *primitive.parameters} & arguments.keys()
        self._fixed = {name: None if name in self._open else hashable(value) for name, value in arguments.items()}
        self._fixed |= {name: snapshot(arguments[name]) for name in self._open.intersection(primitive.parameters)}

    def __call__(self, *positional: Any, **named: Any) -> Any:
        primitive = self._composite
        if len(positional) > len(self._positional) or not named.keys() <= self._open:
            raise InvalidArgument(
                f"this plan takes only {', '.join(sorted(self._open))}, placed as in the function;"
                f" got {len(positional)} by position and {list(named)} by name"
            )
        flat = primitive.flatten(self._fixed | self._by_name(positional, named))
        arrays, options, values = primitive.sort(flat)
        if options != self._options:
            for name, given, planned in zip(primitive.options, hashable(options), self._options):
                if given != planned:
                    raise InvalidArgument(f"{name} was planned as {planned}, got {given}")
        try:
            planned = signatures(arrays) == self._signatures
        except UNKEYABLE:
            planned = False
        if planned:
            return primitive.assemble(primitive.bind(self._runner, values).run(arrays), flat)
        return primitive.assemble(self._run_equivalent(list(arrays), values), flat)


def _equivalent(given: ArraySpec | None, planned: ArraySpec | None) -> bool:
    if given is None or planned is None:
        return given is planned
    same_form = given.packed or given.size == 0 or (given.strides == planned.strides and not planned.packed)
    fields = ("shape", "dtype", "device", "outlier_bits")
    return same_form and all(getattr(given, field) == getattr(planned, field) for field in fields)


def _summary(spec: ArraySpec | None) -> str:
    if spec is None:
        return "absent"
    form = f"from dk.pack with outlier_bits={spec.outlier_bits}" if spec.packed else f"with strides {spec.steps}"
    return f"{spec.dtype} of shape {spec.shape} {form} on {spec.device}"


def bind(function: Any, /, *args: Any, **kwargs: Any) -> tuple[Primitive, tuple[Any, ...], tuple[Any, ...]]:
    """The primitive behind a public function, and a call's arrays and options."""
    primitive, named = _arguments(function, args, kwargs)
    return primitive, tuple(map(named.get, primitive.arrays)), tuple(map(named.get, primitive.options))


def bind_all(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Primitive, Any, Any, Any]:
    """Likewise, with bundles taken apart, and with the values of its parameters."""
    primitive, named = _arguments(function, args, kwargs)
    return primitive, *primitive.sort(primitive.flatten(named) if isinstance(primitive, Composite) else named)


def _arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Primitive, dict[str, Any]]:
    primitive = PRIMITIVES.get(function) if inspect.isfunction(function) else None
    if primitive is None:
        raise InvalidArgument(f"the first argument must be a primitive such as dk.conv, got {function!r}")
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise InvalidArgument(f"{function.__name__}: {error}") from None
    bound.apply_defaults()
    return primitive, bound.arguments


def plan(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """Check, choose and compile the call `function(*args, **kwargs)`, but run nothing.

    function: any primitive, such as `dk.conv`. Calling the `dk.Plan` gives what it would.
    """
    primitive, named = _arguments(function, args, kwargs)
    return (
        CompositePlan(primitive, named) if isinstance(primitive, Composite) else Plan(primitive, *primitive.sort(named))
    )
