"""Giving a model's modules a `forward` that runs on our kernels, and taking it back."""

import functools
import itertools
from typing import TypeVar

from torch import nn

from dnnkit.core.errors import InvalidArgument
from dnnkit.torch.fusion import packing
from dnnkit.torch.transparency import is_leaf, transparent_methods
from dnnkit.torch.walking import Forward

Model = TypeVar("Model", bound=nn.Module)

INSTALLED = "forward", "_replicate_for_data_parallel"  # the attributes that it gives a module

_OUR_FILES = tuple(f"torch.nn.modules.{name}" for name in ("conv", "batchnorm", "pooling"))
_RECURRENT = (nn.RNN.forward, nn.LSTM.forward, nn.GRU.forward)


def accelerate(model: Model) -> Model:
    """Run the model's convolutions, batch norms, pools, LRNs and RNNs on dnnkit's kernels, fused where its code allows.

    It changes the model in place, and returns it. Call it again after adding modules, or after a write to a parameter
    that does not raise its version counter, as one through `.data`.
    """
    for module in restore(model).modules():
        if "forward" not in vars(module) and (methods := _methods_to_walk(module)):
            _install(module, methods)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, and free the packed weights."""
    check_model(model)
    packing.forget(itertools.chain(model.parameters(), model.buffers()))
    for module in model.modules():
        if type(vars(module).get("forward")) is Forward:
            for name in INSTALLED:
                del vars(module)[name]
    return model


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InvalidArgument(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _install(module: nn.Module, methods: frozenset[str]) -> None:
    vars(module).update(
        forward=Forward(module, methods), _replicate_for_data_parallel=functools.partial(_replica, module)
    )


def _methods_to_walk(module: nn.Module) -> frozenset[str] | None:
    kind = type(module)
    if is_leaf(kind):
        is_ours = kind.forward.__module__ in _OUR_FILES or isinstance(module, nn.LocalResponseNorm)
        return frozenset({"forward"}) if is_ours else None
    return frozenset({"forward"}) if kind.forward in _RECURRENT else transparent_methods(module)


def _replica(module: nn.Module) -> nn.Module:
    """DataParallel's shallow copy would otherwise run the original's parameters."""
    replica = type(module)._replicate_for_data_parallel(module)
    if type(forward := vars(module).get("forward")) is Forward:
        _install(replica, forward.methods)
    return replica
