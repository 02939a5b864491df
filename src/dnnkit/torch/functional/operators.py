"""An operator of `torch.ops.dnnkit`, and the two routes to its kernel.

An eager call on plain tensors goes straight to the primitive, inside an `autograd.Function` if it is recorded. Any
other goes through PyTorch's dispatcher, where tracers, modes and tensor subclasses see it. The dispatcher costs several
times as much. Both routes use the same casts, kernel and gradient.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from dnnkit.core import settings
from dnnkit.core.arrays import Packed
from dnnkit.core.errors import InvalidArgument, Unsupported
from dnnkit.dispatch.primitive import hashable
from dnnkit.torch.functional.layouts import arranged, in_memory, layout_of
from dnnkit.torch.functional.options import Kind

Options = dict[str, Any]

_LIBRARY = torch.library.Library("dnnkit", "FRAGMENT")
_TAGS = torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag  # The results' strides follow from the arguments'.
_AUTOCAST_KEYS = {"cpu": torch._C.DispatchKey.AutocastCPU, "cuda": torch._C.DispatchKey.AutocastCUDA}
_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_PLAIN = _TENSORS | {Packed, type(None)}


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
        self._names = [argument.split()[-1] for argument in self.tensors]
        self._ends_in_list = "[]" in self.tensors[-1]
        # The Python half of `apply` serves only torch.func, which never gets this far.
        self._apply = super(torch.autograd.Function, _function_of(self)).apply  # type: ignore[misc]
        self._overload = self._register(self.name, _TAGS)
        if self.read_on_host != slice(0):
            self._on_host = self._register(f"{self.name}.on_host", (*_TAGS, torch.Tag.cudagraph_unsafe))
        self._reads = self.read_on_host.start, self.read_on_host.stop

    def __call__(self, *tensors: Any, **options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if any(isinstance(tensor, Packed) for tensor in tensors):
                return _outside_the_graph(self, tensors, options)
            return self._dispatch(tensors, options)
        if not are_plain(tensors):
            return self._dispatch(tensors, options)
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device := _device_of(tensors[0])):
            tensors = tuple(self.cast(device, tensors, options))
        if self._is_recorded(tensors):
            return self._record(tensors, options, self.run)
        return self.run(*tensors, **options)

    def _is_recorded(self, tensors: Sequence[Any]) -> bool:
        """A tangent must reach the `autograd.Function`, which refuses it, or it would be lost."""
        if not self.differentiable:
            return False
        return (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)) or (
            forward_ad._current_level >= 0
            and any(isinstance(each, Tensor) and forward_ad.unpack_dual(each).tangent is not None for each in tensors)
        )

    def _record(self, tensors: Sequence[Any], options: Options, compute: Callable[..., Any]) -> Any:
        results = self.recorded_as(tensors, options)
        return self._apply(*tensors, options, compute) if results is None else results

    def _dispatch(self, tensors: Sequence[Any], options: Options) -> Any:
        for place, tensor in enumerate(tensors):
            if not isinstance(tensor, Tensor) and (tensor is not None or place == 0):
                name = self._name_at(place)
                hint = "; dk.pack serves only eager calls on plain tensors" if isinstance(tensor, Packed) else ""
                raise InvalidArgument(f"{name} must be a PyTorch tensor, got {type(tensor).__name__}{hint}")
            if tensor is not None and tensor.is_nested:
                raise InvalidArgument(f"{self._name_at(place)} must be a dense tensor, got a nested one")
        arguments, rank = self._grouped(tensors), self.spatial_rank(tensors, options)
        for name, kind in self.options.items():
            arguments += kind.encode(name, options[name], rank)
        start, stop = self._reads
        overload = self._on_host if any(each is not None for each in tensors[start:stop]) else self._overload
        return overload(*arguments)

    def _name_at(self, place: int) -> str:
        return self._names[min(place, len(self._names) - 1)]

    def _grouped(self, tensors: Sequence[Any]) -> list[Any]:
        last = len(self._names) - 1
        return [*tensors[:last], list(tensors[last:])] if self._ends_in_list else list(tensors)

    def _tensors_in(self, arguments: Sequence[Any]) -> Sequence[Any]:
        count = len(self._names)
        return (*arguments[: count - 1], *arguments[count - 1]) if self._ends_in_list else arguments[:count]

    def _options_in(self, arguments: Sequence[Any]) -> Options:
        options, start = {}, len(self._names)
        for name, (spelled, _, decode) in self.options.items():
            options[name] = decode(*arguments[start : (start := start + len(spelled))])
        return options

    def _register(self, name: str, tags: tuple[Any, ...]) -> Any:
        spelled = [argument.format(option) for option, kind in self.options.items() for argument in kind.arguments]
        _LIBRARY.define(f"{name}({', '.join([*self.tensors, *spelled])}) -> {self.results}", tags=tags)
        overload = getattr(getattr(torch.ops.dnnkit, self.name), name.partition(".")[2] or "default")
        kernels = {
            "CompositeExplicitAutograd": functools.partial(self._compute, self.run),
            "Autograd": functools.partial(self._under_autograd, overload),
        }
        if type(self).cast is not Operator.cast:
            kernels |= {
                key.name: functools.partial(self._under_autocast, overload, device)
                for device, key in _AUTOCAST_KEYS.items()
            }
        for key, kernel in kernels.items():
            _LIBRARY.impl(name, _hidden_from_dynamo(kernel), key)
        torch.library.register_fake(overload, lambda *given: self._trace(overload, *given), lib=_LIBRARY)
        return overload

    def _trace(self, overload: Any, *arguments: Any) -> Any:
        # Inductor 2.11 formats a log message on meeting an unknown operator, in time exponential in the graph's depth.
        if (lowering := sys.modules.get("torch._inductor.lowering")) and overload not in lowering.lowerings:
            lowering.make_fallback(overload, warn=False)
        first, *others = self._tensors_in(arguments)
        if not first.is_meta and any(each is not None and each.is_meta for each in others):
            # The dispatcher comes here if any is on meta, and the caller would take the prediction for a result.
            raise InvalidArgument(f"{self._names[0]} is on {first.device}, but another tensor is on device meta")
        return self._compute(self.predict, *arguments)

    def _compute(self, method: Callable[..., Any], *arguments: Any) -> Any:
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self._compute(method, *arguments)
        return _filled(method(*self._tensors_in(arguments), **self._options_in(arguments)), arguments[0])

    def _under_autocast(self, overload: Any, device: str, *arguments: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST_KEYS[device])):
            tensors = self.cast(device, self._tensors_in(arguments), self._options_in(arguments))
            return overload(*self._grouped(tensors), *arguments[len(self._names) :])

    def _under_autograd(self, overload: Any, *arguments: Any) -> Any:
        def below(*tensors: Any, **options: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                results = overload(*self._grouped(tensors), *arguments[len(self._names) :])
            return tuple(results) if isinstance(results, list) else results

        tensors = self._tensors_in(arguments)
        if not self._is_recorded(tensors):
            # Compiled graphs come this way, and need not pay for a second trip through the dispatcher.
            return self._compute(self.run, *arguments) if are_plain(tensors) else below(*tensors)
        if torch._C._are_functorch_transforms_active():
            raise Unsupported(f"torch.func cannot differentiate dnnkit::{self.name}; use torch.autograd")
        return _filled(self._record(tensors, self._options_in(arguments), below), arguments[0])


def are_plain(tensors: Sequence[Any]) -> bool:
    """Whether nothing in the dispatcher would want to see a call on them."""
    return (
        type(tensors[0]) in _TENSORS
        and _PLAIN.issuperset(map(type, tensors))
        and not tensors[0].is_meta
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
    )


def _device_of(tensor: Tensor) -> str:
    return "cpu" if tensor.is_cpu else "cuda"


def _frozen(options: Options) -> Options:
    """The caller may change a list before the backward pass."""
    try:
        hash(tuple(options.values()))
    except TypeError:
        return {name: hashable(value) for name, value in options.items()}
    return options


def _filled(results: Any, like: Tensor) -> Any:
    if isinstance(results, Tensor):
        return results
    return tuple(like.new_empty(0) if each is None else each for each in results)


def _hidden_from_dynamo(kernel: Callable[..., Any]) -> Callable[..., Any]:
    return torch._disable_dynamo(lambda *arguments: kernel(*arguments))


@torch._disable_dynamo
def _outside_the_graph(operator: Operator, tensors: Sequence[Any], options: Options) -> Any:
    """A graph cannot hold a `dk.pack`."""
    return operator(*tensors, **options)


def _function_of(operator: Operator) -> Any:
    """Its arguments are the tensors, the options, and the function that computes the results."""
    count = operator.differentiable

    def forward(ctx: Any, *arguments: Any) -> Any:
        tensors, (options, compute) = arguments[:-2], arguments[-2:]
        results = first = compute(*tensors, **options)
        if type(results) is tuple:
            first = results[0]
            ctx.mark_non_differentiable(*[each for each in results[count:] if each is not None])
        ctx.set_materialize_grads(False)
        ctx.options, ctx.settings = _frozen(options), settings.chosen.get()
        ctx.result = None if first is None else layout_of(first)
        operator.keep(ctx, results, *tensors)
        return results

    def backward(ctx: Any, first: Tensor | None, *others: Tensor | None) -> tuple[Any, ...]:
        others = tuple([None if each is None else in_memory(each) for each in others[: count - 1]]) if count > 1 else ()
        if first is not None:
            first = arranged(in_memory(first), ctx.result)
        elif all(each is None for each in others):
            return (None,) * len(ctx.needs_input_grad)
        if ctx.settings is None:
            return *operator.backward(ctx, first, *others), None, None
        with settings.use(ctx.settings):  # A GPU's backward pass has a thread of its own, which no dk.config reaches.
            return *operator.backward(ctx, first, *others), None, None

    def jvp(ctx: Any, *tangents: Any) -> None:
        raise Unsupported(f"dnnkit::{operator.name} has no forward-mode derivative")

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward), "jvp": staticmethod(jvp)}
    return type("Dnnkit" + operator.name.title().replace("_", ""), (torch.autograd.Function,), methods)


def save(ctx: Any, *tensors: Any) -> None:
    """As `ctx.save_for_backward`, where weights may come from `dk.pack`."""
    ctx.packed = None
    if Packed in map(type, tensors):
        ctx.packed = [each if type(each) is Packed else None for each in tensors]
        tensors = tuple(None if type(each) is Packed else each for each in tensors)
    ctx.save_for_backward(*tensors)


def saved(ctx: Any) -> Sequence[Any]:
    if ctx.packed is None:
        return ctx.saved_tensors
    return [packed or tensor for packed, tensor in zip(ctx.packed, ctx.saved_tensors)]
