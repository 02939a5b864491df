"""Dropout."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import dnnkit as dk
from dnnkit.core import checks
from dnnkit.ops.dropout.api import Dropped
from dnnkit.torch.functional import shapes
from dnnkit.torch.functional.gradients import LikeFirst
from dnnkit.torch.functional.layouts import result_like
from dnnkit.torch.functional.operators import Operator
from dnnkit.torch.functional.options import NAME, REAL, SEED, SYMBOLIC_INTEGER, Kind, optional
from dnnkit.torch.functional.seeds import draw_seed, read_seed


def dropout(
    x: Tensor,
    p: float,
    *,
    seed: int | None = None,
    offset: int = 0,
    mask: Tensor | None = None,
    generator: str = "philox",
    algorithm: str = "auto",
) -> Dropped:
    """`dk.dropout`, with a gradient. Gives (y, mask).

    seed: None draws one from PyTorch's CPU generator on each call, which a CUDA graph cannot capture.
    """
    drawn = draw_seed() if seed is None and mask is None else None
    y, new_mask = _DROPOUT(x, mask, drawn, p=p, seed=seed, offset=offset, generator=generator, algorithm=algorithm)
    return Dropped(y, new_mask if mask is None else mask)


class _Dropout(Operator):
    name, tensors = "dropout", ("Tensor x", "Tensor? mask", "Tensor? drawn_seed")
    options: Mapping[str, Kind] = {
        "p": REAL,
        "seed": optional(SEED),
        "offset": SYMBOLIC_INTEGER,
        "generator": NAME,
        "algorithm": NAME,
    }
    results, read_on_host = "(Tensor, Tensor)", slice(2, 3)

    def run(self, x: Tensor, mask: Any, drawn: Tensor | None, *, seed: int | None, **options: Any) -> Any:
        dropped = dk.dropout(x, mask=mask, seed=read_seed(seed, drawn, x), **options)
        return dropped.y, dropped.mask if mask is None else None

    def predict(self, x: Tensor, mask: Any, drawn: Tensor | None, **options: Any) -> Any:
        shapes.check(dk.dropout, x=x, mask=mask, **options)
        checks.between("p", options["p"], 0, 1)
        return result_like(x), result_like(x, dtype=torch.bool) if mask is None else None

    def keep(self, ctx: Any, results: Any, x: Tensor, mask: Any, drawn: Tensor | None) -> None:
        ctx.save_for_backward(results[1] if mask is None else mask)

    def backward(self, ctx: Any, dy: Tensor) -> Sequence[Any]:
        return _BACKWARD(dy, *ctx.saved_tensors, p=ctx.options["p"]), None, None


class _Backward(LikeFirst):
    def keep(self, ctx: Any, dx: Tensor, dy: Tensor, mask: Tensor) -> None:
        ctx.save_for_backward(mask)

    def backward(self, ctx: Any, ddx: Tensor) -> Sequence[Any]:
        return self(ddx, *ctx.saved_tensors, **ctx.options), None


_DROPOUT, _BACKWARD = _Dropout(), _Backward(dk.dropout_backward, "mask", {"p": REAL})
