"""Layers that span processes: batch norm over a spread batch, and convolution and pooling over a split volume."""

from dnnkit.torch.distributed.conv import split_conv
from dnnkit.torch.distributed.convert import split_model
from dnnkit.torch.distributed.modules import (
    SplitAvgPool1d,
    SplitAvgPool2d,
    SplitAvgPool3d,
    SplitBatchNorm,
    SplitConv1d,
    SplitConv2d,
    SplitConv3d,
    SplitMaxPool1d,
    SplitMaxPool2d,
    SplitMaxPool3d,
)
from dnnkit.torch.distributed.pool import split_avg_pool, split_max_pool
from dnnkit.torch.distributed.sync_batch_norm import SyncBatchNorm
from dnnkit.torch.distributed.volumes import gather_volume, split_volume

__all__ = [
    "SplitAvgPool1d",
    "SplitAvgPool2d",
    "SplitAvgPool3d",
    "SplitBatchNorm",
    "SplitConv1d",
    "SplitConv2d",
    "SplitConv3d",
    "SplitMaxPool1d",
    "SplitMaxPool2d",
    "SplitMaxPool3d",
    "SyncBatchNorm",
    "gather_volume",
    "split_avg_pool",
    "split_conv",
    "split_max_pool",
    "split_model",
    "split_volume",
]
