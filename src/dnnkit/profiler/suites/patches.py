"""The patches of a few typical layers, for im2col and col2im."""

from typing import Any

from dnnkit.profiler.primitives.im2col import Col2imWorkload, Im2colWorkload, PatchWorkload
from dnnkit.profiler.workload import Layer

DIRECTIONS: dict[str, type[PatchWorkload]] = {"im2col-layers": Im2colWorkload, "col2im-layers": Col2imWorkload}

# Role, channels, image, window, stride and groups.
SHAPES = (
    ("stem", 3, 224, 7, 2, 1),
    ("res2.dense", 64, 56, 3, 1, 1),
    ("res3.dense", 128, 56, 3, 2, 1),
    ("res4.dense", 256, 14, 3, 1, 1),
    ("res3.grouped", 256, 28, 3, 1, 32),
)


def description(direction: type[PatchWorkload]) -> str:
    return f"{direction.primitive.function.__name__} on layers of ResNet and ResNeXt"


def layers(direction: type[PatchWorkload], batch: int, **fields: Any) -> list[Layer]:
    return [
        Layer(
            f"{role}.{window}x{window}s{stride}",
            direction((batch, channels, size, size), (window, window), stride, window // 2, groups=groups, **fields),
        )
        for role, channels, size, window, stride, groups in SHAPES
    ]
