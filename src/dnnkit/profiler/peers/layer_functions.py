"""Pooling, softmax, activations, LRN and dropout as PyTorch's operators, to run eagerly or to compile."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from dnnkit.core.activation import Activation
from dnnkit.core.errors import Unsupported
from dnnkit.dispatch.verify import Verdict
from dnnkit.ops.activation.problem import ActivationProblem
from dnnkit.ops.dropout.problem import DropoutProblem
from dnnkit.ops.lrn.problem import LrnProblem
from dnnkit.ops.pool.problem import PoolProblem
from dnnkit.ops.softmax.problem import SoftmaxProblem
from dnnkit.profiler.peers.pytorch import prepare, shared
from dnnkit.profiler.primitives.recipes import RecipeWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

aten = torch.ops.aten
Function = Callable[..., Any]


class Form(NamedTuple):
    """A function of the workload's input tensors, in the order of dnnkit's arguments."""

    function: Function
    differentiated: bool = False  # whether it is instead the forward pass, on the last input, for autograd to reverse


def contender(workload: RecipeWorkload, arrays: Arrays, variant: str, wrap: Callable[..., Function]) -> Contender:
    """`wrap` turns the function into the one to call."""
    if workload.blends or not workload.options.get("propagate_nan", True):
        raise Unsupported("is raced only without --blend and --no-propagate-nan")
    prepare(workload.device)
    tensors = {name: shared(array) for name, array in arrays.items() if name != "out"}
    form = _FORMS[type(workload.problem)](workload, tensors)
    function, inputs = wrap(form.function), list(tensors.values())
    if form.differentiated:
        y = function(x := inputs[-1].detach().requires_grad_())
        return Contender(variant, lambda: torch.autograd.grad(y, x, inputs[0], retain_graph=True)[0], own_rounding=True)
    call, results = functools.partial(function, *inputs), getattr(workload.problem, "results", ())
    if "mask" in results:
        return Contender(variant, call, judge=functools.partial(_judge_dropout, workload, inputs[0]))
    if "indices" in results:
        return Contender(variant, call, read=lambda pair: pair[0], others=lambda pair: {"indices": pair[1]})
    return Contender(variant, call, own_rounding=True)


def _pool(workload: RecipeWorkload, tensors: Arrays) -> Form:
    problem, axes = workload.problem, [each.axis for each in workload.problem.axes]
    rank, indexed = len(axes), problem.indices is not None
    if rank == 1 and problem.backward:
        raise Unsupported("has no gradient of its own for one axis")
    like = next(iter(tensors.values())).new_empty_strided(problem.image.shape, problem.image.steps)
    if problem.adaptive:
        sizes, name = list(problem.pooled.shape[2:]), f"adaptive_{problem.mode}_pool{rank}d"
        if not problem.backward:
            return Form(lambda x: getattr(functional, name)(x, sizes, *[True] * indexed))
        if not indexed and max(sizes) == 1:
            cells = like[0, 0].numel()
            return Form(lambda dy: torch.empty_like(like).copy_(dy / cells))
        backward = getattr(aten, "_" * (not indexed) + f"{name}_backward").default
        return Form(lambda dy, *indices: backward(dy, like, *indices))

    window, stride, padding, dilation = (
        [getattr(axis, n) for axis in axes] for n in ("window", "stride", "before", "dilation")
    )
    even = all(axis.before == axis.after if problem.ceil_mode else axis.pads_evenly for axis in axes)
    if not even or (problem.mode == "avg" and max(dilation) > 1):
        raise Unsupported("has only equal padding, and no dilated average")
    geometry: tuple[Any, ...]
    if problem.mode == "max":
        name, geometry = f"max_pool{rank}d" + "_with_indices" * indexed, (dilation, problem.ceil_mode)
    else:
        name, geometry = f"avg_pool{rank}d", (problem.ceil_mode, problem.count_padding, *[None] * problem.backward)
    if not problem.backward:
        forward = getattr(aten, name).default
        return Form(lambda x: forward(x, window, stride, padding, *geometry))
    backward = getattr(aten, f"{name}_backward").default
    return Form(lambda dy, *indices: backward(dy, like, window, stride, padding, *geometry, *indices))


def _softmax(workload: RecipeWorkload, tensors: Arrays) -> Form:
    """PyTorch takes one axis of a contiguous tensor, so it gets the memory as it lies, with the axes joined."""
    problem, order = workload.problem, workload.problem.out.order
    places = sorted(map(order.index, problem.axes))
    if not places or places[-1] - places[0] >= len(places):
        raise Unsupported("takes only axes that are neighbours in memory")
    first, last, name = places[0], places[-1], "_log_softmax" if problem.log else "_softmax"
    shape, back = [problem.out.shape[d] for d in order], [order.index(d) for d in range(len(order))]
    operator = getattr(aten, name + "_backward_data" * problem.backward).default
    setting = workload.dtype.torch if problem.backward else False

    def softmax(*inputs: Any) -> Any:
        return (
            operator(*(each.permute(order).flatten(first, last) for each in inputs), first, setting)
            .view(shape)
            .permute(back)
        )

    return Form(softmax)


def _activations(activation: Activation) -> dict[str, tuple[Function, Function]]:
    """Each with its gradient from dy and x."""
    a, b = activation.alpha, activation.beta
    low, high = (a, b) if activation.name == "clip" else (0, a)
    clip = lambda x: functional.hardtanh(x, low, high), lambda dy, x: aten.hardtanh_backward(dy, x, low, high)
    forms: dict[str, tuple[Function, Function]] = {
        "relu": (torch.relu, lambda dy, x: aten.threshold_backward(dy, x, 0)),
        "sigmoid": (torch.sigmoid, lambda dy, x: aten.sigmoid_backward(dy, torch.sigmoid(x))),
        "softplus": (functional.softplus, lambda dy, x: aten.softplus_backward(dy, x, 1, 20)),
        "abs": (torch.abs, lambda dy, x: dy * torch.sign(x)),
        "gelu": (functional.gelu, aten.gelu_backward.default),
        "gelu_tanh": (
            functools.partial(functional.gelu, approximate="tanh"),
            functools.partial(aten.gelu_backward.default, approximate="tanh"),
        ),
        "silu": (functional.silu, aten.silu_backward.default),
        "hardswish": (functional.hardswish, aten.hardswish_backward.default),
        "mish": (functional.mish, aten.mish_backward.default),
        "leaky_relu": (lambda x: functional.leaky_relu(x, a), lambda dy, x: aten.leaky_relu_backward(dy, x, a, False)),
        "elu": (lambda x: functional.elu(x, a), lambda dy, x: aten.elu_backward(dy, a, 1, 1, False, x)),
        "clipped_relu": clip,
        "clip": clip,
    }
    if activation in (Activation("tanh"), Activation("hardsigmoid")):
        forms |= {
            "tanh": (torch.tanh, lambda dy, x: aten.tanh_backward(dy, torch.tanh(x))),
            "hardsigmoid": (functional.hardsigmoid, aten.hardsigmoid_backward.default),
        }
    return forms


_FROM_OUTPUT: dict[str, Function] = {
    "relu": lambda dy, y: aten.threshold_backward(dy, y, 0),
    "sigmoid": aten.sigmoid_backward.default,
    "tanh": aten.tanh_backward.default,
}


def _activation(workload: RecipeWorkload, tensors: Arrays) -> Form:
    activation = workload.problem.activation
    if activation.name not in (forms := _activations(activation)):
        raise Unsupported(f"has no operator for {activation}")
    forward, backward = forms[activation.name]
    if workload.problem.from_output:
        if activation.name not in _FROM_OUTPUT:
            raise Unsupported(f"has no gradient of {activation} from its output")
        return Form(_FROM_OUTPUT[activation.name])
    return Form(forward if workload.problem.dy is None else backward)


def _lrn(workload: RecipeWorkload, tensors: Arrays) -> Form:
    """Within a channel, PyTorch's own formula is written out with a pooling over the image."""
    problem: LrnProblem = workload.problem
    size, alpha, beta, k, rank = problem.size, problem.alpha, problem.beta, problem.k, len(problem.axes)
    if size % 2 == 0 and (problem.extra, problem.region) != ("before", "across"):
        raise Unsupported("has even windows only across channels, with the extra cell before")

    def lrn(x: Any) -> Any:
        if problem.region == "across":
            return functional.local_response_norm(x, size, alpha, beta, k)
        return x / (getattr(functional, f"avg_pool{rank}d")(x * x, size, 1, size // 2) * alpha + k) ** beta

    return Form(lrn, differentiated=problem.dy is not None)


def _dropout(workload: RecipeWorkload, tensors: Arrays) -> Form:
    p = workload.parameters["p"]
    if workload.problem.draws:
        return Form(lambda x: torch.native_dropout(x, p, True))
    return Form(lambda x, mask: aten.native_dropout_backward(x, mask, 1 / (1 - p) if p < 1 else 0.0))


def _judge_dropout(workload: RecipeWorkload, x: Any, returned: Any) -> Verdict:
    """Its draws are its own, so its result is held against its own mask."""
    (y, mask), kept = returned, 1 - workload.parameters["p"]
    expected = x.float() * mask / (kept or 1)
    error = float((y - expected).norm() / expected.norm().clamp(min=1e-30))
    if abs(float(mask.sum()) / mask.numel() - kept) > 3 * mask.numel() ** -0.5:
        return Verdict(error, f"its mask does not keep a share of {kept}")
    return Verdict(error, None if error <= max(workload.dtype.tolerance, 1e-6) else "it does not follow its own mask")


_FORMS: dict[type, Callable[[RecipeWorkload, Arrays], Form]] = {
    PoolProblem: _pool,
    SoftmaxProblem: _softmax,
    ActivationProblem: _activation,
    LrnProblem: _lrn,
    DropoutProblem: _dropout,
}
