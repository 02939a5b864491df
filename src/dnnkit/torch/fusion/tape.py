"""The calls that one forward pass came down to, so that the next can make them without running the model's code.

Kernels push the interpreter out of the caches, so deciding what to fuse costs a fifth of a millisecond a layer.
"""

import functools
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

_version = operator.attrgetter("_version")


class Kept:
    """An argument that a cache owns. A tape does not keep it alive, and is stale once it is gone."""


class _Call(NamedTuple):
    function: Callable[..., Any]
    sources: list[int]  # places in the tape's memory
    targets: int | slice  # a slice, if it gives a tuple
    last_uses: list[int]


class _Origins:
    """The tensors that a tape's Kept arguments were made from, as they were then."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._versions: list[int] = []
        self._statistics: list[Tensor] = []
        self._values: list[Tensor] = []

    def add(self, tensors: Sequence[Tensor], statistics: Sequence[Tensor]) -> None:
        self._tensors += tensors
        self._versions += map(_version, tensors)
        if statistics and statistics[0].is_cpu:  # PyTorch's own batch norm updates them without raising their versions.
            self._statistics += statistics
            self._values = [torch.cat([*self._values, *statistics])]

    def are_unchanged(self) -> bool:
        return list(map(_version, self._tensors)) == self._versions and (
            not self._statistics or torch.equal(torch.cat(self._statistics), self._values[0])
        )


class Tape:
    def __init__(
        self, calls: list[_Call], memory: list[Any], kept: dict[int, weakref.ref[Kept]], origins: _Origins
    ) -> None:
        self._calls, self._memory, self._kept, self._origins = calls, memory, kept, origins

    def loaded(self, x: Tensor) -> list[Any] | None:
        """The memory to `play` on, or None if the tape is stale."""
        memory = [x, *self._memory[1:]]
        for place, reference in self._kept.items():
            if (found := reference()) is None:
                return None
            memory[place] = found
        return memory if self._origins.are_unchanged() else None

    def play(self, memory: list[Any]) -> Any:
        at = memory.__getitem__
        for function, sources, targets, last_uses in self._calls:
            memory[targets] = function(*map(at, sources))
            for place in last_uses:
                memory[place] = None
        return memory[-1]


class Recorder:
    """`watched` holds the ids of the tensors that the model owns. Any other must come from `x` by recorded calls."""

    def __init__(self, x: Tensor, watched: Collection[int]) -> None:
        self.is_sound, self._watched = _has_only_data(x), watched
        self._calls: list[_Call] = []
        self._memory: list[Any] = [None]
        self._kept: dict[int, weakref.ref[Kept]] = {}
        self._places = WeakIdKeyDictionary({x: 0})
        self._origins, self._counters = _Origins(), Counter[Tensor]()

    def reads(self, tensors: Iterable[Tensor | None]) -> None:
        self.is_sound &= all(each is None or id(each) in self._watched for each in tensors)

    def packs(self, tensors: Sequence[Tensor | None], statistics: Sequence[Tensor]) -> None:
        self.reads(tensors)
        if self.is_sound:
            self._origins.add([each for each in tensors if each is not None], statistics)

    def counts(self, counter: Tensor) -> None:
        self.reads([counter])
        self._counters[counter] += 1

    def add(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any], result: Any) -> None:
        results = result if type(result) is tuple else [result]
        self.is_sound &= all(map(_has_only_data, results))
        if self.is_sound:
            function, sources = self._bound(function, arguments, keywords)
            first = len(self._memory)
            self._memory += [None] * len(results)
            self._places.update({each: place for place, each in enumerate(results, first)})
            self._calls.append(
                _Call(function, sources, slice(first, len(self._memory)) if results is result else first, [])
            )

    def finish(self, result: Any) -> Tape | None:
        function, sources = self._bound(lambda nest: nest, [result], {})
        calls = [*self._calls, _Call(function, sources, len(self._memory), [])]
        if counters := self._counters:  # One launch advances them all, which holds only if no call reads one.
            self.is_sound &= set(map(id, counters)).isdisjoint(map(id, self._memory))
            advance = functools.partial(torch._foreach_add_, list(counters), list(counters.values()))
            calls.insert(0, _Call(advance, [], len(self._memory), []))
        last_users = {place: call for call in calls for place in call.sources}
        for place, call in last_users.items():
            call.last_uses.append(place)
        return Tape(calls, [*self._memory, None], self._kept, self._origins) if self.is_sound else None

    def _bound(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, list[int]]:
        """A function of positional arguments alone, and their places."""
        if keywords and not any(isinstance(each, Tensor | Kept) for each in pytree.tree_leaves(keywords)):
            function, keywords = functools.partial(function, **keywords), {}
        leaves, shape = pytree.tree_flatten((arguments, keywords))
        if keywords or len(leaves) != len(arguments) or not all(map(operator.is_, leaves, arguments)):
            function = functools.partial(_nested, function, shape)
        return function, [self._place_of(leaf) for leaf in leaves]

    def _place_of(self, argument: Any) -> int:
        if isinstance(argument, Tensor):
            if argument in self._places:
                return int(self._places[argument])
            self.reads([argument])
        elif isinstance(argument, Kept):
            self._kept[len(self._memory)], argument = weakref.ref(argument), None
        self._memory.append(argument)
        return len(self._memory) - 1


recorder: ContextVar[Recorder | None] = ContextVar("dnnkit.torch.recorder", default=None)


def perform(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    result = function(*arguments, **keywords)
    if current := recorder.get():
        current.add(function, arguments, keywords, result)
    return result


def packs(tensors: Sequence[Tensor | None], statistics: Sequence[Tensor]) -> None:
    """A Kept was made from these. The `statistics` are among them."""
    if current := recorder.get():
        current.packs(tensors, statistics)


def counts(counter: Tensor) -> None:
    """Code that the tape does not see has added 1 to it."""
    if current := recorder.get():
        current.counts(counter)


def abandon() -> None:
    """This run does something that a tape would not do again."""
    if current := recorder.get():
        current.is_sound = False


def _has_only_data(result: Any) -> bool:
    """Numbers, masks and indices could steer the model's code, or decide a shape."""
    return isinstance(result, Tensor) and result.is_floating_point() and result.dim() > 0


def _nested(function: Callable[..., Any], shape: Any, *leaves: Any) -> Any:
    arguments, keywords = pytree.tree_unflatten(leaves, shape)
    return function(*arguments, **keywords)
