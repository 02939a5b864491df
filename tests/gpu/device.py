"""Putting test arrays on the GPU, and running a chosen kernel on them."""

from unittest import mock

import numpy as np
import pytest
import torch

import dnnkit as dk
from dnnkit.core import settings
from dnnkit.core.arrays import to_numpy
from dnnkit.core.dtypes import DTYPES
from dnnkit.dispatch import primitive
from dnnkit.ops.conv.api import CONV
from tests import conv_cases

HAS_CARD = torch.cuda.is_available()
DEVICE = "cuda" if HAS_CARD else "cpu"

needs_card = pytest.mark.skipif(not HAS_CARD, reason="needs a card")

_MARGIN = 64  # elements of NaN on each side of an array on a card, where there are no guard pages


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


def offers(*arrays, **options):
    """Every candidate for that call of dk.conv, as (algorithm, candidate), the cheapest first."""
    problem = dk.plan(dk.conv, *arrays, **options, algorithm="reference").problem
    on_gpu = [algorithm for algorithm in CONV.algorithms if algorithm.device == "gpu"]
    found = [(each.name, c) for each in on_gpu for c in each.candidates(problem, settings.current())]
    return sorted(found, key=lambda offer: offer[1].seconds)


def run_offer(offer, *arrays, **options):
    CONV.runners.clear()
    with mock.patch.object(primitive, "choose", lambda *_: offer):
        return dk.conv(*arrays, **options)


class Declined(Exception):
    """The kernel has no variant for the call."""


def using(kernel, rank=0):
    """dk.conv, held to the variants whose name starts with `kernel`: the cheapest, or the one of that rank."""

    def conv(*arrays, **options):
        matching = [offer for offer in offers(*arrays, **options) if offer[1].variant.startswith(kernel)]
        if len(matching) <= rank:
            raise Declined(kernel)
        return run_offer(matching[rank], *arrays, **options)

    return conv


def check(case, run=dk.conv, **options):
    conv_cases.check(case, run, place, to_numpy, **options)
