"""Any layer with a sliding window over a split volume, forward and backward, with the halos hidden behind the interior.

Forward sends the shard's outermost cells, computes the interior, and then the edges. Backward computes the edges first,
sends the halos' gradients home, and computes the rest while they travel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from dnnkit.core.arrays import describe
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.pool.windows import Windows
from dnnkit.torch.distributed.agreement import Facts, agree_on_count, shard_facts, tensor_facts
from dnnkit.torch.distributed.derivatives import refuse_second_derivative
from dnnkit.torch.distributed.halos import Halos, resized, shared_cells
from dnnkit.torch.distributed.partition import Piece, share_of
from dnnkit.torch.distributed.ranks import Ranks
from dnnkit.torch.functional.layouts import in_memory

Parameters = Sequence[torch.Tensor | None]


class SlidingLayer:
    """One call on one rank. A subclass says how to compute a piece."""

    name: str
    blank_value = 0.0  # what a cell of padding must hold to count as padding

    def __init__(
        self, process_group: Any, x: Any, dim: Any, parameters: dict[str, Any], options: dict[str, Any]
    ) -> None:
        def state() -> tuple[Facts, int]:
            facts = shard_facts("x", x, dim) | options
            for name, tensor in ({"x": x} | parameters).items():
                if name != "x":
                    facts |= tensor_facts(name, tensor)
                spec_of(name, tensor)
                if tensor.device != x.device:
                    raise InvalidArgument(f"{name} is on {tensor.device}, but x is on {x.device}")
            return facts, x.shape[dim]

        self.ranks, self.dim = Ranks(process_group), dim
        self.thicknesses = agree_on_count(self.ranks, self.name, state)
        own = spec_of("x", x)
        self.volume = ArraySpec.dense(resized(own.shape, dim, sum(self.thicknesses)), own.order, own.dtype, own.device)
        self.shard_shape, self._order, self._dtype, self._device = own.shape, own.order, x.dtype, x.device

    def partition(self, axes: Sequence[Windows], channels: int, padding_mode: str = "zeros") -> None:
        """`axes` are those of the whole volume."""
        self.axes = [each.axis for each in axes]
        self.share = share_of(self.ranks.own, self.thicknesses, axes[self.dim - 2], padding_mode)
        self.halos = Halos(self.ranks, self.share, self.dim)
        whole = self.shard_shape[0], channels, *(each.output for each in axes)
        self.result_shape = resized(whole, self.dim, self.share.outputs)

    def geometry(self, piece: Piece) -> dict[str, Any]:
        return {
            "stride": tuple(axis.stride for axis in self.axes),
            "dilation": tuple(axis.dilation for axis in self.axes),
            "padding": tuple(
                piece.padding if dim == self.dim else (axis.before, axis.after) for dim, axis in enumerate(self.axes, 2)
            ),
        }

    def empty(self, shape: Sequence[int]) -> torch.Tensor:
        """Laid out like the shard."""
        return torch.empty_permuted(shape, self._order, dtype=self._dtype, device=self._device)

    def slab(self, thickness: int) -> torch.Tensor:
        return self.empty(resized(self.shard_shape, self.dim, thickness))

    def part_of(self, result: torch.Tensor, piece: Piece) -> torch.Tensor:
        return result.narrow(self.dim, piece.outputs.start, len(piece.outputs))

    def forward(self, piece: Piece, x: torch.Tensor, parameters: Parameters, out: torch.Tensor) -> torch.Tensor | None:
        """Gives what backward must keep."""
        raise NotImplementedError

    def backward(self, piece: Piece, dy: torch.Tensor, kept: Any, parameters: Parameters, out: torch.Tensor) -> None:
        """Writes all of `out`, the gradient of the piece's cells."""
        raise NotImplementedError

    def start_parameter_gradients(
        self, dy: torch.Tensor, kept: dict[Piece, Any], parameters: Parameters, wanted: Sequence[bool]
    ) -> Callable[[], Parameters]:
        """Gives a function that waits for their sums over the ranks."""
        return lambda: ()


def spec_of(name: str, tensor: torch.Tensor) -> ArraySpec:
    with torch.no_grad():
        return describe(name, tensor)


class Slide(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: SlidingLayer, x: torch.Tensor, *parameters: torch.Tensor | None) -> torch.Tensor:
        share, dim = layer.share, layer.dim
        wait_for_halos = layer.halos.start_fetching(x)
        y, kept = layer.empty(layer.result_shape), {}
        if interior := share.interior:
            kept[interior] = layer.forward(interior, x, parameters, layer.part_of(y, interior))
        before, after = wait_for_halos()
        parts = (-before.shape[dim], before), (0, x), (x.shape[dim], after)
        for edge in share.edges:
            strip = layer.slab(len(edge.cells))
            if edge.blank:
                strip.fill_(layer.blank_value)
            for target, source in shared_cells(strip, edge.cells, dim, parts):
                target.copy_(source)
            kept[edge] = layer.forward(edge, strip, parameters, layer.part_of(y, edge))
        ctx.layer, ctx.pieces = layer, tuple(kept)
        ctx.save_for_backward(*kept.values(), *parameters)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        layer, saved = ctx.layer, ctx.saved_tensors
        refuse_second_derivative(layer.name)
        dy = in_memory(dy)
        kept, parameters = dict(zip(ctx.pieces, saved)), saved[len(ctx.pieces) :]
        _, wants_dx, *wanted = ctx.needs_input_grad
        finish_dx = _start_data_gradient(layer, dy, kept, parameters) if wants_dx else lambda: None
        wait_for_sums = layer.start_parameter_gradients(dy, kept, parameters, wanted)
        return None, finish_dx(), *wait_for_sums()


def _start_data_gradient(
    layer: SlidingLayer, dy: torch.Tensor, kept: dict[Piece, Any], parameters: Parameters
) -> Callable[[], torch.Tensor | None]:
    """Computes the edges and sends the halos' gradients. Gives a function that does the rest."""
    share, dim, thickness = layer.share, layer.dim, layer.shard_shape[layer.dim]

    def gradient_of(piece: Piece) -> torch.Tensor:
        out = layer.slab(len(piece.cells))
        layer.backward(piece, layer.part_of(dy, piece), kept[piece], parameters, out)
        return out

    def add_edges_to(*parts: tuple[int, torch.Tensor]) -> None:
        for cells, strip in strips:
            for source, target in shared_cells(strip, cells, dim, parts):
                target.add_(source)

    strips = [(edge.cells, gradient_of(edge)) for edge in share.edges]
    before, after = (layer.slab(count).zero_() for count in share.halos)
    add_edges_to((-before.shape[dim], before), (thickness, after))
    add_returned_to = layer.halos.start_returning([before, after])

    def finish() -> torch.Tensor:
        dx = gradient_of(share.interior) if share.interior else layer.slab(thickness).zero_()
        add_edges_to((0, dx))
        add_returned_to(dx)
        return dx

    return finish
