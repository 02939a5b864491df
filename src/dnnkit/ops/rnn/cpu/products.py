"""The matrix products around a time loop, which take the rows of many steps at once. They run on matmul's kernels."""

from dnnkit.core.dtypes import DType
from dnnkit.core.epilogue import Epilogue
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.matmul.cpu.gemv import RowProduct
from dnnkit.ops.matmul.cpu.product import Product, products
from dnnkit.ops.matmul.problem import MatmulProblem


def matrix(rows: int, columns: int, pitch: int, dtype: DType) -> ArraySpec:
    """At least one row is planned for."""
    return ArraySpec((max(rows, 1), columns), (pitch, dtype.size), dtype)


def transposed(spec: ArraySpec) -> ArraySpec:
    return ArraySpec(spec.shape[::-1], spec.strides[::-1], spec.dtype, packed=spec.packed)


def cheapest(a: ArraySpec, b: ArraySpec, out: ArraySpec, dtype: DType, *, adds: bool = False) -> Product:
    """out = a @ b, or with `adds` out += a @ b, at the precision of `dtype`."""
    return min(products(_problem(a, b, out, adds), dtype), key=lambda each: each.cycles)


def column_sums(spec: ArraySpec, dtype: DType) -> RowProduct:
    """Its first operand is a single 1, of the type of the sums."""
    ones = ArraySpec((1, spec.shape[0]), (0, 0), dtype.accumulator)
    return RowProduct(_problem(ones, spec, matrix(1, spec.shape[1], 0, dtype), adds=False))


def _problem(a: ArraySpec, b: ArraySpec, out: ArraySpec, adds: bool) -> MatmulProblem:
    epilogue = Epilogue.parse(None, (1, int(adds)), out.dtype, has_out=True)
    return MatmulProblem(a=a, b=b, bias=None, out=out, epilogue=epilogue)
