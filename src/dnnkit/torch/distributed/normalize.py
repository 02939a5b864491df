"""Batch norm with a fused add and activation as a step of autograd, given where its statistics come from."""

from dataclasses import dataclass
from typing import Any

import torch

import dnnkit as dk
from dnnkit.torch.distributed.derivatives import refuse_second_derivative
from dnnkit.torch.distributed.ranks import Ranks
from dnnkit.torch.distributed.statistics import Statistics
from dnnkit.torch.functional.layouts import in_memory


@dataclass(frozen=True, kw_only=True)
class Normalization:
    name: str
    ranks: Ranks
    options: dict[str, Any]  # for dk.batch_norm_training
    merged: Statistics | None  # if the statistics are those of all ranks
    sums_parameter_gradients: bool  # over the ranks; otherwise each gives its own part


class Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, how: Normalization, x: torch.Tensor, scale: Any, shift: Any, residual: torch.Tensor | None
    ) -> torch.Tensor:
        options = how.options
        if how.merged:
            wide = torch.promote_types(x.dtype, torch.float32)
            options = options | {"statistics": (how.merged.mean.to(wide), how.merged.variance.to(wide), _count(x))}
        inputs = [None if each is None else each.detach() for each in (x, scale, shift, residual)]
        y, ctx.saved = dk.batch_norm_training(*inputs[:3], residual=inputs[3], **options)
        # Without a mask, backward finds the activation's slope from these again, so autograd must watch them.
        recomputes = options["activation"] is not None and ctx.saved.mask is None
        ctx.save_for_backward(x, scale, *((shift, residual) if recomputes else ()))
        ctx.how = how
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        how, (x, scale, *_) = ctx.how, ctx.saved_tensors
        refuse_second_derivative(how.name)
        dy = in_memory(dy)
        if how.merged:
            own = torch.stack(dk.batch_norm_backward_sums(dy, x, ctx.saved))
            total = how.ranks.start_sum(own.clone())()
            # The kernel divides the sums by the count that forward gave it. Scaling them makes that the true count.
            scaled = total * (_count(x) / how.merged.count.clamp(min=1))
            dx, _, _, dresidual = dk.batch_norm_backward(dy, x, scale, ctx.saved, sums=scaled.unbind())
            dscale, dshift = total if how.sums_parameter_gradients else own
        else:
            wanted = any(ctx.needs_input_grad[2:4])
            dx, dscale, dshift, dresidual = dk.batch_norm_backward(dy, x, scale, ctx.saved, parameter_gradients=wanted)
            if wanted and how.sums_parameter_gradients:
                dscale, dshift = how.ranks.start_sum(torch.stack([dscale, dshift]))()
        gradients = None, dx, dscale, dshift, dresidual
        return tuple(gradient if needed else None for gradient, needed in zip(gradients, ctx.needs_input_grad))


def _count(x: torch.Tensor) -> int:
    """What the kernels are told in place of the count over all ranks, which only the device knows."""
    return max(x.numel() // x.shape[1], 1)
