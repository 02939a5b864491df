"""The kernel of batch norm: a sequence of passes over a block of channels. Memory bounds its speed."""

from collections.abc import Iterable
from typing import NamedTuple

from dnnkit.backends.cpu.builder import Module
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.values import Value
from dnnkit.ops.batch_norm.cpu.block import Block, Part
from dnnkit.ops.batch_norm.cpu.elements import Elements
from dnnkit.ops.batch_norm.cpu.layer import Layer
from dnnkit.ops.batch_norm.cpu.reductions import Reductions

FINISHES = ("finish_statistics", "finish_sums")  # the passes that take a block as a whole


class Passes(NamedTuple):
    layer: Layer
    passes: tuple[str, ...]
    whole_channels: bool  # whether a task takes every part of its block, and keeps their sums to itself

    def generate(self) -> Module:
        b = KernelBuilder(Module(self.layer.target))
        with b.tasks() as task:
            number = task % b.argument("tiling.blocks")
            block = Block(b, self.layer, number)
            partials = b.scratch("partials") if self.whole_channels else b.shared() + number * b.argument("partials")
            reductions = Reductions(block, partials)

            def parts(block: Block = block, task: Value = task) -> Iterable[Part]:
                return block.parts() if self.whole_channels else [block.part(task // b.argument("tiling.blocks"))]

            for name in self.passes:
                if name in FINISHES:
                    getattr(reductions, name)()
                elif name == "moments":
                    for part in parts():
                        reductions.moments(part)
                else:
                    elements = Elements(block, with_sums=name == "backward")
                    for part in parts():
                        if name == "gradient_sums":
                            reductions.gradient_sums(part, elements)
                        else:
                            getattr(elements, name)(part)
        b.end_streams()
        return b.module
