"""The random choices behind one problem.

Compiling costs far more than running, so seeds come in families. A family shares all that a kernel is specialised on,
which `form` draws. Its members differ in what reaches a kernel at run time, which `size` draws.
"""

import itertools
import math
import random
from dataclasses import replace

from dnnkit.core.dtypes import ARRAY_DTYPES, DTYPES
from dnnkit.core.spec import ArraySpec, channels_last_order

FAMILY = 20  # seeds


class Draw:
    def __init__(self, seed, device, scale=1.0):
        self.form, self.size = random.Random(f"form {seed // FAMILY}"), random.Random(f"size {seed}")
        self.seed, self.device = seed, device
        self.dtype = self.pick("float32", *DTYPES, *["float16"] * 2 * (device.kind == "gpu"))
        self._layout = self.pick("channels_last", "channels_last", "contiguous")
        self._untidiness = self.pick(0, 0, 0.3, 1)  # The fastest kernels take only dense arrays in one layout.
        # The elements that a far array spans. A card cannot leave its gaps without memory, so it has just one.
        self._far = itertools.repeat(2**32) if device.kind == "cpu" else iter([2**31])
        self._scale = scale * self.size.choices((0.05, 1, 12, 60), (30, 160, 9, 1))[0]

    def pick(self, *choices):
        return self.form.choice(choices)

    def chance(self, probability=0.5):
        return self.form.random() < probability

    def width(self, most=140):
        """A count of channels, often at a multiple of a vector or beside one. A few pass a large `most`."""
        if most > 100 and self.chance(0.04):  # Sums this deep are cut into pieces.
            return self.pick(512, 1024, self.form.randint(most, 1200))
        edge = self.pick(4, 8, 16, 32, 64, 128, 256) + self.pick(0, 0, 0, -1, 1)
        return min(self.pick(edge, edge, self.form.randint(1, 8), self.form.randint(1, most)), most)

    def extents(self, count, product):
        """So many sizes that vary within a family. Their product is usually below `product`."""
        left, sizes = max(product * self._scale, 2.0), []
        for remaining in range(count, 0, -1):
            most = min(left, 2 * left ** (1 / remaining)) if self.size.random() < 0.8 else left
            sizes.append(self.size.randint(1, max(int(most), 1)))
            left /= sizes[-1]
        self.size.shuffle(sizes)
        return tuple(sizes)

    def images(self, rank, pixels):
        """The batch, and then the sizes of an image."""
        batch = self.size.choice((1, 1, 2, 3, self.size.randint(1, 9)))
        return batch, *self.extents(rank, pixels / batch)

    def weights(self, shape, dtype=None, outlier_bits=None):
        spec = self.array(shape, dtype)
        if not (self.chance(0.4) or outlier_bits):
            return spec
        snapshot = ArraySpec.dense(spec.shape, channels_last_order(len(shape)), spec.dtype, self.device)
        return replace(snapshot, packed=True, outlier_bits=outlier_bits)

    def array(self, shape, dtype=None, *, layout=None, written=False):
        rank, dtype, layout = len(shape), ARRAY_DTYPES[str(dtype or self.dtype)], layout or self._layout
        order, quirk = channels_last_order(rank) if layout == "channels_last" else tuple(range(rank)), None
        if self.chance(self._untidiness) and rank:
            order = self.pick(order, order, channels_last_order(rank), range(rank), self.form.sample(range(rank), rank))
            quirks = None, "slice", "slice", "spaced", "far", "unaligned", None if written else "broadcast"
            quirk = self.pick(*quirks, "reversed" if self.device.kind == "cpu" else None)
        chosen, far = self.form.randrange(max(rank, 1)), next(self._far, 0) if quirk == "far" else 0
        if far:
            order = chosen, *(dimension for dimension in order if dimension != chosen)

        strides, stride, on_cpu = [0] * rank, dtype.size, self.device.kind == "cpu"
        for dimension in reversed(order):
            here, size = quirk if dimension == chosen else None, shape[dimension]
            if here and far and 1 < size < 1000:  # At least a page of memory goes to each of its cells.
                stride = (math.ceil(far / (size - 1) / 64) + self.size.randint(1, 9)) * 64 * dtype.size
            stride = {"spaced": 2 * stride, "unaligned": stride + on_cpu}.get(here, stride)
            strides[dimension] = {"broadcast": 0, "reversed": -stride}.get(here, stride) * (size > 1)
            stride *= size + (self.size.choice((1, 3, 8, 16)) if here == "slice" else 0)
        return ArraySpec(tuple(shape), tuple(strides), dtype, self.device, on_cpu or quirk != "unaligned")
