"""The end of Winograd's algorithm: the products are transformed back, and go through the epilogue."""

from dnnkit.backends.cpu import floats
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import Value
from dnnkit.ops.conv.cpu.combinations import combine
from dnnkit.ops.conv.cpu.destination import Destination
from dnnkit.ops.conv.cpu.winograd_products import Products
from dnnkit.ops.conv.cpu.winograd_tiles import Run


def transform_outputs(b: KernelBuilder, products: Products, sums: Value, run: Run, block: Value, outputs: int) -> None:
    """Down the columns in place, and then along the rows that lie in the image."""
    layer, (rows, columns), (tile_stride, point_stride) = products.layer, products.tile, products.product_strides
    first_channel = products.blocking.first_output(block)
    type, size = floats.sum_type(b, layer.dtype), layer.dtype.accumulator.size
    row_stride, (_, _, height, width) = columns.points * point_stride, run.box.size
    destination = Destination.of(b, layer, run.box, first_channel, products.blocking.width)
    with destination.open(b, outputs), b.loop(run.tiles) as tile:
        start = sums + (run.first + tile) * tile_stride
        if rows.outputs > 1:
            with b.loop(columns.points) as x, b.loop(outputs * size, layer.target.vector_bytes) as offset:
                places = [start + (x * point_stride + offset) + y * row_stride for y in range(rows.points)]
                for value, place in zip(combine(b, rows.of_products(), [b.load(type, p) for p in places]), places):
                    b.store(value, place)
        with b.loop(height) as y:
            # An output beyond the image lands on the tile's last one inside it, which is stored after it.
            cells = [b.at_most(tile * columns.outputs + x, width - 1) for x in range(columns.outputs)]
            pixels = [destination.place([0, 0, y * rows.spacing, cell * columns.spacing]) for cell in cells]
            for channel, count in b.pieces(outputs, layer.lanes):
                row = start + (y * row_stride + channel * size)
                bias = layer.load_bias(b, first_channel + channel, count)
                points = [b.load(type, row + x * point_stride) for x in range(columns.points)]
                results = reversed(list(zip(combine(b, columns.of_products(), points), pixels)))
                destination.write(b, [destination.cell(value + bias, at, channel, count) for value, at in results])
