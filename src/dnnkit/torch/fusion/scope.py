"""One run of a model's code on Values."""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn import Parameter
from torch.nn import functional as torch_functional

from dnnkit.core.errors import InvalidArgument
from dnnkit.torch.functional.dispatching import PLAIN_TENSORS
from dnnkit.torch.functional.layouts import holds
from dnnkit.torch.fusion import records, recurrent, tape
from dnnkit.torch.fusion.chain import Chain, run_whole
from dnnkit.torch.fusion.steps import RECOGNISERS, Act, Add, Conv, Declined, Norm, Step, Whole
from dnnkit.torch.fusion.values import Value, mapped

_TYPES = PLAIN_TENSORS | {FakeTensor, FunctionalTensor}
_DTYPES = frozenset({torch.float32, torch.float16, torch.bfloat16, torch.float64})

# Their results do not depend on the layout of their inputs, and are no views of them.
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "neg", "abs", "clamp", "exp", "sqrt", "pow", "square")
_ACTIVATIONS = ("relu", "relu6", "sigmoid", "tanh", "silu", "mish", "gelu", "elu", "leaky_relu", "prelu", "softplus")
_ANY_LAYOUT = frozenset(
    getattr(owner, spelling, None)
    for name in (
        *_ARITHMETIC,
        *_ACTIVATIONS,
        "hardswish",
        "hardsigmoid",
        "hardtanh",
        "cat",
        "concat",
        "interpolate",
        "mean",
    )
    for spelling in (name, f"{name}_", f"__{name}__", f"__r{name}__", f"__i{name}__")
    for owner in (torch, torch_functional, Tensor)
) | {torch_functional.pad, torch._C._nn.pad}
_FACTS = frozenset({"shape", "ndim", "dtype", "device", "is_cuda", "requires_grad"})
_ASK_FACTS = frozenset({Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__})
_DROPOUTS = frozenset(getattr(torch_functional, f"dropout{rank}") for rank in ("", "1d", "2d", "3d"))
_OPERATORS = {
    getattr(operator, name): getattr(Tensor, f"__{name}__")
    for name in ("add", "iadd", "sub", "isub", "mul", "imul", "truediv")
}


