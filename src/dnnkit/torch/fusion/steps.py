"""Recognising PyTorch's functions as steps that a kernel of ours can take.

Each recogniser has the parameters of its function, and gives the input with the step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as torch_functional

from dnnkit.core.activation import Activation
from dnnkit.torch import functional
from dnnkit.torch.functional.options import activation_of


class Declined(Exception):
    """Why a call that we have a primitive for stays with PyTorch."""


@dataclass(slots=True)
class Step:
    name: str
    original: Callable[..., Tensor]  # PyTorch's way, from the input and `operands`
    operands: tuple[Any, ...] = ()  # tensors, or None
    in_place: bool = False
    where: str = ""  # the module that called it, if the run is being explained


@dataclass(slots=True, kw_only=True)
class Conv(Step):
    """Its operands are the weights and the bias."""

    options: dict[str, Any]
    transposed: bool
    rank: int  # the number of spatial axes

    @property
    def ours(self) -> Callable[..., Tensor]:
        return functional.conv_transpose if self.transposed else functional.conv


@dataclass(slots=True, kw_only=True)
class Norm(Step):
    """Its operands are the running mean and variance, the scale and the shift."""

    training: bool
    momentum: float
    eps: float
    owes_update: bool  # of the running statistics, which happens once however often the step runs


@dataclass(slots=True)
class Add(Step):
    pass


@dataclass(slots=True, kw_only=True)
class Act(Step):
    activation: Activation


@dataclass(slots=True, kw_only=True)
class Whole(Step):
    """One that fuses with nothing."""

    ours: Callable[[Tensor], Tensor]
    ranks: range


Recogniser = Callable[..., tuple[Any, Step]]
RECOGNISERS: dict[Any, Recogniser] = {}


def _unwrapped(value: Any) -> Any:
    """PyTorch takes a list of one for every axis."""
    return value if not isinstance(value, list | tuple) else value[0] if len(value) == 1 else tuple(value)


def for_each_axis(value: Any, rank: int) -> tuple[Any, ...]:
    each = _unwrapped(value)
    return each if isinstance(each, tuple) else (each,) * rank


def _check_padding(rank: int, padding: Any, window: Any = None) -> None:
    """Our primitives would take these paddings, but PyTorch is to raise its error. `window` is that of a pool."""
    cells = for_each_axis(padding, rank)
    if any(each < 0 for each in cells):
        raise Declined("its padding is negative")
    if window is not None and any(2 * each > size for each, size in zip(cells, for_each_axis(window, rank))):
        raise Declined("its padding is over half its window")


def _conv(
    rank: int,
    function: Any,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> tuple[Any, Step]:
    if not isinstance(padding, str):
        _check_padding(rank, padding)
    elif padding == "same" and any(each != 1 for each in for_each_axis(stride, rank)):
        raise Declined("its padding is 'same', and it has a stride")
    given = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return input, _convolution(rank, function, weight, bias, given, transposed=False)


def _conv_transpose(
    rank: int,
    function: Any,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> tuple[Any, Step]:
    _check_padding(rank, padding)
    given = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    given["output_padding"] = output_padding
    return input, _convolution(rank, function, weight, bias, given, transposed=True)


def _convolution(rank: int, function: Any, w: Any, bias: Any, given: dict[str, Any], *, transposed: bool) -> Conv:
    original, options = partial(function, **given), {name: _unwrapped(value) for name, value in given.items()}
    return Conv(function.__name__, original, (w, bias), options=options, transposed=transposed, rank=rank)


def _batch_norm(
    function: Any,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Any, Step]:
    if not isinstance(momentum, int | float) or not isinstance(eps, int | float):
        raise Declined("its momentum or its eps is not a constant")
    if not training and (running_mean is None or running_var is None):
        raise Declined("it has no statistics")
    original = partial(function, training=training, momentum=momentum, eps=eps)
    owes = training and (running_mean is not None or running_var is not None)
    operands = running_mean, running_var, weight, bias
    return input, Norm(
        "batch_norm", original, operands, training=training, momentum=momentum, eps=eps, owes_update=owes
    )


def _add(in_place: bool, function: Any, input: Any, other: Any, alpha: Any = 1) -> tuple[Any, Step]:
    if not isinstance(alpha, int | float) or alpha != 1:
        raise Declined
    return input, Add("add", Tensor.add_ if in_place else torch.add, (other,), in_place)


def _activation(name: str, function: Any, input: Any, *arguments: Any, **keywords: Any) -> tuple[Any, Step]:
    parameters = _PARAMETERS.get(name, {})
    given = dict(zip((*parameters, "inplace"), arguments)) | keywords
    values = [given.get(parameter, default) for parameter, default in parameters.items()]
    if given.keys() - {*parameters, "inplace"} or not all(isinstance(each, int | float | str) for each in values):
        raise Declined
    activation = (
        _SPECIAL[name](*values) if name in _SPECIAL else Activation(name, *values) if values else activation_of(name)
    )
    in_place = bool(given.get("inplace")) or function.__name__.endswith("_")
    return input, Act(name, lambda x: function(x, *arguments, **keywords), (), in_place, activation=activation)


_PARAMETERS: dict[str, dict[str, Any]] = {
    "leaky_relu": {"negative_slope": 0.01},
    "elu": {"alpha": 1.0},
    "hardtanh": {"min_val": -1.0, "max_val": 1.0},
    "gelu": {"approximate": "none"},
}
_SPECIAL: dict[str, Callable[..., Activation]] = {
    "relu6": lambda: activation_of("clipped_relu"),
    "hardtanh": lambda low, high: Activation("clip", low, high) if low else Activation("clipped_relu", high),
    "gelu": lambda approximate: activation_of({"none": "gelu", "tanh": "gelu_tanh"}.get(approximate, approximate)),
}


def _whole(function: Any, ours: Any, rank: int, arguments: tuple[Any, ...], **options: Any) -> Step:
    """`arguments` are PyTorch's, after the input."""
    ours = partial(ours, **{name: _unwrapped(value) for name, value in options.items()})
    return Whole(function.__name__, lambda x: function(x, *arguments), ours=ours, ranks=range(rank + 2, rank + 3))


