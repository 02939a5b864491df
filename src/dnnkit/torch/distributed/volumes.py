"""Between a whole volume, of which every rank has a copy, and its shards. Each is the other's gradient."""

from collections.abc import Sequence
from typing import Any

import torch

from dnnkit.core import checks
from dnnkit.core.errors import InvalidArgument
from dnnkit.torch.distributed.agreement import Facts, agree_on_count, shard_facts, tensor_facts
from dnnkit.torch.distributed.derivatives import refuse_second_derivative
from dnnkit.torch.distributed.halos import resized
from dnnkit.torch.distributed.ranks import Ranks


@torch.compiler.disable
def split_volume(
    volume: torch.Tensor, *, sizes: Sequence[int] | None = None, dim: int = 2, process_group: Any = None
) -> torch.Tensor:
    """A copy of this rank's shard. `sizes` has every rank's cells along `dim`; by default they are nearly equal."""
    ranks = Ranks(process_group)

    def state() -> tuple[Facts, int]:
        facts = shard_facts("volume", volume, dim) | tensor_facts("volume", volume)
        thicknesses = _thicknesses(volume.shape[dim], ranks.count, sizes)
        return facts | {"sizes": thicknesses}, thicknesses[ranks.own]

    return _Split.apply(volume, _Cuts(ranks, dim, agree_on_count(ranks, "split_volume", state)))


@torch.compiler.disable
def gather_volume(shard: torch.Tensor, *, dim: int = 2, process_group: Any = None) -> torch.Tensor:
    """The whole volume, on every rank. Backward takes it that all ranks compute one and the same loss from it."""
    ranks = Ranks(process_group)
    thicknesses = agree_on_count(ranks, "gather_volume", lambda: (shard_facts("shard", shard, dim), shard.shape[dim]))
    return _Gather.apply(shard, _Cuts(ranks, dim, thicknesses))


def _thicknesses(cells: int, ranks: int, sizes: Any) -> tuple[int, ...]:
    if sizes is None:
        return tuple(cells // ranks + (rank < cells % ranks) for rank in range(ranks))
    if checks.is_sequence(sizes) and len(sizes) == ranks:
        thicknesses = tuple(checks.integer("each of sizes", size, 0) for size in sizes)
        if sum(thicknesses) == cells:
            return thicknesses
    raise InvalidArgument(f"sizes must be {ranks} integers, one for each rank, that add up to {cells}; got {sizes!r}")


class _Cuts:
    def __init__(self, ranks: Ranks, dim: int, thicknesses: tuple[int, ...]) -> None:
        self.ranks, self.dim, self.thicknesses = ranks, dim, thicknesses

    def take(self, volume: torch.Tensor) -> torch.Tensor:
        return volume.split(self.thicknesses, self.dim)[self.ranks.own].clone()

    def join(self, shard: torch.Tensor) -> torch.Tensor:
        dim = self.dim
        padded = shard.new_zeros(resized(shard.shape, dim, max(self.thicknesses)))  # Gloo gathers only equal shapes.
        padded.narrow(dim, 0, shard.shape[dim]).copy_(shard)
        volume = torch.empty_permuted(
            resized(shard.shape, dim, sum(self.thicknesses)), shard.dim_order(), dtype=shard.dtype, device=shard.device
        )
        for target, source in zip(volume.split(self.thicknesses, dim), self.ranks.gather(padded)):
            target.copy_(source.narrow(dim, 0, target.shape[dim]))
        return volume


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, volume: torch.Tensor, cuts: _Cuts) -> torch.Tensor:
        ctx.cuts = cuts
        return cuts.take(volume)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        refuse_second_derivative("split_volume")
        return ctx.cuts.join(gradient), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: torch.Tensor, cuts: _Cuts) -> torch.Tensor:
        ctx.cuts = cuts
        return cuts.join(shard)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        refuse_second_derivative("gather_volume")
        return ctx.cuts.take(gradient), None
