"""What the profiler needs to know of a primitive. A recipe in its folder says that, or else a subclass of Workload."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dnnkit.core.dtypes import DType
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Problem
from dnnkit.dispatch.primitive import Primitive
from dnnkit.dispatch.verify import Expectation
from dnnkit.ops.layout import pack
from dnnkit.profiler.arrangement import USUAL, Arrangement

Arrays = Mapping[str, Any]  # by the names of the primitive's arguments


class Workload(ABC):
    """A call of a primitive, without its data. Subclasses are frozen dataclasses, so equal calls compare equal."""

    primitive: ClassVar[Primitive]
    input: tuple[int, ...]  # what `--input` gives

    @property
    @abstractmethod
    def problem(self) -> Problem:
        """The checked call. Raises InvalidArgument as the primitive would."""

    @property
    def flags(self) -> list[str]:
        """Those of its command line that its problem knows nothing of."""
        return []

    @property
    def batch(self) -> int:
        return self.input[0]

    @property
    def specs(self) -> dict[str, ArraySpec]:
        """The arrays that the call takes, `out` among them."""
        return {name: spec for name in self.primitive.arrays if (spec := getattr(self.problem, name)) is not None}

    @property
    def options(self) -> dict[str, Any]:
        """Its options, but for `algorithm`."""
        return {name: getattr(self, name) for name in self.primitive.options if name != "algorithm"}

    @property
    def parameters(self) -> dict[str, Any]:
        """Its scales and zero points."""
        return {}

    @property
    def compute_dtype(self) -> DType | None:
        """The type whose peak rate bounds it, or None if only memory does."""
        return self.problem.out.dtype

    @property
    def matrix_sizes(self) -> tuple[int, int, int] | None:
        """M, N and K as FBGEMM counts them for a convolution: N is one group's outputs, and K spans all the groups."""
        return None

    @property
    def sketch(self) -> str:
        """Its sizes in a few characters, for a table."""
        return sketched(self.input)

    def arguments(self, arrays: Arrays) -> dict[str, Any]:
        """What dnnkit's call takes of the arrays, or makes from them ahead of the timing."""
        return {name: pack(array) if self.specs[name].packed else array for name, array in arrays.items()}

    def other_results(self, arguments: Arrays, returned: Any) -> dict[str, Any]:
        """Those beside `out`, by their names in the Expectation."""
        return {}

    @abstractmethod
    def draw(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        """Values for the arrays that the call reads; so for `out` only if its old values matter."""

    def expect(self, values: Arrays) -> Expectation:
        """What the reference makes of those values."""
        problem: Any = self.problem
        arrays = [values.get(name) if name in self.specs else None for name in self.primitive.arrays]
        checked = problem.parameters(**self.parameters) if self.primitive.parameters else None
        return self.primitive.expect(problem, arrays, checked, 1)

    @property
    def primitive_name(self) -> str:
        return self.primitive.function.__name__


def sketched(*shapes: tuple[int, ...]) -> str:
    """Such as 8x64, or 8x64 @ 64x32 for the factors of a product."""
    return " @ ".join("x".join(map(str, shape)) for shape in shapes)


@dataclass(frozen=True)
class Layer:
    """A workload with its name, and the number of times that its network runs it."""

    name: str
    workload: Workload
    repeats: int = 1
    arrangement: Arrangement = USUAL
    replayed: bool = False  # A file holds many that differ only in their workloads' flags, so its line has those too.

    def command_line(self) -> str:
        """The arguments of `dnnkit profile` that reproduce it. Raises InvalidArgument as the primitive would."""
        line, flags = self.workload.problem.command_line(), self.workload.flags
        if self.arrangement.changes:
            self.arrangement.specs(self.workload.specs)
        return " ".join([line, *(flags if self.replayed else ()), *self.arrangement.flags])
