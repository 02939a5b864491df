"""How the primitives' options are spelled in an operator's schema.

Dynamo traces the encoders, so they are plain Python. They check only that a schema can hold the value.
"""

import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from dnnkit.core import checks
from dnnkit.core.activation import Activation, as_activation
from dnnkit.core.errors import InvalidArgument

Options = dict[str, Any]


class Kind(NamedTuple):
    arguments: tuple[str, ...]  # in the schema, with {} for the option's name
    encode: Callable[[str, Any, int], list[Any]]  # from the name, the value and the number of spatial axes
    decode: Callable[..., Any]  # gives a value that can be hashed, for the plan cache


def without(options: Options, *names: str) -> Options:
    return {name: value for name, value in options.items() if name not in names}


def is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list))


def integer(name: str, value: Any) -> int:
    number = _whole(name, value)
    # While Dynamo traces, a size that is symbolic passes for an int, and a comparison would become a guard.
    if not torch.compiler.is_dynamo_compiling() and isinstance(number, int):
        return checks.integer(name, number, -(2**63), 2**63 - 1)
    return number


def _whole(name: str, value: Any) -> int:
    if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
        return value
    return int(_typed(name, value, numbers.Integral, "an integer"))


def real(name: str, value: Any) -> float:
    try:
        return float(_typed(name, value, (float, int, torch.SymFloat, numbers.Real), "a number"))
    except OverflowError:
        raise InvalidArgument(f"{name} is too large for a float") from None


def _typed(name: str, value: Any, types: Any, wanted: str) -> Any:
    if not isinstance(value, types) or isinstance(value, bool):
        raise InvalidArgument(f"{name} must be {wanted}, got {value!r}")
    return value


def flag(name: str, value: Any) -> bool:
    return value if isinstance(value, bool) else checks.flag(name, value)


def host_tensor(name: str, values: Any, wanted: str) -> torch.Tensor:
    """From numbers that the host reads. PyTorch would not take a reversed array, but takes its copy."""
    try:
        return torch.tensor(values.copy() if isinstance(values, np.ndarray) else values, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise InvalidArgument(f"{name} must be {wanted} of a type that PyTorch has, got {values!r}") from None


def _integers(name: str, value: Any, rank: int) -> list[Any]:
    return [[integer(name, each) for each in (value if is_sequence(value) else [value] * rank)]]


def _reals(name: str, value: Any, rank: int) -> list[Any]:
    return [[real(name, each) for each in (value if is_sequence(value) else [value])]]


def _one_or_each(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def _padding(name: str, value: Any, rank: int) -> list[Any]:
    """The cells before and after each axis in turn, or None for "same"."""
    if isinstance(value, str):
        if value not in ("valid", "same"):
            raise InvalidArgument(f"a named padding must be one of valid, same; got {value!r}")
        return [None if value == "same" else [0, 0] * rank]
    cells = []
    for entry in value if is_sequence(value) else [value] * rank:
        pair = entry if is_sequence(entry) else (entry, entry)
        if len(pair) != 2:
            raise InvalidArgument(f"each entry of {name} must be an integer or a pair (before, after); got {value!r}")
        cells += [integer(name, pair[0]), integer(name, pair[1])]
    return [cells]


def _activation(name: str, value: Any, rank: int) -> list[Any]:
    if isinstance(value, Activation):
        return [value.name, [value.alpha, value.beta, value.gamma]]
    return ["identity" if value is None else _typed(name, value, str, "a name or a dk.Activation"), []]


def _seed(name: str, value: Any, rank: int) -> list[Any]:
    """A schema's integers are signed."""
    seed = _whole(name, value)
    if not 0 <= seed < 2**64:
        raise InvalidArgument(f"{name} must be from 0 to 2**64 - 1, got {seed}")
    return [seed if seed < 2**63 else seed - 2**64]


def _dtype(name: str, value: Any, rank: int) -> list[Any]:
    """By name, so that the primitive judges it."""
    return [value.__name__ if isinstance(value, type) else str(value)]


def _same(value: Any) -> Any:
    return value


def optional(kind: Kind) -> Kind:
    return Kind(
        (kind.arguments[0].replace(" ", "? "),),
        lambda name, value, rank: [None] if value is None else kind.encode(name, value, rank),
        lambda value: None if value is None else kind.decode(value),
    )


_named = functools.lru_cache(maxsize=256)(Activation)


def activation_of(value: Any) -> Activation:
    """As `as_activation`, without building a named one on every call."""
    return _named(value or "identity") if value is None or (type(value) is str and value) else as_activation(value)


INTEGER = Kind(("int {}",), lambda name, value, rank: [integer(name, value)], _same)
SYMBOLIC_INTEGER = INTEGER._replace(arguments=("SymInt {}",))
REAL = Kind(("float {}",), lambda name, value, rank: [real(name, value)], _same)
FLAG = Kind(("bool {}",), lambda name, value, rank: [flag(name, value)], _same)
NAME = Kind(("str {}",), lambda name, value, rank: [_typed(name, value, str, "a name")], _same)
DTYPE = Kind(("str {}",), _dtype, _same)
SEED = Kind(("SymInt {}",), _seed, lambda seed: seed if seed >= 0 else seed + 2**64)
PER_AXIS = Kind(("int[] {}",), _integers, tuple)
AXES = Kind(("int[] {}",), lambda name, value, rank: _integers(name, value, 1), tuple)
SIZES = AXES._replace(arguments=("SymInt[] {}",))
ZERO_POINTS = AXES._replace(decode=_one_or_each)
SCALES = Kind(("float[] {}",), _reals, _one_or_each)
PADDING = Kind(("int[]? {}",), _padding, lambda cells: "same" if cells is None else tuple(zip(cells[::2], cells[1::2])))
ACTIVATION = Kind(("str {}", "float[] {}_parameters"), _activation, lambda name, values: _named(name, *values))

WINDOW_PLACES = {"stride": PER_AXIS, "padding": PADDING, "dilation": PER_AXIS}
GEOMETRY = WINDOW_PLACES | {"groups": INTEGER}
