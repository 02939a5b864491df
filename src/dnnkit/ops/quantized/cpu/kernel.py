"""Integer convolution on the tiled kernel of `dk.conv`, with dot products for tiles and requantization at its ends.

With an instruction that multiplies four bytes to a lane, the multipliers bound the speed of wide groups. In narrow
ones, requantizing costs half as much again.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from dnnkit.backends.cpu.gemm_tile import BroadcastTile, Tile, most_rows, operand_type
from dnnkit.backends.cpu.kernel import KernelBuilder
from dnnkit.backends.cpu.launch import Launch, Work
from dnnkit.backends.cpu.values import Value
from dnnkit.core.dtypes import DType
from dnnkit.core.forking import cached_property, import_module
from dnnkit.core.integers import ceil_div, round_up
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.algorithm import Candidate, Kernel, OpenKernel, Run
from dnnkit.ops.conv.cpu.binding import offers
from dnnkit.ops.conv.cpu.blocking import Blocking
from dnnkit.ops.conv.cpu.boxes import Box
from dnnkit.ops.conv.cpu.destination import Destination
from dnnkit.ops.conv.cpu.ends import Ends
from dnnkit.ops.conv.cpu.group_tile import GroupDotTile
from dnnkit.ops.conv.cpu.layer import Layer
from dnnkit.ops.conv.cpu.staging import Staging
from dnnkit.ops.conv.cpu.tiled import Tiled, columns_follow_on, unfolding
from dnnkit.ops.conv.problem import ConvProblem
from dnnkit.ops.quantized.cpu import bounded_tile, requantize
from dnnkit.ops.quantized.cpu.bounded_tile import BoundedTile
from dnnkit.ops.quantized.cpu.saturating_tile import SaturatingTile
from dnnkit.ops.quantized.cpu.weights import IntegerWeights
from dnnkit.ops.quantized.problem import SATURATING_RUN, Quantization, QuantizedProblem

_ENDLESS = 1 << 40


@dataclass(frozen=True, kw_only=True)
class IntegerTiled(Tiled):
    result: str  # as IntegerEnds takes it
    outlier_bits: int | None

    @property
    def segment(self) -> int:
        return min(self.run, SATURATING_RUN) if isinstance(self.blocking.tile, SaturatingTile) else super().segment

    @property
    def weights(self) -> IntegerWeights:
        blocking = self.blocking._replace(rows=0)
        return IntegerWeights(blocking, self.outer_taps, self.segments, self.segment, self.outlier_bits)

    @cached_property
    def staging(self) -> Staging | None:
        """A bounded tile's chunks must start where they were measured."""
        plain = super().staging
        if plain and isinstance(self.blocking.tile, BoundedTile):
            return plain._replace(channels=round_up(plain.channels, bounded_tile.CHUNK))
        return plain

    def stage(self, b: KernelBuilder, box: Box, slab: Value, start: Value) -> None:
        super().stage(b, box, slab, start)
        if self.staging and isinstance(self.blocking.tile, BoundedTile):
            self.blocking.tile.measure(b, start, self.staging.used_bytes(box))

    def packing(self, w: ArraySpec) -> IntegerWeights:
        return self.weights

    def _ends(self, b: KernelBuilder, destination: Destination, block: Value, outputs: int) -> Ends:
        return requantize.IntegerEnds(b, self.blocking, self.weights, destination, block, outputs, self.result)

    # The cost and the scratch are those of an endless batch, so one variant and one workspace serve every batch size.

    def cycles(self, problem: ConvProblem) -> float:
        return super().cycles(_endless(problem)) / _ENDLESS * problem.batch

    def work(self, problem: ConvProblem, threads: int) -> Work:
        work, scratch = super().work(problem, threads), super().work(_endless(problem), 1).scratch
        arguments = {**work.arguments, **requantize.UNBOUND}
        if isinstance(self.blocking.tile, BoundedTile):
            arguments |= {"limits": self.weights.limits, "lengths": scratch["staged"]}
            scratch = {**scratch, "staged": bounded_tile.with_lengths(scratch["staged"])}
        return work._replace(arguments=arguments, scratch=scratch)


