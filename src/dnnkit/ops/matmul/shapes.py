"""The shapes of `numpy.matmul`, which the floating and the integer product share."""

from dataclasses import dataclass

from dnnkit.core.command_lines import Flag, changed, listed
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.spec import ArraySpec, broadcast_shape, check_size


@dataclass(frozen=True, kw_only=True)
class ProductArrays:
    """What the problems of both products hold."""

    a: ArraySpec
    b: ArraySpec  # if it is packed, its strides are those of the snapshot
    bias: ArraySpec | None
    out: ArraySpec

    @property
    def out_order(self) -> tuple[int, ...]:
        return tuple(range(len(self.out.shape)))

    @property
    def terms(self) -> int:
        """The products in one sum."""
        return self.a.shape[-1]

    @property
    def operations(self) -> int:
        return 2 * self.out.size * self.terms

    def flags(self, *own: Flag) -> list[str]:
        """Those that differ from their defaults."""
        shapes = ("input", listed(self.a.shape), None), ("weight", listed(self.b.shape), None)
        return changed([*shapes, *own, ("device", str(self.a.device), "cpu")])


def result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    for name, shape in (("a", a), ("b", b)):
        if not shape:
            raise InvalidArgument(f"{name} must have at least one dimension, got shape {shape}")
    if a[-1] != (rows := b[-2:][0]):
        raise InvalidArgument(f"a of shape {a} has {a[-1]} columns, but b of shape {b} has {rows} rows")
    if (batch := broadcast_shape(a[:-2], b[:-2])) is None:
        raise InvalidArgument(f"the batch dimensions of a, {a[:-2]}, and of b, {b[:-2]}, do not broadcast")
    result = (*batch, *a[-2:-1], *b[1:][-1:])
    check_size("the result", result)
    return result


def check_operands(
    a: ArraySpec, b: ArraySpec, shape: tuple[int, ...], bias: ArraySpec | None, **like_result: ArraySpec | None
) -> None:
    """The bias has a value for each column, the other arrays have the result's `shape`, and only `b` is packed."""
    columns = b.shape[-1:] if len(b.shape) > 1 else (1,)
    for name, spec in {"a": a, "bias": bias, **like_result}.items():
        expected = {"a": a.shape, "bias": columns}.get(name, shape)
        if spec is not None and spec.shape != expected:
            raise InvalidArgument(f"{name} must have shape {expected}, got {spec.shape}")
        if spec is not None and spec.packed and name != "out":
            raise InvalidArgument(f"{name} comes from dk.pack, which is for b alone")


def outer_strides(a: ArraySpec, b: ArraySpec, out: ArraySpec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of `a` and of `b` along each dimension of the result but its columns. A broadcast one is 0."""
    outer = len(out.shape) - (len(b.shape) > 1)
    of_a, of_b = a.strides[:-1], b.strides[:-2] + (0,) * (len(a.shape) > 1)
    return (0,) * (outer - len(of_a)) + of_a, (0,) * (outer - len(of_b)) + of_b