class Scope:
    """`relays` says whether there are enough layers to pay for changing the layout."""

    def __init__(self, *, relays: bool) -> None:
        self._relays = relays
        self._waiting: list[weakref.ref[Value]] = []
        self._owing: list[Value] = []  # Running statistics are updated even if nothing uses the result.

    def wrap(self, nest: Any) -> Any:
        return mapped(lambda tensor: Value(self, tensor), Tensor, nest)

    def finish(self, nest: Any) -> Any:
        """The results, as PyTorch would have laid them out."""
        results = mapped(Value._restored, Value, nest)
        self._pay_updates()
        return results

    def apply(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if arguments and type(arguments[0]) is Value:
            function = _OPERATORS.get(function, function)
        if recognise := RECOGNISERS.get(function):
            try:
                return self._take(*recognise(*arguments, **keywords))
            except (Declined, InvalidArgument, _NotFused) as refusal:
                reason = str(refusal)
            except TypeError:
                reason = "its arguments are not the usual ones"
            if function not in _ANY_LAYOUT:
                with records.declined(function.__name__, reason):
                    return self.call(function, arguments, keywords)
        if function in _ASK_FACTS or (function is getattr and arguments[1] in _FACTS):
            return function(*mapped(Value._computed, Value, arguments), **keywords)
        if function in _DROPOUTS and not keywords.get("training", all(arguments[2:3])):
            return arguments[0]
        if function in recurrent.CELLS:
            return self.call(lambda *given, **named: recurrent.call(function, given, named), arguments, keywords)
        return self.call(function, arguments, keywords, any_layout=function in _ANY_LAYOUT)

    def call(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        keywords: dict[str, Any],
        *,
        any_layout: bool = False,
    ) -> Any:
        """Run any code on the tensors behind the Values. It may write to them, or change such state as autocast."""
        given: dict[int, Value] = {}

        def unwrap(value: Value) -> Tensor:
            tensor = value._computed() if any_layout else value._restored()
            given[id(tensor)] = value
            return tensor

        arguments, keywords = mapped(unwrap, Value, (arguments, keywords))
        if not any_layout or _writes(function, arguments, keywords):
            self._run_readers_of([value._tensor for value in given.values()] or None)
        relaid = any(value._relaid for value in given.values())

        def wrap(tensor: Tensor) -> Value:
            return given[id(tensor)] if id(tensor) in given else Value(self, tensor, relaid=relaid)

        return mapped(wrap, Tensor, tape.perform(function, *arguments, **keywords))

    def call_unknown(self, function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """As `call`, for code that might also read running statistics."""
        tape.abandon()
        self._pay_updates()
        return self.call(function, arguments, keywords)

    def _take(self, source: Any, step: Step) -> Any:
        step.where = records.present_module()
        if isinstance(step, Add):
            return self._add(source, step)
        if type(source) is not Value:  # The code could write to it unseen.
            raise Declined("its input does not come from the model's")
        if isinstance(step, Act):
            return self._extended(source, source._chain and source._chain.with_activation(step), step)
        if isinstance(step, Whole):
            x = _checked(source._computed(), step.ranks)
            y = run_whole(step, x)
            return Value(self, y, relaid=source._relaid or not _is_channels_last(x))
        constant = all(each._constant if type(each) is Value else _is_constant(step, each) for each in step.operands)
        step.operands = tuple(each._computed() if type(each) is Value else each for each in step.operands)
        for operand in step.operands:
            if operand is not None:
                _checked(operand, range(1, 6))
        return self._conv(source, step, constant) if isinstance(step, Conv) else self._norm(source, step, constant)

    def _conv(self, source: Value, conv: Conv, constant: bool) -> Value:
        w, bias = conv.operands
        head = source._chain if source._chain and source._chain.done is not None else None
        x = _checked(head.x if head else source._computed(), range(conv.rank + 2, conv.rank + 3))
        if w is None or w.dim() != x.dim():
            raise Declined(f"it needs weights of {x.dim()} dimensions")
        dtype, device = x.dtype, "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(device) and torch.float64 not in (dtype, w.dtype):
            dtype = torch.get_autocast_dtype(device)
        elif w.dtype != dtype:
            raise Declined(f"its input is {dtype} and its weights are {w.dtype}")
        elif bias is not None and bias.dtype != dtype:
            raise Declined(f"its input is {dtype} and its bias is {bias.dtype}")
        is_interleaved = _is_channels_last(x)
        stays = x.dim() > 3 and ((is_interleaved and not source._relaid) or _is_channels_last(w))
        if x.is_cuda and (dtype == torch.float64 or not torch.backends.cudnn.enabled):
            stays = False  # PyTorch's result is then contiguous, whatever it is given.
        if (self._relays or stays) and not (is_interleaved or head):
            with records.hushed():
                x = tape.perform(_interleaved, x)
        return self._deferred(Chain(x, dtype, constant, conv=conv, head=head), relaid=not stays)

    def _norm(self, source: Value, norm: Any, constant: bool) -> Value:
        if source._chain and (folded := source._chain.with_norm(norm, constant)):
            return self._deferred(folded, relaid=source._relaid)
        self._owing = [each for each in self._owing if _owes(each)]
        if any(_owes(each).operands[0] is norm.operands[0] for each in self._owing):
            self._pay_updates()
        statistics = None
        if norm.training and source._chain and (measured := source._chain.measured(norm)):
            source._chain, (source._tensor, statistics) = None, measured
        x = _checked(source._computed(), range(2, 6))
        if norm.training and not holds(x.numel() > x.shape[1]):
            raise Declined("each channel has one value or none")
        chain = Chain(x, x.dtype, constant, norm=norm, statistics=statistics)
        value = self._deferred(chain, relaid=source._relaid or not _is_channels_last(x))
        self._owing += [value] * norm.owes_update
        return value

    def _add(self, source: Any, add: Add) -> Value:
        (other,) = add.operands
        if type(source) is not Value or type(other) is not Value or source is other:
            raise _NotFused
        if not (source._chain and source._chain.takes_residual()) and not add.in_place:
            source, other = other, source
        if not (source._chain and source._chain.takes_residual()):
            raise _NotFused
        add.operands = (_checked(other._computed(), range(6)),)
        return self._extended(source, source._chain.with_add(add), add)

    def _extended(self, source: Value, chain: Chain | None, step: Step) -> Value:
        if chain is None:
            raise _NotFused
        value = source if step.in_place else self._deferred(chain, relaid=source._relaid)
        value._chain = chain
        if chain.act and chain.done is None:
            value._computed()
        return value

    def _deferred(self, chain: Chain, *, relaid: bool) -> Value:
        value = Value(self, chain, relaid=relaid)
        self._waiting = [each for each in self._waiting if (waiting := each()) is not None and waiting._chain]
        self._waiting.append(weakref.ref(value))
        return value

    def _run_readers_of(self, tensors: list[Tensor] | None) -> None:
        """None stands for any."""
        for reference in self._waiting:
            if (value := reference()) is None or not value._chain:
                continue
            if tensors is None or any(_overlap(read, each) for read in value._chain.inputs for each in tensors):
                value._computed()

    def _pay_updates(self) -> None:
        owing, self._owing = self._owing, []
        for value in filter(_owes, owing):
            value._computed()


class _NotFused(Exception):
    pass


def _owes(value: Value) -> Any:
    norm = value._chain and value._chain.norm
    return norm if norm and norm.owes_update else None


def _is_constant(step: Step, operand: Any) -> bool:
    """Of a module's own tensors, which are not wrapped. Weights that it computes are made anew on each call."""
    return operand is None or isinstance(operand, Parameter) or isinstance(step, Norm)


def _checked(tensor: Any, ranks: range) -> Tensor:
    if type(tensor) not in _TYPES or tensor.layout != torch.strided or tensor.is_nested:
        raise Declined(f"it has a {type(tensor).__name__} that is not a plain, dense tensor")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise Declined(f"it is on the device {tensor.device}")
    if tensor.dtype not in _DTYPES:
        raise Declined(f"it has the type {tensor.dtype}")
    if tensor.dim() not in ranks:
        raise Declined(f"its input has {tensor.dim()} dimensions, as without a batch")
    return tensor


def _is_channels_last(tensor: Tensor) -> bool:
    """As PyTorch judges it, by the strides even of dimensions that have one element."""
    if tensor.dim() < 3 or not isinstance(step := tensor.stride(1), int) or step != 1:
        return False
    return holds(tensor.stride(-1) > 1) or (not holds(tensor.shape[1] > 1) and holds(tensor.stride(0) > 1))


def _interleaved(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def _writes(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> bool:
    """Of a function that takes any layout. Any positional True is taken for `inplace`."""
    name = function.__name__
    if name.startswith("__"):
        return bool(name.startswith("__i"))
    return (
        name.endswith("_")
        or "out" in keywords
        or bool(keywords.get("inplace"))
        or any(each is True for each in arguments)
    )


def _overlap(a: Tensor, b: Tensor) -> bool:
    return b.layout == torch.strided and torch._C._is_alias_of(a, b)
