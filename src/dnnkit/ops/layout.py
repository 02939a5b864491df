"""Putting arrays into the forms that kernels read fastest."""

from typing import Any

from dnnkit.core import checks, foreign
from dnnkit.core.arrays import Packed, allocator, assign, describe, is_tensor, unpacked
from dnnkit.core.dtypes import ALL_DTYPES, INT8
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.spec import ArraySpec, channels_last_order, check_type


def pack(w: Any, *, outlier_bits: int | None = None) -> Packed:
    """An immutable snapshot of `w`, accepted wherever `w` is.

    Each kernel rearranges or transforms it on first use, and that form is kept for as long as the snapshot lives.

    outlier_bits: for int8 weights and accumulate="int16". A weight that does not fit so many signed bits is left out
        of the saturating sums and added exactly.
    """
    native = unpacked(foreign.adopt("w", w))
    check_type("w", spec := describe("w", native), ALL_DTYPES.values())
    if outlier_bits is not None:
        outlier_bits = checks.integer("outlier_bits", outlier_bits, 1, 8)
        check_type("w, given outlier_bits,", spec, [INT8])
    if isinstance(w, Packed) and outlier_bits in (None, w.outlier_bits):
        return w
    snapshot = _copy_channels_last(native, spec)
    foreign.finish_with([w], snapshot)
    if not is_tensor(snapshot):
        snapshot.flags.writeable = False
    return Packed(snapshot, outlier_bits)


def channels_last(x: Any) -> Any:
    """The same values and shape, with the channels innermost in memory. An array that is so already is returned."""
    native = foreign.adopt("x", x)
    spec = describe("x", native)
    if len(spec.shape) < 2:
        raise InvalidArgument(f"x must have dimensions N, C, *spatial, got shape {spec.shape}")
    if spec.is_channels_last or spec.packed or foreign.is_immutable(x):
        return x
    copy = _copy_channels_last(native, spec)
    foreign.finish_with([x], copy)
    return foreign.hand_back(copy, x)


def _copy_channels_last(array: Any, spec: ArraySpec) -> Any:
    copy = allocator(array, spec, channels_last_order(len(spec.shape)))()
    assign(copy, array)
    return copy
