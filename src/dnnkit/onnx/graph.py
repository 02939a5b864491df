"""A model as plain Python, which passes rewrite."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dnnkit.core.errors import InvalidArgument, Unsupported


class Signature(NamedTuple):
    """What a model declares of an input."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None  # A string stands for any size, and None for any rank.

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    def fits(self, shape: tuple[int, ...]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape) and all(a == b or isinstance(b, str) for a, b in zip(shape, self.shape))
        )


@dataclass(eq=False)
class Node:
    operator: str
    name: str
    inputs: list[str]  # "" for one that is absent
    outputs: list[str]  # likewise, and for one that nothing reads
    attributes: dict[str, Any]
    opset: int
    derived: tuple[Any, Any] | None = None  # see Builder.once

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    def set_input(self, index: int, name: str) -> None:
        self.inputs += [""] * (index + 1 - len(self.inputs))
        self.inputs[index] = name

    def __str__(self) -> str:
        return f"{self.operator} (node {self.name!r})"


@dataclass(eq=False)
class Graph:
    inputs: list[Signature]
    outputs: list[str]
    nodes: list[Node]  # each after those that it reads
    constants: dict[str, Any]  # NumPy arrays, and in the end packed weights
    _added: int = field(default=0, repr=False)

    def add_constant(self, value: Any) -> str:
        self._added += 1
        self.constants[name := f"\0{self._added}"] = value
        return name

    def uses(self) -> Counter[str]:
        return Counter([*self.outputs, *(name for node in self.nodes for name in node.inputs)])

    def prune(self) -> None:
        """Drop what no output needs."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            node.outputs = [name if name in needed else "" for name in node.outputs]
            if any(node.outputs):
                kept.append(node)
                needed.update(node.inputs)
        self.nodes = kept[::-1]
        self.constants = {name: value for name, value in self.constants.items() if name in needed}


def listed(names: list[str], most: int) -> str:
    return (", ".join(map(repr, names[:most])) or "none") + f" and {len(names) - most} more" * (len(names) > most)


@contextmanager
def blaming(subject: object) -> Iterator[None]:
    """A file's numbers may be anything, so what Python and NumPy say of them is the file's fault too."""
    try:
        yield
    except Unsupported as error:
        raise Unsupported(" ".join(f"{subject}: {error}".splitlines())) from None
    except (ValueError, IndexError, TypeError, AttributeError, ArithmeticError) as error:
        raise InvalidArgument(" ".join(f"{subject}: {error}".splitlines())) from error
