"""The suites of convolutions: each network's distinct layers, with the number of times that it runs them.

Each of the other suites has a module here.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from dnnkit.profiler.suites import networks
from dnnkit.profiler.suites.networks import NamedConv
from dnnkit.profiler.workload import Layer, Workload


@dataclass(frozen=True)
class Suite:
    description: str
    convolutions: Callable[[], Iterable[NamedConv]]
    dtype: str = "float32"  # unless another is asked for

    def layers(self, batch: int = 1, **changes: object) -> list[Layer]:
        """`changes` are fields of ConvWorkload. A repeated layer takes the name of its first use."""
        distinct: dict[Workload, Layer] = {}
        for name, conv in self.convolutions():
            workload = replace(conv, input=(batch, *conv.input[1:]), **changes)  # type: ignore[arg-type]
            earlier = distinct.get(workload)
            distinct[workload] = replace(earlier, repeats=earlier.repeats + 1) if earlier else Layer(name, workload)
        return list(distinct.values())


SUITES = {
    "resnet50": Suite("ResNet-50 v1.5, 224x224", functools.partial(networks.resnet, (3, 4, 6, 3), 64, 1)),
    "resnext101": Suite("ResNeXt-101 32x4d, 224x224", functools.partial(networks.resnet, (3, 4, 23, 3), 128, 32)),
    "mobilenet_v2": Suite("MobileNetV2, 224x224", networks.mobilenet_v2),
    "convnext": Suite("ConvNeXt-T, 224x224", networks.convnext),
    "vgg19": Suite("VGG-19, 224x224", networks.vgg19),
    "unet3d": Suite("3D U-Net, 116x132x132, unpadded", networks.unet3d),
    "resnext3d": Suite("3D ResNeXt-101 32x4d, 16x112x112", networks.resnext3d),
    "csn152": Suite("ir-CSN-152, 32x224x224", networks.channel_separated),
    "grouped-layers": Suite("Grouped and depthwise layers, in 2-D and 3-D", networks.grouped_layers),
    "long-windows": Suite("Windows of 1,024 taps and of 31x31", networks.long_windows),
    "fbgemm-layers": Suite("The ten layers of FBGEMM's benchmark, requantized", networks.fbgemm_layers, "int8"),
}
