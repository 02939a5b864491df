"""PyTorch's layers for a split volume. Each takes its namesake's arguments, and `dim` and `process_group`."""

import zlib
from typing import Any

import torch
from torch import nn

from dnnkit.core.errors import InvalidArgument
from dnnkit.torch.distributed.agreement import Facts, agree_on_count, shard_facts
from dnnkit.torch.distributed.conv import split_conv
from dnnkit.torch.distributed.pool import split_avg_pool, split_max_pool
from dnnkit.torch.distributed.ranks import Ranks
from dnnkit.torch.distributed.statistics import Statistics
from dnnkit.torch.distributed.sync_batch_norm import SyncBatchNorm


class SplitLayer(nn.Module):
    _parameters_compared = False

    def __init__(self, *arguments: Any, dim: int = 2, process_group: Any = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.dim = dim
        # Batch norm also takes the group by position.
        self.process_group = getattr(self, "process_group", None) if process_group is None else process_group
        if reason := why_not_split(self):
            raise InvalidArgument(f"{type(self).__name__}: {reason}")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, dim={self.dim}"

    @torch.compiler.disable
    def _compare_parameters_once(self) -> None:
        """Ranks that were seeded differently would each compute a part of a different model."""
        if self._parameters_compared:
            return
        facts = {f"the values of {name}, by checksum": _checksum(each) for name, each in self.named_parameters()}
        agree_on_count(Ranks(self.process_group), type(self).__name__, lambda: (facts, 0))
        self._parameters_compared = True


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())


def why_not_split(layer: nn.Module) -> str | None:
    """The options of PyTorch's pooling that have no counterpart here."""
    if getattr(layer, "return_indices", False):
        return "return_indices=True is not supported on a split volume"
    if getattr(layer, "divisor_override", None) is not None:
        return f"divisor_override={layer.divisor_override} is not supported on a split volume"
    return None


class _SplitConv(SplitLayer):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        self._compare_parameters_once()
        return split_conv(
            input,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            padding_mode=self.padding_mode,
            dim=self.dim,
            process_group=self.process_group,
        )


class _SplitPool(SplitLayer):
    _axes: int

    def _options(self, *names: str) -> dict[str, Any]:
        """With a value for each axis, so that an input without a batch is refused rather than misread."""
        given = {"window": self.kernel_size} | {name: getattr(self, name) for name in names}
        lists = {name: tuple(value) if isinstance(value, tuple | list) else (value,) for name, value in given.items()}
        options = {name: values * self._axes if len(values) == 1 else values for name, values in lists.items()}
        return options | {"ceil_mode": self.ceil_mode, "dim": self.dim, "process_group": self.process_group}


class _SplitMaxPool(_SplitPool):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return split_max_pool(input, **self._options("stride", "padding", "dilation"))


class _SplitAvgPool(_SplitPool):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return split_avg_pool(input, **self._options("stride", "padding"), count_padding=self.count_include_pad)


class SplitConv1d(_SplitConv, nn.Conv1d):
    """`nn.Conv1d` of a split signal."""


class SplitConv2d(_SplitConv, nn.Conv2d):
    """`nn.Conv2d` of a split image."""


class SplitConv3d(_SplitConv, nn.Conv3d):
    """`nn.Conv3d` of a split volume."""


class SplitMaxPool1d(_SplitMaxPool, nn.MaxPool1d):
    """`nn.MaxPool1d` of a split signal."""

    _axes = 1


class SplitMaxPool2d(_SplitMaxPool, nn.MaxPool2d):
    """`nn.MaxPool2d` of a split image."""

    _axes = 2


class SplitMaxPool3d(_SplitMaxPool, nn.MaxPool3d):
    """`nn.MaxPool3d` of a split volume."""

    _axes = 3


class SplitAvgPool1d(_SplitAvgPool, nn.AvgPool1d):
    """`nn.AvgPool1d` of a split signal."""

    _axes = 1


class SplitAvgPool2d(_SplitAvgPool, nn.AvgPool2d):
    """`nn.AvgPool2d` of a split image."""

    _axes = 2


class SplitAvgPool3d(_SplitAvgPool, nn.AvgPool3d):
    """`nn.AvgPool3d` of a split volume."""

    _axes = 3


class SplitBatchNorm(SplitLayer, SyncBatchNorm):
    """Batch norm of a split volume.

    Unlike `SyncBatchNorm`, it gives every rank the whole gradients of its parameters, as the split convolutions do, and
    without running statistics it takes the whole volume's in eval mode too.
    """

    _sums_parameter_gradients = True

    def _merged_statistics(self, ranks: Ranks, x: Any, residual: Any) -> Statistics | None:
        def state() -> tuple[Facts, int]:
            facts = shard_facts("the input", x, self.dim) | self._checked_facts(x, residual)
            trained = [name for name, parameter in self.named_parameters() if parameter.requires_grad]
            return facts | {"training": self.training, "measuring": self._measures, "what is trained": trained}, 0

        self._compare_parameters_once()
        agree_on_count(ranks, type(self).__name__, state)
        return self._gathered_statistics(ranks, x, residual) if self._measures else None
