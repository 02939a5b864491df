"""A variant of an algorithm, and building one out of others."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Protocol, Self

from dnnkit.backends.gpu.card import Card
from dnnkit.backends.gpu.program import Program
from dnnkit.backends.gpu.steps import FORM, SCRATCH, Array, Step, in_slots
from dnnkit.core.dtypes import DType
from dnnkit.core.integers import round_up
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec, channels_last_order
from dnnkit.ops.conv.gpu.layer import W, arrays_of
from dnnkit.ops.conv.problem import ConvProblem

ALIGNMENT = 256


@dataclass(frozen=True, slots=True)
class Variant:
    """One way to solve a problem, whose arrays are in the first slots. It is costed, but nothing is compiled yet."""

    name: str
    seconds: float
    steps: Callable[[], list[Step]]
    scratch_bytes: int = 0
    borrowed_bytes: int = 0  # that PyTorch allocates within a step
    form_bytes: int = 0
    form_key: tuple[Hashable, ...] = ()  # With the weights, it determines what the form holds.

    @classmethod
    def of(cls, problem: ConvProblem, name: str, seconds: float, program: Callable[[], Program]) -> Self:
        """A single launch on the problem's arrays."""
        return cls(name, seconds, lambda: [Step(program(), arrays_of(problem))])

    @classmethod
    def on(cls, specs: Iterable[ArraySpec | None], name: str, seconds: float, program: Callable[[], Program]) -> Self:
        """A single launch, on any arrays."""
        arrays = in_slots(specs)
        return cls(name, seconds, lambda: [Step(program(), arrays)])

    @property
    def workspace_bytes(self) -> int:
        return self.scratch_bytes + self.borrowed_bytes


Variants = Callable[[ConvProblem, Card, Settings], list[Variant]]


def fits(variant: Variant, settings: Settings) -> bool:
    return settings.workspace_limit is None or variant.workspace_bytes <= settings.workspace_limit


def cheapest(variants: list[Variant], settings: Settings) -> Variant:
    """Within the workspace limit. Failing that, the one that comes nearest to it."""
    return min(variants, key=lambda each: (0 if fits(each, settings) else each.workspace_bytes, each.seconds))


class Weighted(Protocol):
    """A problem whose second array holds weights, which may be packed."""

    @property
    def w(self) -> ArraySpec: ...


class Recipe:
    """Variants that run one after another. The scratch of each lies beyond the arrays that were reserved before it."""

    def __init__(self, problem: Weighted, settings: Settings) -> None:
        self._w, self._settings = problem.w, settings
        self._parts: list[Callable[[], list[Step]]] = []
        self._ends = {SCRATCH: 0, FORM: 0}
        self._seconds, self._scratch_bytes, self._borrowed_bytes = 0.0, 0, 0
        self._form_key: tuple[Hashable, ...] = ()

    @property
    def settings(self) -> Settings:
        """For the next part: their limit is what the reserved arrays leave."""
        if (limit := self._settings.workspace_limit) is None:
            return self._settings
        return replace(self._settings, workspace_limit=max(limit - self._ends[SCRATCH], 0))

    def scratch(self, shape: tuple[int, ...], dtype: DType, order: tuple[int, ...] | None = None) -> Array:
        """Reserve a dense array, by default channels-last."""
        return self._reserve(SCRATCH, shape, dtype, order)

    def form(self, key: Hashable, shape: tuple[int, ...], dtype: DType, order: tuple[int, ...] | None = None) -> Array:
        """Reserve an array that follows from the weights and `key` alone. With packed weights it is made once."""
        if not self._w.packed:
            return self.scratch(shape, dtype, order)
        self._form_key += (key, shape)
        return self._reserve(FORM, shape, dtype, order)

    def add(self, part: Variant, *arrays: Array | None, makes_form: bool = False) -> None:
        """`arrays` are for the part's slots."""
        starts, makes_form = dict(self._ends), makes_form and self._w.packed
        if part.form_bytes:
            self._ends[FORM] += part.form_bytes
            self._form_key += (arrays[W], part.form_key)
        self._seconds += 0 if makes_form else part.seconds
        self._scratch_bytes = max(self._scratch_bytes, starts[SCRATCH] + part.scratch_bytes)
        self._borrowed_bytes = max(self._borrowed_bytes, part.borrowed_bytes)

        def moved(array: Array | None) -> Array | None:
            if array is not None and array.slot in starts:
                return replace(array, offset=starts[array.slot] + array.offset)
            whole = array and arrays[array.slot]
            return array and whole and replace(array, slot=whole.slot, offset=whole.offset + array.offset)

        self._parts.append(
            lambda: [Step(s.work, tuple(map(moved, s.arrays)), makes_form or s.makes_form) for s in part.steps()]
        )

    def variant(self, name: str) -> Variant:
        return Variant(
            name=name,
            seconds=self._seconds,
            steps=lambda: [step for part in self._parts for step in part()],
            scratch_bytes=self._scratch_bytes,
            borrowed_bytes=self._borrowed_bytes,
            form_bytes=self._ends[FORM],
            form_key=self._form_key,
        )

    def _reserve(self, slot: int, shape: tuple[int, ...], dtype: DType, order: tuple[int, ...] | None) -> Array:
        spec = ArraySpec.dense(shape, order or channels_last_order(len(shape)), dtype, self._w.device)
        start = self._ends[slot]
        self._ends[slot] = round_up(start + spec.nbytes, ALIGNMENT)
        return Array(spec, slot, start)


def on_arrays(variant: Variant, problem: Weighted, *arrays: Array | None) -> Variant:
    """The same variant for a caller whose slots differ. `arrays` are for the variant's own."""
    recipe = Recipe(problem, Settings())
    recipe.add(variant, *arrays)
    return recipe.variant(variant.name)
