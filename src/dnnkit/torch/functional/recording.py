"""How autograd records a call of an operator, by either route."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dnnkit.core import settings
from dnnkit.core.arrays import Packed
from dnnkit.core.errors import Unsupported
from dnnkit.dispatch.primitive import hashable
from dnnkit.torch.functional.layouts import arranged, in_memory, layout_of
from dnnkit.torch.functional.options import Options

if TYPE_CHECKING:
    from dnnkit.torch.functional.operators import Operator


def function_of(operator: "Operator") -> Any:
    """An `autograd.Function` of the tensors, the options, and the function that computes the results."""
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


def _frozen(options: Options) -> Options:
    """The caller may change a list before the backward pass."""
    try:
        hash(tuple(options.values()))
    except TypeError:
        return {name: hashable(value) for name, value in options.items()}
    return options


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
