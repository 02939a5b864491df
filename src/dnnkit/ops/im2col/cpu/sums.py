"""Loading the columns' entries for col2im, summing them in a wider type, and narrowing the result."""

from dnnkit.backends.cpu import codes, floats
from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import I32, Type, Value
from dnnkit.core.dtypes import DType
from dnnkit.core.integers import power_of_two_above
from dnnkit.ops.im2col.cpu.layer import COLUMNS, Layer


def masked_load(b: KernelBuilder, dtype: DType, address: Value, mask: Value) -> Value:
    """From the columns, with zeros in the other lanes."""
    lanes, element = mask.type.lanes, floats.stored_type(dtype)
    type = element.times(lanes)
    zeros = b.constant(type, 0)
    if b.target.vector_bytes == 64:
        name = f"masked.load.v{lanes}{'f' if type.is_float else 'i'}{type.bits}.p0"
        return b.intrinsic(type, name, address, b.constant(I32, 1), mask, zeros)
    # Without masks, only a vector that overhangs the whole array needs care.
    loaded, columns = b.variable(zeros), b.array(COLUMNS)
    start, end = columns + b.argument("columns.start"), columns + b.argument("columns.end")
    for safe in b.either((address >= start) & (address + lanes * dtype.size <= end)):
        if safe:
            loaded.set(b.load(type, address))
        else:
            spill = b.stack(b.target.vector_bytes)
            b.store(zeros, spill)
            with (
                b.loop(lanes * dtype.size, dtype.size) as at,
                b.when((address + at >= start) & (address + at + dtype.size <= end)),
            ):
                b.store(b.load(element, address + at), spill + at)
            loaded.set(b.load(type, spill))
    return b.select(mask, loaded.get(), zeros)


def sum_type(layer: Layer, count: int) -> Type:
    """The narrowest whole register that holds so many sums."""
    accumulator = layer.dtype.accumulator
    return floats.stored_type(accumulator).times(max(power_of_two_above(count), 16 // accumulator.size))


def widen(b: Builder, dtype: DType, stored: Value) -> Value:
    return codes.from_codes(b, stored, dtype) if dtype.is_integer else floats.widen(b, dtype, stored)


def narrow(b: Builder, layer: Layer, total: Value) -> Value:
    dtype = layer.image_dtype
    if dtype.is_integer:
        return b.convert(b.clamp(total, *dtype.limits), total.type.of(floats.stored_type(dtype)))
    return floats.narrow(b, dtype, total)
