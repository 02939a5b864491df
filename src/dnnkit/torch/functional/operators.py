"""What an operator of `torch.ops.dnnkit` defines, and which of two routes a call takes to its kernel.

An eager call on plain tensors goes straight to the primitive, inside an `autograd.Function` if it is recorded. Any
other goes through PyTorch's dispatcher, where tracers, modes and tensor subclasses see it. The dispatcher costs several
times as much. Both routes use the same casts, kernel and gradient.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from dnnkit.core.arrays import Packed
from dnnkit.core.errors import Unsupported
from dnnkit.torch.functional.dispatching import Registration, are_plain
from dnnkit.torch.functional.options import Kind, Options
from dnnkit.torch.functional.recording import function_of


class Operator:
    """A subclass is one operator, and its one instance registers it. Call that with the tensors, and options by name.

    A result that does not apply is None here, and an empty tensor in the dispatcher. Only the first `differentiable`
    results have gradients.
    """

    name: str
    tensors: tuple[str, ...]  # as in a schema. The last may be a list, which takes all the remaining tensors.
    options: Mapping[str, Kind]
    results = "Tensor"
    differentiable = 1
    read_on_host = slice(0)  # the tensors whose values the host reads, which a CUDA graph would not do again

    def run(self, *tensors: Any, **options: Any) -> Any:
        raise NotImplementedError

    def predict(self, *tensors: Any, **options: Any) -> Any:
        """The results of `run`, uninitialised, with exactly their strides. The options are decoded ones."""
        raise NotImplementedError

    def cast(self, device: str, tensors: Sequence[Any], options: Options) -> Sequence[Any]:
        """The tensors as autocast would have them."""
        return tensors

    def recorded_as(self, tensors: Sequence[Any], options: Options) -> Any:
        """The results by way of other calls, if this one would not leave what its gradient needs. Otherwise None."""
        return None

    def keep(self, ctx: Any, results: Any, *tensors: Any) -> None:
        """Save what `backward` needs, beside `ctx.options`."""

    def backward(self, ctx: Any, *gradients: Any) -> Sequence[Any]:
        """A gradient or None for each tensor. The first of those given is laid out like its result."""
        raise Unsupported(
            f"dnnkit::{self.name} has no derivative, so a second derivative cannot pass through it;"
            " use PyTorch's own layer there"
        )

    def spatial_rank(self, tensors: Sequence[Any], options: Options) -> int:
        return tensors[0].dim() - 2

    def __init__(self) -> None:
        self.tensor_names = [argument.split()[-1] for argument in self.tensors]
        # The Python half of `apply` serves only torch.func, which never gets this far.
        self._apply = super(torch.autograd.Function, function_of(self)).apply  # type: ignore[misc]
        self._registration = Registration(self, casts=type(self).cast is not Operator.cast)

    def __call__(self, *tensors: Any, **options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if any(isinstance(tensor, Packed) for tensor in tensors):
                return _outside_the_graph(self, tensors, options)
            return self._registration.call(tensors, options)
        if not are_plain(tensors):
            return self._registration.call(tensors, options)
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device := _device_of(tensors[0])):
            tensors = tuple(self.cast(device, tensors, options))
        if self.is_recorded(tensors):
            return self.record(tensors, options, self.run)
        return self.run(*tensors, **options)

    def is_recorded(self, tensors: Sequence[Any]) -> bool:
        """A tangent must reach the `autograd.Function`, which refuses it, or it would be lost."""
        if not self.differentiable:
            return False
        return (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)) or (
            forward_ad._current_level >= 0
            and any(isinstance(each, Tensor) and forward_ad.unpack_dual(each).tangent is not None for each in tensors)
        )

    def record(self, tensors: Sequence[Any], options: Options, compute: Callable[..., Any]) -> Any:
        results = self.recorded_as(tensors, options)
        return self._apply(*tensors, options, compute) if results is None else results


def _device_of(tensor: Tensor) -> str:
    return "cpu" if tensor.is_cpu else "cuda"


@torch._disable_dynamo
def _outside_the_graph(operator: Operator, tensors: Sequence[Any], options: Options) -> Any:
    """A graph cannot hold a `dk.pack`."""
    return operator(*tensors, **options)
