"""Random layers over randomly split volumes, each with the same layer for the whole volume."""

import functools
from random import Random
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import dnnkit as dk
from dnnkit.torch import distributed as dkd
from tests.pytorch.distributed_checks import random


class Geometry(NamedTuple):
    split: functools.partial
    whole: Any
    x: torch.Tensor
    parameters: list
    dim: int
    sizes: list
    extent: int  # of the window, along dim


def draw(seed, ranks):
    rng = Random(seed)
    axes = rng.randint(1, 3)
    kind, axis = rng.choice([_conv, _conv, _pool, _pool_padded_freely]), rng.randrange(axes)
    window, stride, dilation = ([rng.randint(1, most) for _ in range(axes)] for most in (4, 4, 2))
    extents = [(each - 1) * step + 1 for each, step in zip(window, dilation)]
    image = [extent + rng.randint(2, 4) for extent in extents]
    sizes = [rng.randint(0, 2) if rng.random() < 0.2 else rng.randint(2, 7) for _ in range(ranks)]
    sizes[rng.randrange(ranks)] += max(image[axis] - sum(sizes), 0)
    image[axis] = sum(sizes)
    channels = rng.choice([2, 4, 6])
    x = random(seed, rng.randint(1, 2), channels, *image)
    split, whole, parameters = kind(rng, channels, window, stride, dilation, extents)
    return Geometry(split, whole, rng.choice([x, dk.channels_last(x)]), parameters, axis + 2, sizes, extents[axis])


def _conv(rng, channels, window, stride, dilation, extents):
    groups, mode = rng.choice([1, 2, channels]), rng.choice(["zeros"] * 3 + ["reflect", "replicate", "circular"])
    least, spare = (-1, 4) if mode == "zeros" else (0, 0)
    padding = [tuple(rng.randint(least, extent + spare) for _ in range(2)) for extent in extents]
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    w = random(2, groups * rng.randint(1, 2), channels // groups, *window)

    def whole(x, *parameters):
        flat = [cells for pair in reversed(padding) for cells in pair]
        padded = functional.pad(x, flat, mode.replace("zeros", "constant"))
        return getattr(functional, f"conv{len(window)}d")(padded, *parameters, **options)

    split = functools.partial(dkd.split_conv, padding=padding, padding_mode=mode, **options)
    return split, whole, [w, random(3, len(w))][: rng.randint(1, 2)]


def _pool(rng, channels, window, stride, dilation, extents):
    mode, counts = rng.choice(["max", "avg"]), rng.random() < 0.5
    options = {"stride": stride, "padding": [rng.randint(0, each // 2) for each in window]}
    options["ceil_mode"] = rng.random() < 0.5
    ours, theirs = (
        [{"dilation": dilation}] * 2 if mode == "max" else [{"count_padding": counts}, {"count_include_pad": counts}]
    )
    whole = functools.partial(
        getattr(functional, f"{mode}_pool{len(window)}d"), kernel_size=window, **options, **theirs
    )
    return functools.partial(getattr(dkd, f"split_{mode}_pool"), window=window, **options, **ours), whole, []


def _pool_padded_freely(rng, channels, window, stride, dilation, extents):
    """PyTorch has no such pooling, so the whole volume goes to the NumPy reference."""
    padding = [tuple(rng.randint(-1, extent + 2) for _ in range(2)) for extent in extents]
    options = {"window": window, "stride": stride, "dilation": dilation, "padding": padding}
    options |= {"ceil_mode": rng.random() < 0.5, "count_padding": rng.random() < 0.5}

    class Whole(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.shape = tuple(x.shape)
            return dk.avg_pool(x, **options, algorithm="reference")

        @staticmethod
        def backward(ctx, dy):
            return dk.avg_pool_backward(dy, ctx.shape, **options, algorithm="reference")

    return functools.partial(dkd.split_avg_pool, **options), Whole.apply, []
