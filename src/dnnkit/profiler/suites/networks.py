"""The convolutions of some well-known networks, in the order in which they run.

A name is `block.role.window`, such as `res3b.grouped.3x3s1`, where the number after the s is the stride.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from dnnkit.core.activation import Activation
from dnnkit.profiler.primitives.conv import ConvWorkload

NamedConv = tuple[str, ConvWorkload]
PerAxis = int | tuple[int, ...]


@dataclass
class Features:
    """The feature map on its way through a network."""

    channels: int
    image: tuple[int, ...]
    padded: bool = True  # whether convolutions keep its size

    def conv(self, name: str, channels: int, window: PerAxis, stride: PerAxis = 1, groups: int = 1) -> NamedConv:
        windows = (window,) * len(self.image) if isinstance(window, int) else window
        workload = ConvWorkload(
            (1, self.channels, *self.image),
            (channels, self.channels // groups, *windows),
            stride=stride,
            padding=tuple(size // 2 for size in windows) if self.padded else 0,
            groups=groups,
            bias=True,
            activation=Activation("relu"),
        )
        self.channels, self.image = channels, workload.problem.out.shape[2:]
        return f"{name}.{'x'.join(map(str, windows))}s{stride if isinstance(stride, int) else max(stride)}", workload

    def pool(self) -> None:
        self.image = tuple(size // 2 for size in self.image)


def resnet(depths: tuple[int, ...], first_width: int, groups: int) -> Iterator[NamedConv]:
    features = Features(3, (224, 224))
    yield features.conv("stem", 64, 7, 2)
    features.pool()
    yield from _bottlenecks(features, depths, first_width, groups)


def resnext3d() -> Iterator[NamedConv]:
    """Hara, Kataoka and Satoh's ResNeXt-101 for video."""
    features = Features(3, (16, 112, 112))
    yield features.conv("stem", 64, 7, (1, 2, 2))
    features.pool()
    yield from _bottlenecks(features, (3, 4, 23, 3), 128, 32)


def channel_separated() -> Iterator[NamedConv]:
    """Tran, Wang, Torresani and Feiszli's ir-CSN-152, whose 3x3x3 layers are depthwise."""
    features = Features(3, (32, 224, 224))
    yield features.conv("stem", 64, (3, 7, 7), (1, 2, 2))
    features.image = (32, 56, 56)
    yield from _bottlenecks(features, (3, 8, 36, 3), 64, None)


def _bottlenecks(
    features: Features, depths: tuple[int, ...], first_width: int, groups: int | None
) -> Iterator[NamedConv]:
    """Blocks that stride in their middle layer, which without `groups` is depthwise."""
    role = "depthwise" if groups is None else "grouped" if groups > 1 else "dense"
    for stage, depth in enumerate(depths):
        width, channels = first_width << stage, 256 << stage
        for index in range(depth):
            block = f"res{stage + 2}{chr(ord('a') + index) if index < 26 else f'_{index}'}"
            stride, skipped = 2 if stage and not index else 1, replace(features)
            yield features.conv(f"{block}.reduce", width, 1)
            yield features.conv(f"{block}.{role}", width, 3, stride, groups or width)
            yield features.conv(f"{block}.expand", channels, 1)
            if index == 0:
                yield skipped.conv(f"{block}.skip", channels, 1, stride)


def fbgemm_layers() -> Iterator[NamedConv]:
    """The shapes of FBGEMM's Im2ColFusedRequantizeBenchmark: stems, and the grouped layers of ResNeXt-101."""
    for size, window in ((224, 7), (320, 7), (320, 3)):
        yield Features(3, (size, size)).conv(f"stem{size}", 64, window, 2)
    features = Features(128, (56, 56))
    yield features.conv("res2.grouped", 128, 3, 1, 32)
    for stage in (3, 4, 5):
        features.channels *= 2
        for stride in (2, 1):
            yield features.conv(f"res{stage}.grouped", features.channels, 3, stride, 32)


def mobilenet_v2() -> Iterator[NamedConv]:
    # Expansion, output channels, blocks, and the first block's stride.
    stages = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
    blocks = [(times, out, 1 if index else stride) for times, out, depth, stride in stages for index in range(depth)]
    features = Features(3, (224, 224))
    yield features.conv("stem", 32, 3, 2)
    for number, (expansion, channels, stride) in enumerate(blocks, 1):
        width = features.channels * expansion
        if expansion > 1:
            yield features.conv(f"b{number}.expand", width, 1)
        yield features.conv(f"b{number}.depthwise", width, 3, stride, groups=width)
        yield features.conv(f"b{number}.project", channels, 1)
    yield features.conv("head", 1280, 1)


def convnext() -> Iterator[NamedConv]:
    """Liu and others' ConvNeXt-T. Its linear layers are written as 1x1 convolutions."""
    features = Features(3, (224, 224))
    for stage, (width, depth) in enumerate(((96, 3), (192, 3), (384, 9), (768, 3)), 1):
        features.padded, side = False, 4 if stage == 1 else 2
        yield features.conv(f"s{stage}.down", width, side, side)
        features.padded = True
        for _ in range(depth):
            yield features.conv(f"s{stage}.depthwise", width, 7, groups=width)
            yield features.conv(f"s{stage}.expand", 4 * width, 1)
            yield features.conv(f"s{stage}.project", width, 1)


def vgg19() -> Iterator[NamedConv]:
    features = Features(3, (224, 224))
    for stage, (channels, depth) in enumerate(((64, 2), (128, 2), (256, 4), (512, 4), (512, 4)), 1):
        for index in range(1, depth + 1):
            yield features.conv(f"conv{stage}_{index}", channels, 3)
        features.pool()


def unet3d() -> Iterator[NamedConv]:
    """Without its three up-convolutions, which are transposed."""
    features = Features(3, (116, 132, 132), padded=False)
    for level in range(4):
        if level:
            features.pool()
        yield features.conv(f"down{level + 1}a", 32 << level, 3)
        yield features.conv(f"down{level + 1}b", 64 << level, 3)
    for level in reversed(range(3)):
        skipped_channels = 64 << level
        features.channels, features.image = features.channels + skipped_channels, tuple(2 * n for n in features.image)
        yield features.conv(f"up{level + 1}a", skipped_channels, 3)
        yield features.conv(f"up{level + 1}b", skipped_channels, 3)
    yield features.conv("head", 3, 1)


def grouped_layers() -> Iterator[NamedConv]:
    """The grouped and the depthwise layers of a network of each kind, in 2-D and in 3-D."""
    families = {"2d": (resnet((3, 4, 23, 3), 128, 32), mobilenet_v2()), "3d": (resnext3d(), channel_separated())}
    for rank, family in families.items():
        yield from ((f"{rank}.{name}", conv) for network in family for name, conv in network if conv.groups > 1)


def long_windows() -> Iterator[NamedConv]:
    """A bank of audio filters, and the 31x31 window of RepLKNet's first stage."""
    for rank, image, window in (("1d", (16384,), 1024), ("2d", (56, 56), 31)):
        yield Features(32, image).conv(f"{rank}.dense", 32, window)
        yield Features(128, image).conv(f"{rank}.depthwise", 128, window, groups=128)
