"""Recurrent networks, as in speech, and the matrix products of linear layers."""

from typing import Any

from dnnkit.profiler.primitives.matmul import MatmulWorkload
from dnnkit.profiler.primitives.rnn import RnnBackwardWorkload, RnnWorkload
from dnnkit.profiler.workload import Layer

DESCRIPTION = "LSTMs and GRUs of 50 steps: inference, training and backward"
MATMUL_DESCRIPTION = "Linear layers on 1 to 4096 rows"

STEPS = 50
HIDDEN_SIZES, BATCHES = (256, 1024), (1, 32, 64)
ROWS, WEIGHTS = (1, 4, 16, 64, 256, 1024, 4096), ((1024, 1024), (768, 3072), (4096, 4096))


def layers(batch: int | None = None, *, pack: bool | None = None, **fields: Any) -> list[Layer]:
    """`fields` are those of an RnnWorkload. By default, only inference has packed weights."""
    found = []
    for cell in ("lstm", "gru"):
        for hidden in HIDDEN_SIZES:
            for size in (batch,) if batch else BATCHES:
                name, shape = f"{cell}.h{hidden}.n{size}", (cell, (STEPS, size, hidden), hidden)
                found += [
                    Layer(f"{name}.inference", RnnWorkload(*shape, pack=pack is not False, **fields)),
                    Layer(f"{name}.training", RnnWorkload(*shape, pack=bool(pack), training=True, **fields)),
                    Layer(f"{name}.backward", RnnBackwardWorkload(*shape, pack=bool(pack), **fields)),
                ]
    return found


def matmul_layers(batch: int | None = None, **fields: Any) -> list[Layer]:
    return [
        Layer(f"k{terms}.n{columns}.m{rows}", MatmulWorkload((rows, terms), (terms, columns), **fields))
        for terms, columns in WEIGHTS
        for rows in ((batch,) if batch else ROWS)
    ]
