"""The statistics of a batch that is spread over ranks, without reading anything back from a device.

`dk.merge_statistics` and the running statistics of `dk.batch_norm_training` take the counts as Python integers. After
a collective on a card, reading those would make the host wait, so the counts stay in tensors here.
"""

from typing import NamedTuple, Self

import torch

import dnnkit as dk


class Statistics(NamedTuple):
    """All are float64."""

    mean: torch.Tensor
    variance: torch.Tensor  # biased
    count: torch.Tensor  # a scalar

    @classmethod
    def merged(cls, rows: torch.Tensor) -> Self:
        """From each rank's `row_of`."""
        counts, (means, variances) = rows[:, :1], rows[:, 1:].chunk(2, dim=1)
        count = counts.sum()
        shares = counts / count.clamp(min=1)
        mean = (means * shares).sum(0)
        return cls(mean, ((variances + (means - mean).square()) * shares).sum(0), count)

    def update(
        self, running_mean: torch.Tensor, running_variance: torch.Tensor, momentum: float | torch.Tensor
    ) -> None:
        """An empty batch leaves them."""
        weight = self.count.clamp(max=1) * momentum
        unbiased = self.variance * (self.count / (self.count - 1).clamp(min=1))
        for running, own in ((running_mean, self.mean), (running_variance, unbiased)):
            running.copy_(running.double().lerp(own, weight))


def row_width(channels: int) -> int:
    return 1 + 2 * channels


def row_of(x: torch.Tensor) -> torch.Tensor:
    """This rank's count, means and variances."""
    if not x.numel():
        return x.new_zeros(row_width(x.shape[1]), dtype=torch.float64)
    mean, variance, count = dk.batch_norm_statistics(x.detach())
    return torch.cat([mean.new_full((1,), count, dtype=torch.float64), mean, variance])
