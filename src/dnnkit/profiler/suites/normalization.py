"""The batch norms of ResNet-50: one after each convolution."""

from collections import Counter
from typing import Any

from dnnkit.profiler.primitives.batch_norm import BackwardWorkload, BatchNormWorkload, TrainingWorkload
from dnnkit.profiler.suites import SUITES
from dnnkit.profiler.workload import Layer

DESCRIPTION = "The batch norms of ResNet-50"
BATCH = 8


def layers(batch: int = BATCH, **fields: Any) -> list[Layer]:
    shapes = Counter(conv.problem.out.shape[1:] for _, conv in SUITES["resnet50"].convolutions())
    return [
        Layer(f"{'x'.join(map(str, shape))}.{name}", workload, repeats)
        for shape, repeats in shapes.items()
        for name, workload in (
            ("inference", BatchNormWorkload(input=(batch, *shape), given=True, **fields)),
            ("training", TrainingWorkload(input=(batch, *shape), running=True, **fields)),
            ("backward", BackwardWorkload(input=(batch, *shape), **fields)),
        )
    ]
