"""What is left to do on every call once its kernel is chosen: allocate or check the output, and launch."""

import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from dnnkit.core.arrays import addresses, allocator, is_tensor
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.overlap import overlaps, overlaps_itself
from dnnkit.core.parameters import fingerprints
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Kernel, OpenKernel, Problem

MOST_BINDINGS = 64  # sets of parameters that one Runner remembers


class Runner(ABC):
    """A kernel bound to the shapes, strides and kinds of its arrays. It keeps none of the arrays."""

    # No key shows the types within an option that is a sequence. These pick such options, and say what was checked.
    sequences: Callable[[Sequence[Any]], Any] | None = None
    spelling: object = None

    def __init__(self, problem: Problem, algorithm: str, variant: str, kernel: Kernel | OpenKernel) -> None:
        self.problem, self.algorithm, self.variant = problem, algorithm, variant
        self.workspace_bytes, self._kernel = kernel.workspace_bytes, kernel
        self._bindings: dict[Hashable, Runner] = {}
        self._latest: tuple[Hashable, Runner | None] = None, None
        if isinstance(kernel, Kernel):
            self._launch = kernel.run

    def bound(self, names: Sequence[str], values: Sequence[Any]) -> "Runner":
        """The Runner for these values of the primitive's parameters. Those it has met before are not checked again."""
        key, (latest_key, runner) = fingerprints(values), self._latest
        if runner is not None and key == latest_key:  # which is quicker than hashing a long array
            return runner
        if (runner := self._bindings.get(key)) is None:
            assert isinstance(self._kernel, OpenKernel)
            runner = copy.copy(self)
            runner._bindings, runner._latest = {}, (None, None)
            runner._launch = self._kernel.bind(self.problem.parameters(**dict(zip(names, values))))  # type: ignore[attr-defined]
            if len(self._bindings) >= MOST_BINDINGS:
                self._bindings.clear()
            self._bindings[key] = runner
        self._latest = key, runner
        return runner

    @abstractmethod
    def run(self, arrays: Sequence[Any]) -> Any:
        """`arrays` are the primitive's, `out` last."""


class Allocating(Runner):
    """For calls without `out`."""

    def __init__(
        self,
        problem: Problem,
        algorithm: str,
        variant: str,
        kernel: Kernel | OpenKernel,
        like: Any,
        order: tuple[int, ...],
    ) -> None:
        super().__init__(problem, algorithm, variant, kernel)
        self._allocate = allocator(like, problem.out, order)

    def run(self, arrays: Sequence[Any]) -> Any:
        out = self._allocate()
        arrays = (*arrays[:-1], out)
        self._launch(arrays, addresses(arrays))
        return out


class Writing(Runner):
    """For calls with `out`, whose overlap and writability no signature shows."""

    def __init__(
        self,
        problem: Problem,
        algorithm: str,
        variant: str,
        kernel: Kernel | OpenKernel,
        out: Any,
        specs: dict[str, ArraySpec | None],
        may_be_out: Sequence[str],
    ) -> None:
        super().__init__(problem, algorithm, variant, kernel)
        self._may_be_out = may_be_out
        self._raise_version = sys.modules["torch"].autograd.graph.increment_version if is_tensor(out) else None
        low, high = self.problem.out.span
        # For each input, the distances from it at which `out` falls within its span.
        self._inputs = [
            (index, spec.span[0] - high, spec.span[1] - low, name, spec)
            for index, (name, spec) in enumerate(specs.items())
            if spec is not None and not spec.packed and name != "out" and spec.size and high
        ]

    def run(self, arrays: Sequence[Any]) -> Any:
        out, at = arrays[-1], addresses(arrays)
        for index, nearest, farthest, name, spec in self._inputs:
            if nearest < at[-1] - at[index] < farthest:
                self._check_overlap(name, spec, at[-1] - at[index])
        if self._raise_version is None:
            if not out.flags.writeable:
                raise InvalidArgument("out is read-only")
            self._launch(arrays, at)
        else:
            self._launch(arrays, at)
            self._raise_version(out)
        return out

    def pinned(self, arrays: Sequence[Any]) -> Callable[[], None]:
        """The cheapest call, for a caller that owns the arrays: they are checked once, and kept."""
        at = addresses(arrays)
        for index, _, _, name, spec in self._inputs:
            self._check_overlap(name, spec, at[-1] - at[index])
        return lambda: self._launch(arrays, at.copy())  # A kernel may write to the list.

    def _check_overlap(self, name: str, spec: ArraySpec, distance: int) -> None:
        out = self.problem.out
        if name in self._may_be_out and distance == 0 and spec.strides == out.strides:
            return
        if overlaps(spec, out, distance):
            if not self._may_be_out:
                raise InvalidArgument(f"out overlaps {name}")
            allowed = " or ".join(self._may_be_out)
            raise InvalidArgument(f"out overlaps {name}; it may be exactly {allowed}, and must be apart from the rest")


def check_output(out: ArraySpec) -> None:
    if out.packed:
        raise InvalidArgument("out comes from dk.pack, so it is immutable")
    if overlaps_itself(out):
        raise InvalidArgument(f"out may overlap itself: it has shape {out.shape} and strides {out.strides} in bytes")
