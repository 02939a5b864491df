"""Fetching the cells beyond a shard, and returning their gradients to where they came from."""

from collections.abc import Callable, Iterator, Sequence

import torch

from dnnkit.torch.distributed.partition import Share
from dnnkit.torch.distributed.ranks import Ranks

BEFORE, AFTER = SIDES = 0, 1


class Halos:
    def __init__(self, ranks: Ranks, share: Share, dim: int) -> None:
        self.ranks, self.share, self.dim = ranks, share, dim

    def start_fetching(self, shard: torch.Tensor) -> Callable[[], list[torch.Tensor]]:
        """Gives a function that waits for the halo before the shard and the one after it."""
        lent = [self._outermost(shard, side, self.share.lent[side]) for side in SIDES]
        wait = self._start_swap(lent, self.share.halos)

        def finish() -> list[torch.Tensor]:
            received = wait()
            return [received[side] if side in received else self._padding(shard, side) for side in SIDES]

        return finish

    def start_returning(self, gradients: Sequence[torch.Tensor]) -> Callable[[torch.Tensor], None]:
        """Takes the gradients of both halos. Gives a function that adds those of this shard's lent cells to its dx."""
        wait = self._start_swap(gradients, self.share.lent)

        def finish(dx: torch.Tensor) -> None:
            received = wait()
            for side in SIDES:
                if side in received:
                    self._outermost(dx, side, self.share.lent[side]).add_(received[side])
                elif self.share.halos[side]:
                    self._add_padding_gradient(dx, side, gradients[side])

        return finish

    def _start_swap(
        self, outgoing: Sequence[torch.Tensor], incoming: Sequence[int]
    ) -> Callable[[], dict[int, torch.Tensor]]:
        """All travel channels-last, whatever each rank's layout. What comes back is by side."""
        neighbours = {side: peer for side, peer in enumerate(self.share.neighbours) if peer is not None}
        sends = [(peer, outgoing[side].movedim(1, -1)) for side, peer in neighbours.items()]
        # In a ring of two both neighbours are one rank, and what it sends backward arrives here from after.
        sides, like = list(reversed(neighbours)), outgoing[BEFORE].movedim(1, -1)
        receives = [(neighbours[side], resized(like.shape, self.dim - 1, incoming[side])) for side in sides]
        wait = self.ranks.start_exchange(sends, receives, like)
        return lambda: {side: tensor.movedim(-1, 1) for side, tensor in zip(sides, wait())}

    def _outermost(self, shard: torch.Tensor, side: int, count: int, skip: int = 0) -> torch.Tensor:
        return shard.narrow(self.dim, skip if side == BEFORE else shard.shape[self.dim] - count - skip, count)

    def _padding(self, shard: torch.Tensor, side: int) -> torch.Tensor:
        count = self.share.halos[side]
        if not count:
            return self._outermost(shard, side, 0)
        if self.share.padding_mode == "reflect":
            return self._outermost(shard, side, count, skip=1).flip(self.dim)
        return self._outermost(shard, side, 1).expand(resized(shard.shape, self.dim, count))

    def _add_padding_gradient(self, dx: torch.Tensor, side: int, gradient: torch.Tensor) -> None:
        if self.share.padding_mode == "reflect":
            self._outermost(dx, side, self.share.halos[side], skip=1).add_(gradient.flip(self.dim))
        else:
            self._outermost(dx, side, 1).add_(gradient.sum(self.dim, keepdim=True))


def resized(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def shared_cells(
    strip: torch.Tensor, cells: range, dim: int, parts: Sequence[tuple[int, torch.Tensor]]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Views of the same cells in a strip and in each part that it meets. A part comes with its first cell."""
    for start, part in parts:
        first, stop = max(cells.start, start), min(cells.stop, start + part.shape[dim])
        if first < stop:
            yield strip.narrow(dim, first - cells.start, stop - first), part.narrow(dim, first - start, stop - first)
