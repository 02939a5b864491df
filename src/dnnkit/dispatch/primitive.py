"""A primitive and its plan cache: the path from a call's raw arguments to a Runner."""

import contextlib
import itertools
import marshal
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dnnkit.core import checks, foreign, settings
from dnnkit.core.arrays import UNKEYABLE, assign, describe, signatures, to_numpy
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.forking import import_module
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Algorithm, Candidate, Kernel, OpenKernel, Problem
from dnnkit.dispatch.choose import Offer, still_offered, survey
from dnnkit.dispatch.runner import Allocating, Runner, Writing, check_output
from dnnkit.dispatch.tuning import location
from dnnkit.dispatch.verify import Expectation

MOST_PLANS = 512  # for each primitive; the oldest goes first
MOST_LOGGED = 4096  # lines that are remembered, so as not to be printed again

PRIMITIVES: dict[Callable[..., Any], "Primitive"] = {}  # by their public functions
COMPOUND_PLANS: dict[Hashable, Any] = {}  # of calls that string several primitives' kernels together

_chosen_settings = settings.chosen.get
_logged: set[str] = set()


@dataclass(frozen=True, kw_only=True, eq=False)
class Primitive:
    function: Callable[..., Any]  # the public one
    arrays: tuple[str, ...]  # the names of its array arguments, "out" last
    options: tuple[str, ...]  # the names of the others, "algorithm" last
    parameters: tuple[str, ...] = ()  # the names of numbers, or short arrays of them, that reach kernels at run time
    may_be_out: tuple[str, ...]  # the arrays that `out` may be exactly
    updated: tuple[str, ...] = ()  # the arrays that it changes in place, which takes a Composite
    parse: Callable[..., Problem]  # takes by name an ArraySpec or None for each array, and the options
    reference: Callable[..., Any]  # takes the problem, the arrays as NumPy's, then any checked parameters
    # Takes the problem, a list of those arrays, the checked parameters or None, and the effort to spend on samples.
    expect: Callable[[Any, Sequence[Any], Any, float], Expectation]
    positive: tuple[str, ...] = ()  # the arrays whose values must be, such as variances
    # For arrays on which random values would check little, such as indices: values from the problem and a generator.
    draws: Mapping[str, Callable[[Any, Any], np.ndarray]] = field(default_factory=dict)
    algorithms: tuple[Algorithm, ...]
    algorithm_names: tuple[str, ...]  # those of the interface, whether or not a device has them
    other_names: Mapping[str, str] = field(default_factory=dict)  # each with the name that it stands for
    runners: OrderedDict[Hashable, Runner] = field(default_factory=OrderedDict)

    def __post_init__(self) -> None:
        PRIMITIVES[self.function] = self

    @property
    def positional(self) -> tuple[str, ...]:
        """The arrays, and then the parameters, that the function takes by position before any option."""
        code = self.function.__code__
        return tuple(itertools.takewhile(lambda name: name not in self.options, code.co_varnames[: code.co_argcount]))

    def call(self, arrays: tuple[Any, ...], options: tuple[Any, ...], values: tuple[Any, ...] = ()) -> Any:
        # The options' types are in the key because 1, 1.0 and True are equal, and only one is a stride.
        try:
            runner = self.runners[(*signatures(arrays), options, *map(type, options), _chosen_settings())]
        except UNKEYABLE:
            pass
        else:
            if not runner.sequences or _spelling(runner.sequences(options)) == runner.spelling:
                return (runner.bound(self.parameters, values) if values else runner).run(arrays)
        native = self.adopt(arrays)
        return self.hand_back(self.bind(self.runner(native, options, values), values).run(native), arrays)

    def sort(self, flat: dict[str, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]]:
        get = flat.get
        return tuple(map(get, self.arrays)), tuple(map(get, self.options)), tuple(map(get, self.parameters))

    def own_name(self, name: str) -> str:
        return self.other_names.get(name.lower(), name.lower())

    def algorithm_named(self, name: Any, *further: str) -> str:
        """Gives "auto", one of `further`, or an algorithm's own name, from any of its names in any letter case."""
        names = ("auto", *self.algorithm_names, *further)
        plain = self.own_name(name) if isinstance(name, str) else None
        return checks.one_of("algorithm", plain if plain in names else name, names)

    def bind(self, runner: Runner, values: Sequence[Any]) -> Runner:
        return runner.bound(self.parameters, values) if values else runner

    def names(self, arrays: Sequence[Any]) -> Sequence[str]:
        """What errors call each of a call's arrays."""
        return self.arrays

    def adopt(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        written = *self.updated, "out"
        return tuple(foreign.adopt(name, a, written=name in written) for name, a in zip(self.names(arrays), arrays))

    def hand_back(self, result: Any, arrays: Sequence[Any]) -> Any:
        foreign.finish_with(arrays, result)
        return foreign.hand_back(result, arrays[0]) if arrays[-1] is None else arrays[-1]

    def describe(self, arrays: Sequence[Any]) -> dict[str, ArraySpec | None]:
        return {name: None if a is None else describe(name, a) for name, a in zip(self.names(arrays), arrays)}

    def problem(self, specs: dict[str, ArraySpec | None], options: Sequence[Any]) -> Problem:
        """Check the arguments against each other."""
        given = [(name, spec) for name, spec in specs.items() if spec is not None]
        for name, spec in given[1:]:
            if spec.device != given[0][1].device:
                raise InvalidArgument(f"{name} is on {spec.device}, but {given[0][0]} is on {given[0][1].device}")
        problem = self.parse(**specs, **dict(zip(self.options[:-1], options)))
        check_output(problem.out)
        return problem

    def runner(self, arrays: tuple[Any, ...], options: tuple[Any, ...], values: tuple[Any, ...] = ()) -> Runner:
        """The cached Runner, made if need be. Unlike `call`, this copes with lists among the options."""
        try:
            frozen = tuple(map(hashable, options))
            key = (*signatures(arrays), frozen, *map(type, options), _chosen_settings())
            runner = self.runners.get(key)
        except UNKEYABLE:
            return self._prepare(arrays, options, values)  # which names the argument at fault
        if runner and runner.sequences and (spelling := _spelling(runner.sequences(frozen))) != runner.spelling:
            self.problem(self.describe(arrays), options)  # which refuses (1.0, 1.0) where (1, 1) has passed
            runner.spelling = spelling
        if runner is None:
            runner = self._prepare(arrays, options, values)
            if sequences := _sequences_in(options):
                runner.sequences, runner.spelling = sequences, _spelling(sequences(frozen))
            self.runners[key] = runner
            if len(self.runners) > MOST_PLANS:
                with contextlib.suppress(KeyError):  # Another thread's search may have emptied it.
                    self.runners.popitem(last=False)
        return runner

    def forget_plans(self) -> None:
        self.runners.clear()
        COMPOUND_PLANS.clear()

    def offer(self, specs: Mapping[str, ArraySpec | None], **options: Any) -> tuple[Any, Candidate]:
        """The problem and the choice of "auto", for a compound plan. What is not named is None."""
        every = {name: specs.get(name) for name in self.arrays}
        problem = self.problem(every, [options.get(name) for name in self.options])
        _log(problem)
        return problem, self._choose("auto", problem, every, ()).candidate

    def _prepare(self, arrays: Sequence[Any], options: Sequence[Any], values: tuple[Any, ...]) -> Runner:
        specs = self.describe(arrays)
        problem = self.problem(specs, options)
        name = self.algorithm_named(options[-1], "reference")
        _log(problem)
        if name == "reference":
            variant, kernel = "numpy", self._reference_kernel(problem)
        else:
            name, candidate = self._choose(name, problem, specs, values)
            variant, kernel = candidate.variant, self.build(problem, candidate)
        return self._runner(problem, name, variant, kernel, arrays, specs)

    def _choose(
        self, name: str, problem: Problem, specs: dict[str, ArraySpec | None], values: tuple[Any, ...]
    ) -> Offer:
        """A stored winner that is still among the candidates, or else the cheapest of them."""
        current = settings.current()
        tuned = current.search or location.has_choices()
        offers, _ = survey(self.algorithms, name, problem, current, long_shots=tuned)
        if not tuned:
            return offers[0]
        searches = current.search and name == "auto" and len(offers) > 1 and self._has_work(problem)
        subject = self.subject(problem, specs, values)
        if searches:
            import_module("dnnkit.dispatch.tuning.search").search_on_a_miss(subject, offers)
        return still_offered(offers, subject.stored_choices()) or offers[0]

    def subject(self, problem: Problem, specs: dict[str, ArraySpec | None], values: tuple[Any, ...]) -> Any:
        return import_module("dnnkit.dispatch.tuning.subject").Subject(self, problem, specs, values, settings.current())

    def temper(self, problem: Any, name: str, values: np.ndarray, random: np.random.Generator) -> None:
        """Turn an array's random values into ones on which a check means something."""
        if name in self.draws:
            values[...] = self.draws[name](problem, random)

    def complete(self, problem: Any, arrays: list[Any], values: tuple[Any, ...]) -> None:
        """Among a search's scratch arrays, replace any that must follow from the others."""

    def build(self, problem: Problem, candidate: Candidate) -> Kernel | OpenKernel:
        return candidate.build() if self._has_work(problem) else self._kernel_of(lambda *anything: None)

    def _has_work(self, problem: Any) -> bool:
        return bool(problem.out.size)

    def _runner(
        self,
        problem: Any,
        name: str,
        variant: str,
        kernel: Kernel | OpenKernel,
        arrays: Sequence[Any],
        specs: dict[str, ArraySpec | None],
    ) -> Runner:
        if arrays[-1] is None:
            order = getattr(problem, "out_order", describe(self.arrays[0], arrays[0]).order)
            return Allocating(problem, name, variant, kernel, arrays[0], order)
        return Writing(problem, name, variant, kernel, arrays[-1], specs, self.may_be_out)

    def _kernel_of(self, run: Callable[..., None]) -> Kernel | OpenKernel:
        """`run` takes the arrays, and then the checked parameters if there are any."""
        if self.parameters:
            return OpenKernel(lambda checked: lambda arrays, addresses: run(arrays, checked), 0)
        return Kernel(lambda arrays, addresses: run(arrays), 0)

    def _reference_kernel(self, problem: Problem) -> Kernel | OpenKernel:
        def run(arrays: Sequence[Any], *checked: Any) -> None:
            result = self.reference(
                problem, *(None if array is None else to_numpy(array) for array in arrays), *checked
            )
            with np.errstate(over="ignore"):
                assign(arrays[-1], result.astype(problem.out.dtype.numpy))

        return self._kernel_of(run)


def _log(problem: Problem) -> None:
    """Calls with plans of their own, as under other settings, may still be one command."""
    if settings.current().log and (line := f"dnnkit profile {problem.command_line()}\n") not in _logged:
        if len(_logged) >= MOST_LOGGED:
            _logged.clear()
        _logged.add(line)
        sys.stderr.write(line)


def _sequences_in(options: Sequence[Any]) -> Callable[[Sequence[Any]], Any] | None:
    """What picks them out, if there are any. A subclass of tuple, such as torch.Size, is trusted with its entries."""
    places = [place for place, option in enumerate(options) if type(option) in (tuple, list, np.ndarray)]
    return operator.itemgetter(*places) if places else None


def _spelling(sequences: Any) -> object:
    """Equal only if the types within them are equal too. It is several times as quick as `repr`."""
    try:
        return marshal.dumps(sequences, 2)  # Later versions also record which objects are shared.
    except ValueError:
        return object()


def hashable(option: Any) -> Any:
    """Also a snapshot: it shares nothing that the caller can change."""
    if isinstance(option, np.ndarray):
        option = option.tolist()
    return tuple(map(hashable, option)) if isinstance(option, tuple | list) else option
