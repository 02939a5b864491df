"""Recurrent networks, as in speech."""

from typing import Any

from dnnkit.profiler.primitives.rnn import RnnBackwardWorkload, RnnWorkload
from dnnkit.profiler.workload import Layer

DESCRIPTION = "LSTMs and GRUs of 50 steps: inference, training and backward"

STEPS = 50
HIDDEN_SIZES, BATCHES = (256, 1024), (1, 32, 64)


def layers(batch: int | None, *, pack: bool | None, **fields: Any) -> list[Layer]:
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