def _endless(problem: ConvProblem) -> ConvProblem:
    return replace(problem, x=replace(problem.x, shape=(_ENDLESS, *problem.x.shape[1:])))


def _blockings(layer: Layer, *, saturating: bool) -> Iterator[Blocking]:
    target, inputs, outputs = layer.target, layer.group_inputs, layer.group_outputs
    shape, needed = (layer.lanes, layer.groups, inputs, outputs), ceil_div(outputs, layer.lanes)
    if saturating:  # one group at a time, so that its patch is one run in the order that defines the result
        yield Blocking(SaturatingTile(), min(round_up(needed, 2), 4), most_rows(target, 2), *shape, slab_vectors=0)
        return
    dense = BroadcastTile(operand_type(target, layer.dtype))
    # Never both: a search times them on random codes, which are unlike a network's, and would pick the wrong one.
    tile: Tile = BoundedTile.of(layer) or dense
    for vectors in sorted({min(needed, each) for each in ((2, 3, 4) if target.registers > 16 else (2,))}):
        yield Blocking(tile, vectors, most_rows(target, vectors), *shape)
    width = layer.lanes * dense.step_inputs
    if layer.groups > 1 and inputs == outputs and width % inputs == 0:
        tile, sharing = GroupDotTile(dense.operand, max(inputs, dense.step_inputs)), min(width // inputs, layer.groups)
        yield Blocking(tile, dense.step_inputs, most_rows(target, dense.step_inputs), *shape, sharing)


def result_of(problem: QuantizedProblem) -> str:
    return "sums" if not problem.requantizes else "rounded once" if problem.rounds_once else "real"


def kernels(problem: QuantizedProblem, *, patches: bool, kind: type[IntegerTiled] = IntegerTiled) -> list[IntegerTiled]:
    layer, saturating, result = Layer.of(problem), problem.accumulate == "int16", result_of(problem)
    outlier_bits, found = problem.w.outlier_bits if saturating else None, []
    for blocking in _blockings(layer, saturating=saturating):
        measured = isinstance(blocking.tile, BoundedTile)
        unfolded = unfolding(layer, blocking, patches=patches, in_place=not measured)
        # Where inputs do not fill whole steps, as in a stem, a step runs on into the next tap instead of being padded.
        runs_on = saturating or (layer.groups == 1 and blocking.reads_past_inputs and not measured)
        merged = 0 if not runs_on else 3 if patches else int(columns_follow_on(layer, unfolded))
        found.append(kind(layer, blocking, unfolded, merged, result=result, outlier_bits=outlier_bits))
    return found


def with_amx(problem: QuantizedProblem, *, patches: bool) -> list[IntegerTiled]:
    """`kernels`, and those on AMX where the target has it. Other targets do not wait for their module."""
    found = kernels(problem, patches=patches)
    if found[0].layer.target.amx:
        found += import_module("dnnkit.ops.quantized.cpu.amx_kernel").kernels(problem, patches=patches)
    return found


def candidates(problem: QuantizedProblem, settings: Settings, kernels: list[IntegerTiled]) -> list[Candidate]:
    def finish(operand: DType, launch: Launch, connect: Callable[[Launch], Kernel]) -> OpenKernel:
        def bind(quantization: Quantization) -> Run:
            arguments, table = requantize.arguments(problem, operand, quantization)
            return connect(launch.changed(arguments, keeping=table)).run

        return OpenKernel(bind, connect(launch).workspace_bytes)

    return [
        offer
        for each in kernels
        for offer in offers(
            problem, settings, [each], functools.partial(finish, each.blocking.tile.operand), steady=True
        )
    ]
