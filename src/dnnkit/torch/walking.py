"""Running a tree of modules on Values, as far as their code allows."""

from collections.abc import Collection, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from dnnkit.torch.functional.dispatching import PLAIN_TENSORS
from dnnkit.torch.fusion import records, recurrent, tape
from dnnkit.torch.fusion.scope import Scope
from dnnkit.torch.fusion.values import Value
from dnnkit.torch.hooks import global_hooks, own_hooks
from dnnkit.torch.repeating import Tapes
from dnnkit.torch.transparency import PLAIN, is_leaf


class Forward:
    """It stands in a module's own `forward`, so hooks run around it, and it is copied and saved with the module."""

    def __init__(self, module: nn.Module, methods: frozenset[str] = frozenset()) -> None:
        self.module, self.methods = module, methods  # those that run on Values
        self._tapes = Tapes()

    @property
    def __wrapped__(self) -> Any:
        return type(self.module).forward.__get__(self.module)

    def __getattr__(self, name: str) -> Any:
        """Exporters read these of a method."""
        if name not in ("__name__", "__code__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        module = self.module
        if torch.compiler.is_compiling() or _is_traced():
            return type(module).forward(module, *arguments, **keywords)
        if isinstance(module, nn.RNNBase):
            with records.within(module, is_transparent=True), _RecurrentCalls():
                return type(module).forward(module, *arguments, **keywords)
        if not _are_simple((*arguments, *keywords.values()), PLAIN_TENSORS):
            return type(module).forward(module, *arguments, **keywords)
        if len(arguments) == 1 and not keywords:
            return self._tapes.run(module, arguments[0], self._walk)
        return self._walk(*arguments, **keywords)

    def _walk(self, /, *arguments: Any, **keywords: Any) -> Any:
        walk = _Walk(Scope(relays=not is_leaf(type(self.module))))
        return walk.scope.finish(walk.enter(self.module, *walk.scope.wrap((arguments, keywords))))


def _is_traced() -> bool:
    """Tracers and transforms want PyTorch's own operators."""
    return bool(
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    )


def _are_simple(arguments: Any, tensors: Collection[type]) -> bool:
    return all(
        type(each) in tensors or isinstance(each, PLAIN) or (type(each) in (tuple, list) and _are_simple(each, tensors))
        for each in arguments
    )


class _RecurrentCalls(TorchFunctionMode):
    """A recurrent module's own code checks, sorts and reshapes its input, and then makes one call that we take."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in recurrent.CELLS:
            return recurrent.call(function, arguments, keywords or {})
        with records.hushed():
            return function(*arguments, **keywords or {})


class _Walk:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._has_global_hooks = any(global_hooks())

    def call(self, module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
        """As `module(...)`. Hooks and unknown code get real tensors."""
        forward, kind = module.__dict__.get("forward"), type(module)
        is_ours = (
            forward.module is module and not isinstance(module, nn.RNNBase)
            if type(forward) is Forward
            else forward is None and is_leaf(kind)
        )
        if (
            is_ours
            and not (self._has_global_hooks or any(own_hooks(module)) or module._compiled_call_impl)
            and kind.__call__ is nn.Module.__call__
            and _are_simple((*arguments, *keywords.values()), (Value,))
        ):
            return self.enter(module, arguments, keywords)
        with records.within(module, is_transparent=False):
            return self.scope.call_unknown(module, arguments, keywords)

    def enter(self, module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
        kind = type(module)
        if isinstance(module, _BatchNorm) and module.training and is_leaf(kind):
            _note_count(module)
        with records.within(module, is_transparent=True):
            return kind.forward(module if is_leaf(kind) else _StandIn(self, module), *arguments, **keywords)

    def seen(self, attribute: Any) -> Any:
        """What transparent code gets for something that a module holds."""
        if isinstance(attribute, nn.Module):
            return _StandIn(self, attribute)
        if isinstance(attribute, Tensor):
            return Value(self.scope, attribute, constant=isinstance(attribute, nn.Parameter))
        if callable(attribute):
            return lambda *arguments, **keywords: self._call_function(attribute, arguments, keywords)
        return attribute

    def _call_function(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        if getattr(function, "__module__", None) in ("torch", "torch.nn.functional", "torch._C._nn"):
            return self.scope.apply(function, arguments, keywords)
        arguments = [each._module if type(each) is _StandIn else each for each in arguments]
        return self.scope.call_unknown(function, arguments, keywords)


def _note_count(norm: _BatchNorm) -> None:
    """Its code counts the batches on a real tensor, and without a momentum it reads the count too."""
    if norm.track_running_stats and norm.num_batches_tracked is not None:
        tape.counts(norm.num_batches_tracked)
        if norm.momentum is None:
            tape.abandon()


class _StandIn:
    """For a module, in transparent code."""

    __slots__ = ("_module", "_walk")

    def __init__(self, walk: _Walk, module: Any) -> None:
        self._walk, self._module = walk, module

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._walk.call(self._module, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        module = self._module
        if (child := module._modules.get(name)) is not None:
            return _StandIn(self._walk, child)
        if isinstance(module, nn.ModuleDict) and name in ("values", "items"):
            children = {key: self._walk.seen(each) for key, each in module.items()}
            return getattr(children, name)
        method = getattr(type(module), name, None)
        if isinstance(method, FunctionType) and name not in module.__dict__ and name in _walked_methods(module):
            return method.__get__(self)
        if not isinstance(method, PLAIN):  # A property may give anything.
            tape.abandon()
        return self._walk.seen(getattr(module, name))

    def __iter__(self) -> Iterator[Any]:
        return map(self._walk.seen, self._module)

    def __getitem__(self, index: Any) -> Any:
        found = self._module[index]
        if isinstance(index, slice) and isinstance(found, nn.Sequential):
            found.forward = Forward(found)
        return self._walk.seen(found)

    def __len__(self) -> int:
        return len(self._module)

    def __bool__(self) -> bool:
        return bool(self._module)

    def __contains__(self, item: Any) -> bool:
        return item in self._module


def _walked_methods(module: nn.Module) -> frozenset[str]:
    forward = module.__dict__.get("forward")
    return forward.methods if type(forward) is Forward else frozenset()
