"""Turning a model for whole volumes into one for shards."""

from typing import Any

from torch import nn

from dnnkit.core import checks
from dnnkit.core.errors import InvalidArgument
from dnnkit.torch.distributed import modules
from dnnkit.torch.distributed.ranks import Ranks
from dnnkit.torch.distributed.sync_batch_norm import TORCH_BATCH_NORMS, SyncBatchNorm

_COUNTERPARTS = {
    nn.Conv1d: modules.SplitConv1d,
    nn.Conv2d: modules.SplitConv2d,
    nn.Conv3d: modules.SplitConv3d,
    nn.MaxPool1d: modules.SplitMaxPool1d,
    nn.MaxPool2d: modules.SplitMaxPool2d,
    nn.MaxPool3d: modules.SplitMaxPool3d,
    nn.AvgPool1d: modules.SplitAvgPool1d,
    nn.AvgPool2d: modules.SplitAvgPool2d,
    nn.AvgPool3d: modules.SplitAvgPool3d,
} | dict.fromkeys((*TORCH_BATCH_NORMS, SyncBatchNorm), modules.SplitBatchNorm)

_CONTAINERS = nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict
# Each cell's result comes from that cell's channels alone.
_CELL_BY_CELL = (
    *(nn.Identity, nn.Dropout, nn.AlphaDropout, nn.LocalResponseNorm, nn.CrossMapLRN2d, nn.ChannelShuffle),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.RReLU, nn.ELU, nn.CELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Threshold),
    *(nn.Sigmoid, nn.LogSigmoid, nn.Tanh, nn.Softplus, nn.Softsign, nn.Softshrink, nn.Tanhshrink),
    *(nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish, nn.Hardshrink),
)
_ALONG_ONE_DIM = nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.GLU


def split_model(model: nn.Module, *, dim: int = 2, process_group: Any = None) -> nn.Module:
    """Makes the model's convolutions, poolings and batch norms take shards of a volume that is split along `dim`.

    It changes their classes in place, so parameters, buffers and hooks stay. If any layer would be wrong on a shard, it
    names them all and changes nothing. What a module's own `forward` does besides calling layers is not looked at.
    """
    dim = checks.integer("dim", dim, 2, 4)
    refusals = [
        f"\n  {name or 'the model'} ({type(layer).__name__}): {reason}"
        for name, layer in model.named_modules()
        if (reason := _why_not(layer, dim, process_group))
    ]
    if refusals:
        raise InvalidArgument(f"these layers cannot run on a volume that is split along dim {dim}:{''.join(refusals)}")
    for layer in model.modules():
        if type(layer) in TORCH_BATCH_NORMS:
            layer.activation = None
        if type(layer) in _COUNTERPARTS:
            layer.__class__ = _COUNTERPARTS[type(layer)]
        if isinstance(layer, modules.SplitLayer):
            layer.dim, layer.process_group = dim, process_group
    return model


def _why_not(layer: nn.Module, dim: int, process_group: Any) -> str | None:
    if isinstance(layer, modules.SplitLayer):
        return None
    if type(layer) in _COUNTERPARTS:
        return _why_not_converted(layer, process_group)
    if base := next((each for each in _COUNTERPARTS if isinstance(layer, each)), None):
        return f"it is a subclass of {base.__name__}, and what it adds would be lost"
    if (reason := _why_not_local(layer, dim)) or next(layer.parameters(recurse=False), None) is None:
        return reason
    return "each rank would get only its own part of the gradients of its parameters"


def _why_not_converted(layer: nn.Module, process_group: Any) -> str | None:
    if "forward" in vars(layer):
        return "its forward has been replaced, and would still run"
    if hasattr(layer, "process_group") and Ranks(layer.process_group).group is not Ranks(process_group).group:
        return "it takes its statistics over another process group"
    return modules.why_not_split(layer)


def _why_not_local(layer: nn.Module, dim: int) -> str | None:
    if isinstance(layer, _ALONG_ONE_DIM):
        apart = layer.dim is not None and 0 <= layer.dim != dim
        return None if apart else f"its dim, {layer.dim}, may be the split one; give another, counted from the front"
    if isinstance(layer, nn.Upsample):
        factors = layer.scale_factor if isinstance(layer.scale_factor, tuple) else (layer.scale_factor,)
        repeats = layer.mode.startswith("nearest") and all(factor and factor % 1 == 0 for factor in factors)
        return None if repeats else 'only mode="nearest" with a whole scale_factor needs no other shard'
    from_torch = (each for each in type(layer).__mro__ if each.__module__.startswith("torch."))
    if isinstance(layer, (*_CELL_BY_CELL, nn.PReLU)) or next(from_torch) in _CONTAINERS:
        return None
    return "it would take each shard for a whole volume"
