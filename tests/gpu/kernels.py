"""The kernels, each with the channels and the type that bring a case within its reach."""

from dataclasses import dataclass

import pytest
import torch

from dnnkit.backends.gpu.card import card_of
from dnnkit.core.spec import Device
from dnnkit.ops.conv.gpu import hopper
from tests.gpu.device import using


@dataclass(frozen=True)
class Kernel:
    name: str
    inputs: int
    outputs: int
    groups: int

    @property
    def conv(self):
        return using(self.name)

    def adapt(self, case):
        """`case` with its geometry, layouts and epilogue kept."""
        return case.but(
            x=(case.x[0], self.inputs, *case.x[2:]),
            w=(self.outputs, self.inputs // self.groups, *case.w[2:]),
            dtype="bfloat16" if case.dtype == "bfloat16" else "float16",
        )


GATHER = Kernel("gather", 32, 48, 2)
PLAIN = Kernel("plain", 8, 12, 4)
SMALL_GROUPS = Kernel("small_groups", 40, 40, 10)
CHANNELWISE = Kernel("depthwise", 12, 12, 12)
STEM = Kernel("stem", 3, 24, 1)
HOPPER = Kernel("hopper", 128, 72, 1)

needs_hopper = pytest.mark.skipif(
    not (torch.cuda.is_available() and hopper.runs_on(card_of(Device("gpu")))),
    reason="needs a Hopper card and a Triton whose Gluon is known",
)


def as_parameter(kernel, *rest, id=None):
    return pytest.param(kernel, *rest, id=id or kernel.name, marks=needs_hopper if kernel is HOPPER else ())


KERNELS = (GATHER, PLAIN, SMALL_GROUPS, CHANNELWISE, STEM, HOPPER)
each_kernel = pytest.mark.parametrize("kernel", [as_parameter(kernel) for kernel in KERNELS])