def _max_pool(
    rank: int,
    function: Any,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> tuple[Any, Step]:
    if return_indices:
        raise Declined("it returns indices")
    _check_padding(rank, padding, kernel_size)
    geometry = {"window": kernel_size, "stride": stride or None, "padding": padding, "dilation": dilation}
    arguments = kernel_size, stride or (), padding, dilation, ceil_mode
    return input, _whole(function, functional.max_pool, rank, arguments, **geometry, ceil_mode=ceil_mode)


def _avg_pool(
    rank: int,
    function: Any,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> tuple[Any, Step]:
    if divisor_override is not None:
        raise Declined("it has a divisor of its own")
    _check_padding(rank, padding, kernel_size)
    options = {"window": kernel_size, "stride": stride or None, "padding": padding, "count_padding": count_include_pad}
    arguments = kernel_size, stride or (), padding, ceil_mode, count_include_pad
    return input, _whole(function, functional.avg_pool, rank, arguments, **options, ceil_mode=ceil_mode)


def _adaptive_pool(
    ours: Any, rank: int, function: Any, input: Any, output_size: Any, return_indices: bool = False
) -> tuple[Any, Step]:
    if return_indices:
        raise Declined("it returns indices")
    return input, _whole(function, ours, rank, (output_size,), output_size=output_size)


def _lrn(
    function: Any, input: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> tuple[Any, Step]:
    ours = partial(functional.lrn, size=size, alpha=alpha, beta=beta, k=k)
    return input, Whole(function.__name__, lambda x: function(x, size, alpha, beta, k), ours=ours, ranks=range(3, 6))


def _register(recogniser: Callable[..., Any], *names: str) -> None:
    for owner in (torch, torch_functional, Tensor):
        for function in filter(None, (getattr(owner, name, None) for name in names)):
            RECOGNISERS[function] = partial(recogniser, function)


for _rank in (1, 2, 3):
    _register(partial(_conv, _rank), f"conv{_rank}d")
    _register(partial(_conv_transpose, _rank), f"conv_transpose{_rank}d")
    _register(partial(_max_pool, _rank), f"max_pool{_rank}d")
    _register(partial(_avg_pool, _rank), f"avg_pool{_rank}d")
    _register(partial(_adaptive_pool, functional.adaptive_avg_pool, _rank), f"adaptive_avg_pool{_rank}d")
    _function = getattr(torch_functional, f"adaptive_max_pool{_rank}d")  # torch's own always returns indices.
    RECOGNISERS[_function] = partial(_adaptive_pool, functional.adaptive_max_pool, _rank, _function)
for _name in ("relu", "sigmoid", "tanh", "silu", "mish", "hardswish", "hardsigmoid", *_PARAMETERS, "relu6"):
    _register(partial(_activation, _name), _name, f"{_name}_")
_register(_lrn, "local_response_norm")
_register(partial(_add, False), "add", "__add__", "__radd__")
_register(partial(_add, True), "add_", "__iadd__")
RECOGNISERS[torch_functional.batch_norm] = partial(_batch_norm, torch_functional.batch_norm)
