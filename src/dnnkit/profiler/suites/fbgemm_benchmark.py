"""The work of FBGEMM's Im2ColFusedRequantizeBenchmark which, despite its name, stops at the int32 sums."""

from collections.abc import Sequence
from dataclasses import replace

from dnnkit.core.spec import Device
from dnnkit.profiler.primitives.quantized import IntegerConvWorkload
from dnnkit.profiler.suites import networks
from dnnkit.profiler.workload import Layer

DESCRIPTION = "FBGEMM's benchmark of fused and unfused im2col"
LARGE_BATCH, LARGEST_BATCHED_IMAGE = 50, 224


def layers(accumulations: Sequence[str], batch: int | None, device: Device) -> list[Layer]:
    """Its codes are so small that no 16-bit sum saturates."""
    found = []
    for accumulate in accumulations:
        for images in (batch,) if batch else (1, LARGE_BATCH):
            for name, conv in networks.fbgemm_layers():
                if batch or images == 1 or conv.input[-1] <= LARGEST_BATCHED_IMAGE:
                    shape = replace(conv, input=(images, *conv.input[1:]), device=device)
                    workload = IntegerConvWorkload.like(
                        shape, x_codes=(0, 5), x_zero_point=4, w_codes=(-4, 4), accumulate=accumulate
                    )
                    found.append(Layer(f"{name}.batch{images}.{accumulate}", workload))
    return found
