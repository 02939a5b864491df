"""The public function of the matrix product."""

from collections.abc import Sequence
from typing import Any

from dnnkit.core.activation import Activation
from dnnkit.dispatch.primitive import Primitive
from dnnkit.ops.matmul import algorithms, reference, sampling
from dnnkit.ops.matmul.problem import MatmulProblem


def matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    activation: str | Activation | None = None,
    algorithm: str = "auto",
    out: Any = None,
    blend: Sequence[float] | None = None,
) -> Any:
    """`a @ b`, with the shapes of `numpy.matmul`: batch dimensions broadcast, and either operand may be a vector.

    One kernel computes `alpha * activation(a @ b + bias) + beta * out`, where `blend` is (alpha, beta). The result has
    the kind, type and device of `a`, in C order. A `b` from `dk.pack` is rearranged once instead of on every call.

    bias: one value for each column of `b`, of its type or that of the sums.
    algorithm: "auto", "gemm", "gemv" or "reference". A named one runs or raises Unsupported.
    out: receives the result. It may be any view that overlaps no operand.
    """
    return MATMUL.call((a, b, bias, out), (activation, blend, algorithm))


MATMUL = Primitive(
    function=matmul,
    arrays=("a", "b", "bias", "out"),
    options=("activation", "blend", "algorithm"),
    may_be_out=(),
    parse=MatmulProblem.parse,
    reference=reference.matmul,
    expect=sampling.matmul,
    algorithms=algorithms.ALGORITHMS,
    algorithm_names=algorithms.NAMES,
)
