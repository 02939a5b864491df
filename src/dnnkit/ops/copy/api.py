"""The function that copies an array into another layout or type."""

from typing import Any

from dnnkit.dispatch.algorithm import Algorithm
from dnnkit.dispatch.primitive import Primitive
from dnnkit.ops.copy import reference
from dnnkit.ops.copy.problem import CopyProblem


def copy(x: Any, *, dtype: Any = None, algorithm: str = "auto", out: Any = None) -> Any:
    """The values of `x`, converted to `dtype`: by default the type of `out`, or else that of `x`.

    Within one type the bits are kept. A floating result is rounded to the nearest, with ties to even. A float becomes
    an integer by truncating and saturating, and NaN gives 0. Integers wrap. A boolean is `x != 0`.
    """
    return COPY.call((x, out), (dtype, algorithm))


COPY = Primitive(
    function=copy,
    arrays=("x", "out"),
    options=("dtype", "algorithm"),
    may_be_out=(),
    parse=CopyProblem.parse,
    reference=reference.copy,
    expect=reference.expect,
    algorithms=(
        Algorithm("direct", "cpu", "dnnkit.ops.copy.cpu.direct"),
        Algorithm("direct", "gpu", "dnnkit.ops.copy.gpu"),
    ),
    algorithm_names=("direct",),
)
