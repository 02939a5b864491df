"""The distributed layers on a card, as each rank sees them. Few, since each compiles its kernels."""

import functools
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn import functional

import dnnkit as dk
from dnnkit.torch import distributed as dkd
from dnnkit.torch.distributed.ranks import Ranks
from tests.pytorch.distributed_checks import (
    assert_near,
    check_model,
    check_split,
    check_sync_batch_norm,
    leaf,
    random,
    refused,
    stack,
)


def case_sync_batch_norm(rank, count):
    check_sync_batch_norm((5, 2)[:count], device="cuda", activation="relu", dtype=torch.bfloat16)
    check_sync_batch_norm((5, 0)[:count], device="cuda", momentum=None)


def case_a_converted_stack(rank, count):
    check_model(stack(), dk.channels_last(random(0, 2, 4, 19, 6, 5)), device="cuda")


def case_halos_around_a_ring_on_a_side_stream(rank, count):
    """A single rank is its own neighbour, and so still sends and receives."""

    def whole(x, *parameters):
        return functional.conv2d(functional.pad(x, (1, 1, 1, 1), "circular"), *parameters)

    x, *parameters = (random(0, *shape, dtype=torch.bfloat16) for shape in ((2, 16, 13, 8), (16, 16, 3, 3), (16,)))
    split = functools.partial(dkd.split_conv, padding=1, padding_mode="circular")
    with torch.cuda.stream(torch.cuda.Stream()):
        check_split(split, whole, dk.channels_last(x), parameters, dtype=torch.bfloat16, device="cuda")


def case_refusals(rank, count):
    x = torch.ones(1, 2, 3, device="cuda")
    with refused("w is on cpu"):
        dkd.split_conv(x, torch.ones(2, 2, 1))


def case_sync_batch_norm_never_makes_the_host_wait_for_nccl(rank, count):
    if dist.get_backend() != "nccl":
        return
    values = random(0, 5, 4, 3, 3)
    norm, x = dkd.SyncBatchNorm(4, momentum=None, device="cuda"), leaf(values, torch.float32, "cuda")
    with mock.patch.object(Ranks, "alone", False):  # A group of one would skip the collectives.
        for mode in ("default", "error"):  # The first step compiles.
            torch.cuda.set_sync_debug_mode(mode)
            y = norm(x)
            y.backward(x.detach())
    torch.cuda.set_sync_debug_mode("default")
    assert_near(y, functional.batch_norm(values, None, None, training=True))
    assert_near(norm.running_var, values.var((0, 2, 3)))
