"""Putting test arrays on the GPU, and running a chosen kernel on them."""

import functools
import os
from unittest import mock

import numpy as np
import pytest
import torch

import dnnkit as dk
from dnnkit.core import settings
from dnnkit.core.arrays import to_numpy
from dnnkit.core.dtypes import DTYPES
from dnnkit.dispatch import primitive
from tests import conv_cases, conv_gradient_cases

HAS_CARD = torch.cuda.is_available()
DEVICE = "cuda" if HAS_CARD else "cpu"

needs_card = pytest.mark.skipif(not HAS_CARD, reason="needs a card")

# Elements of NaN on each side of an array on a card, which has no guard pages. `make sanitize` needs exact bounds.
_MARGIN = 0 if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") else 64


def place(values, layout):
    """`values` in that layout, and the storage behind them, whose gaps hold NaN."""
    view, storage = conv_cases.on_cpu(values, layout, at_end=values.nbytes % 16 == 0)
    storage = torch.from_numpy(storage.view(np.uint8)).view(getattr(torch, values.dtype.name))
    start = 0
    if HAS_CARD:
        poison = np.nan if storage.is_floating_point() else 85
        storage, start = torch.nn.functional.pad(storage, (_MARGIN, _MARGIN), value=poison).cuda(), _MARGIN
    return storage.as_strided(view.shape, [stride // view.itemsize for stride in view.strides], start), storage


def tensor(values, dtype="float32", layout="channels_last"):
    return place(np.asarray(values).astype(DTYPES[dtype].numpy), layout)[0]


def offers(*arrays, function=dk.conv, **options):
    """Every candidate that "auto" may pick for that call, as (algorithm, candidate), the cheapest first."""
    problem, current = dk.plan(function, *arrays, **options, algorithm="reference").problem, settings.current()
    allowed = [
        each
        for each in primitive.PRIMITIVES[function].algorithms
        if each.device == "gpu" and (current.transforms or not each.transforms) and not each.why_not(problem, current)
    ]
    found = [(each.name, candidate) for each in allowed for candidate in each.candidates(problem, current)]
    return sorted(found, key=lambda offer: offer[1].seconds)


def exact_offers(*arrays, **options):
    """Those whose sums of small integers are exact."""
    with dk.config(transforms=False):
        return offers(*arrays, **options)


def run_offer(offer, *arrays, function=dk.conv, **options):
    primitive.PRIMITIVES[function].runners.clear()
    with mock.patch.object(primitive.Primitive, "_choose", lambda *_: offer):
        return function(*arrays, **options)


class Declined(Exception):
    """The kernel has no variant for the call."""


def using(kernel, rank=0):
    """dk.conv, held to the variants whose name starts with `kernel`: the cheapest, or the one of that rank."""
    return functools.partial(calling(kernel, rank), dk.conv)


def calling(kernel, rank=0):
    """The same for any function, which the call takes first."""

    def call(function, *arrays, **options):
        found = offers(*arrays, function=function, **options)
        matching = [offer for offer in found if offer[1].variant.startswith(kernel)]
        if len(matching) <= rank:
            raise Declined(kernel)
        return run_offer(matching[rank], *arrays, function=function, **options)

    return call


def check(case, run=dk.conv, **options):
    conv_cases.check(case, run, place, to_numpy, **options)


def check_direction(direction, case, run=conv_gradient_cases.call, **options):
    """`run` takes the function first."""
    if direction == "forward":
        check(case, functools.partial(run, dk.conv), **options)
    else:
        getattr(conv_gradient_cases, f"check_{direction}")(case, run, place=place, fetch=to_numpy, **options)
