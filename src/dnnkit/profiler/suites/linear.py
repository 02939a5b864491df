"""The matrix products of linear layers."""

from typing import Any

from dnnkit.profiler.primitives.matmul import MatmulWorkload
from dnnkit.profiler.workload import Layer

DESCRIPTION = "Linear layers on 1 to 4096 rows"
ROWS, WEIGHTS = (1, 4, 16, 64, 256, 1024, 4096), ((1024, 1024), (768, 3072), (4096, 4096))


def layers(batch: int | None, **fields: Any) -> list[Layer]:
    return [
        Layer(f"k{terms}.n{columns}.m{rows}", MatmulWorkload((rows, terms), (terms, columns), **fields))
        for terms, columns in WEIGHTS
        for rows in ((batch,) if batch else ROWS)
    ]
