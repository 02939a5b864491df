"""The public functions of dropout."""

import os
from typing import Any, NamedTuple

from dnnkit.dispatch.algorithm import Algorithm
from dnnkit.dispatch.composite import Composite, Outcome
from dnnkit.dispatch.primitive import Primitive
from dnnkit.ops.dropout import reference
from dnnkit.ops.dropout.problem import DropoutProblem


class Dropped(NamedTuple):
    y: Any
    mask: Any


def dropout(
    x: Any,
    p: float,
    *,
    seed: int | None = None,
    offset: int = 0,
    mask: Any = None,
    generator: str = "philox",
    algorithm: str = "auto",
    out: Any = None,
) -> Dropped:
    """Set each element to 0 with probability `p`, and scale the rest by 1 / (1 - p). Gives (y, mask).

    Element i, counted in C order, takes draw `offset + i` of the seed's stream. So the boolean mask, which is true for
    what was kept, is the same on every device, layout and thread count.

    seed: from 0 to 2 ** 64 - 1. None takes fresh entropy, on each call of a plan too.
    mask: a boolean array to use instead of drawing one.
    generator: "philox" (4x32-10) or "xorwow".
    out: may be `x`.
    """
    outcome = DROPOUT.call((x, mask, out), (generator, algorithm), (p, _or_fresh(seed), offset))
    return _assemble(outcome, {"mask": mask})


def dropout_backward(dy: Any, mask: Any, p: float, *, algorithm: str = "auto", out: Any = None) -> Any:
    """`dy` / (1 - p) where `mask` is true, and 0 elsewhere. `out` may be `dy`."""
    return DROPOUT_BACKWARD.call((dy, mask, out), (algorithm,), (p,))


def _or_fresh(seed: Any) -> Any:
    return int.from_bytes(os.urandom(8), "little") if seed is None else seed


def _assemble(outcome: Outcome, arguments: dict[str, Any]) -> Dropped:
    return Dropped(outcome.results["out"], outcome.results.get("mask", arguments["mask"]))


_ALGORITHMS = tuple(Algorithm("direct", device, f"dnnkit.ops.dropout.{device}.direct") for device in ("cpu", "gpu"))

DROPOUT = Composite(
    function=dropout,
    arrays=("x", "mask", "out"),
    options=("generator", "algorithm"),
    parameters=("p", "seed", "offset"),
    may_be_out=("x",),
    flatten=lambda arguments: arguments | {"seed": _or_fresh(arguments["seed"])},
    assemble=_assemble,
    parse=DropoutProblem.parse,
    reference=reference.dropout,
    expect=reference.expect,
    algorithms=_ALGORITHMS,
    algorithm_names=("direct",),
)
DROPOUT_BACKWARD = Primitive(
    function=dropout_backward,
    arrays=("dy", "mask", "out"),
    options=("algorithm",),
    parameters=("p",),
    may_be_out=("dy",),
    parse=DropoutProblem.parse_backward,
    reference=reference.masked,
    expect=reference.expect,
    algorithms=_ALGORITHMS,
    algorithm_names=("direct",),
)
