"""Layers over a split volume, as each rank sees them."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import dnnkit as dk
from dnnkit.torch import distributed as dkd
from dnnkit.torch.distributed.ranks import Ranks
from tests.effort import THOROUGH
from tests.pytorch import distributed_geometries
from tests.pytorch.distributed_checks import (
    assert_near,
    check_model,
    check_split,
    leaf,
    random,
    randomized,
    recorded,
    refused,
    stack,
)

PRIMITIVES = [f"conv{end}" for end in ("", "_backward_data", "_backward_weights", "_backward_bias")] + [
    f"{mode}_pool{end}" for mode in ("max", "avg") for end in ("", "_backward")
]


@contextlib.contextmanager
def compiling_nothing():
    """The NumPy references in place of the kernels, for cases that are about the splitting."""
    with contextlib.ExitStack() as patches:
        for name in PRIMITIVES:
            patches.enter_context(
                mock.patch.object(dk, name, functools.partial(getattr(dk, name), algorithm="reference"))
            )
        yield


def check_geometries(seeds, count):
    """Gives the number that were refused."""
    refusals = 0
    for seed in seeds:
        case = distributed_geometries.draw(seed, count)
        try:
            check_split(case.split, case.whole, case.x, case.parameters, sizes=case.sizes, dim=case.dim)
        except Exception as error:
            # Only a shard of under half a window is too thin, unless padding is made from it.
            padded_from_cells = case.split.keywords.get("padding_mode", "zeros") != "zeros"
            thin = min(case.sizes) < (case.extent + 1 if padded_from_cells else case.extent // 2)
            if not (thin and isinstance(error, dk.InvalidArgument) and "thinner than its halo" in str(error)):
                error.add_note(f"seed {seed}: {case.split}, x {case.x.shape}, dim {case.dim}, sizes {case.sizes}")
                raise
            refusals += 1
    return refusals


def case_random_geometries(rank, count):
    seeds = range(1000 * count, 1000 * count + (1000 if THOROUGH else 40))
    with compiling_nothing():
        assert check_geometries(seeds, count) < len(seeds) / 3


def case_random_geometries_in_the_kernels(rank, count):
    seeds = range(250 if THOROUGH else 3)
    assert check_geometries(seeds, count) < len(seeds)


def case_a_converted_stack(rank, count):
    check_model(stack(), dk.channels_last(random(0, 2, 4, 19, 6, 5)))


@compiling_nothing()
def case_modules_of_one_and_two_axes(rank, count):
    signal = nn.Sequential(
        nn.Conv1d(2, 4, 3, padding=1, padding_mode="circular"), nn.MaxPool1d(2), nn.AvgPool1d(3, 1, 1, False, False)
    )
    check_model(randomized(signal), random(0, 2, 2, 17), modes=[True])
    image = nn.Sequential(
        nn.Conv2d(2, 4, (1, 4), dilation=2, groups=2, bias=False),
        nn.BatchNorm2d(4, track_running_stats=False),
        nn.MaxPool2d((1, 3), 2),
        nn.Upsample(scale_factor=2),
        nn.AvgPool2d(2, 1),
    )
    check_model(randomized(image), random(0, 2, 2, 5, 25), dim=3)


def case_autocast(rank, count):
    x, w, bias = (random(0, *shape, dtype=torch.bfloat16) for shape in ((2, 4, 13, 5), (4, 4, 3, 3), (4,)))
    inputs, expected_inputs = (
        [leaf(each, torch.float32) for each in (x, w, bias)],
        [leaf(each) for each in (x, w, bias)],
    )
    with torch.autocast("cpu"):
        y = dkd.gather_volume(dkd.split_conv(dkd.split_volume(inputs[0]), *inputs[1:], padding=1))
    expected, dy = functional.conv2d(*expected_inputs, padding=1), random(1, *y.shape, dtype=torch.bfloat16)
    y.backward(dy.bfloat16())
    expected.backward(dy)
    assert y.dtype == torch.bfloat16
    assert_near(y, expected)
    for actual, each in zip(inputs, expected_inputs):
        assert_near(actual.grad, each.grad, like=torch.bfloat16)


@compiling_nothing()
def case_the_interior_is_computed_in_place_while_halos_travel(rank, count):
    x, w, start_exchange = leaf(random(rank, 1, 2, 8)), leaf(random(0, 2, 2, 3)), Ranks.start_exchange

    def start(*arguments):
        wait = start_exchange(*arguments)
        return lambda: calls.append("wait") or wait()

    edges = 1 if rank in (0, count - 1) else 2
    watched = (dist, "batch_isend_irecv"), (dk, "conv"), (dk, "conv_backward_data"), (dk, "conv_backward_weights")
    with (
        mock.patch.object(dk, "conv", wraps=dk.conv) as conv,
        mock.patch.object(Ranks, "start_exchange", start),
        recorded(*watched) as calls,
    ):
        dkd.split_conv(x, w, padding=1).sum().backward()
    assert calls == [
        *("batch_isend_irecv", "conv", "wait", *["conv"] * edges),
        *(*["conv_backward_data"] * edges, "batch_isend_irecv"),
        *(*["conv_backward_weights"] * (edges + 1), "conv_backward_data", "wait"),
    ]
    interior, *strips = (call.args[0] for call in conv.call_args_list)
    assert interior.data_ptr() == x.data_ptr()
    assert [strip.shape[2] for strip in strips] == [3] * edges


@compiling_nothing()
def case_every_rank_joins_a_collective_before_the_first_messages(rank, count):
    """As NCCL demands. Only the first cut passes through a window, so a third rank has no message."""
    x, group = torch.ones(1, 1, 3 if rank < 2 else 4), dist.new_group()
    with recorded((dist, "all_reduce"), (dist, "batch_isend_irecv")) as calls:
        for _ in range(2):
            dkd.split_avg_pool(x, 2, process_group=group)
    assert calls == ["all_reduce"] + ["batch_isend_irecv"] * (2 if rank < 2 else 0)


@compiling_nothing()
def case_only_some_gradients(rank, count):
    values = random(0, 1, 2, 12), random(1, 2, 2, 3), random(2, 2)
    for index in range(3):
        ours, theirs = ([leaf(each) if i == index else each for i, each in enumerate(values)] for _ in range(2))
        dkd.split_conv(dkd.split_volume(ours[0]), *ours[1:]).square().sum().backward()
        functional.conv1d(*theirs).square().sum().backward()
        assert_near(ours[index].grad, theirs[index].grad)


@compiling_nothing()
def case_ranks_may_differ_in_layout_and_the_batch_may_be_empty(rank, count):
    def conv(x, w):
        return dkd.split_conv(x.contiguous(memory_format=torch.channels_last) if rank == 1 else x, w, padding=2)

    for batch in (2, 0):
        check_split(
            conv, functools.partial(functional.conv2d, padding=2), random(0, batch, 3, 9, 4), [random(1, 2, 3, 5, 3)]
        )


def case_centred_windows_keep_the_shards(rank, count):
    sizes = (3, 6, 5)[:count]
    labels = torch.arange(sum(sizes)).view(1, 1, -1)
    shard = dkd.split_volume(labels, sizes=sizes)
    assert shard.tolist() == labels.split(sizes, 2)[rank].tolist()
    assert dkd.gather_volume(shard).tolist() == labels.tolist()
    with compiling_nothing():
        for window in range(1, 6):
            assert dkd.split_max_pool(shard.float(), window, stride=1, padding="same").shape == shard.shape


def case_under_distributed_data_parallel(rank, count):
    """Over the ranks that share the volume, its average leaves the gradients as they are."""
    model, x = stack(), dk.channels_last(random(0, 2, 4, 19, 6, 5))
    theirs, ours = copy.deepcopy(model).double(), DistributedDataParallel(dkd.split_model(model))
    theirs(x).square().sum().backward()
    dkd.gather_volume(ours(dkd.split_volume(x.float()))).square().sum().backward()
    for parameter, whole in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_near(parameter.grad, whole.grad)


@compiling_nothing()
def case_process_group(rank, count):
    group = dist.new_group(list(range(1, count)))
    if rank:
        layer = nn.Conv1d(2, 2, 3, padding=1, padding_mode="circular")
        check_model(randomized(layer), random(0, 1, 2, 9), modes=[True], process_group=group)
        with refused("another process group"):
            dkd.split_model(nn.SyncBatchNorm(2), process_group=group)


@compiling_nothing()
def case_refusals_reach_every_rank(rank, count):
    x, w, odd = torch.ones(1, 2, 6, 4), torch.ones(2, 2, 5, 1), rank == 1
    calls = {
        "shard of rank 1 is thinner than its halo": lambda: dkd.split_conv(x[:, :, :1] if odd else x, w, padding=2),
        "shard of rank 0 is thinner": lambda: dkd.split_max_pool(x if rank else x[:, :, :0], 3, stride=1, padding=1),
        "padding_mode='reflect' reads 7": lambda: dkd.split_conv(x, w, padding=(6, 0), padding_mode="reflect"),
        "which crops": lambda: dkd.split_conv(x, w, padding=[(2, -1), 0], padding_mode="circular"),
        r"shape of x: \(1, 2, \*, 4\) on rank 0, but \(1, 2, \*, 3\) on rank 1": lambda: dkd.split_conv(
            x[..., : 4 - odd], w
        ),
        "disagree on the type of x": lambda: dkd.split_avg_pool(x.double() if odd else x, 2),
        "disagree on stride": lambda: dkd.split_conv(x, w, stride=1 + odd),
        "disagree on dim": lambda: dkd.gather_volume(x, dim=2 + odd),
        "disagree on the call": lambda: dkd.split_max_pool(x, 2) if odd else dkd.gather_volume(x),
        "whether x needs a gradient": lambda: dkd.split_conv(x.clone().requires_grad_(odd), w),
        "disagree on the shape of bias": lambda: dkd.split_conv(x, w, torch.ones(2) if odd else None),
        "on rank 1, x must be a tensor": lambda: dkd.split_conv(None if odd else x, w),
        "on rank 0, dim is 4": lambda: dkd.split_conv(x, w, dim=4),
        "channels": lambda: dkd.split_conv(x[:, :1], w),
        "do not fit": lambda: dkd.split_max_pool(x, (100, 1)),
        "sizes must be": lambda: dkd.split_volume(x, sizes=[1] * count),
        "disagree on training": lambda: dkd.SplitBatchNorm(2).train(odd)(x),
        "disagree on the values of weight": lambda: (torch.manual_seed(rank), dkd.SplitConv2d(2, 2, 1)(x)),
    }
    for cause, call in calls.items():
        with refused(cause):
            call()


@compiling_nothing()
def case_a_second_derivative_is_refused(rank, count):
    x = leaf(random(0, 1, 2, 6))
    conv, pool = (
        functools.partial(dkd.split_conv, w=random(1, 2, 2, 3)),
        functools.partial(dkd.split_avg_pool, window=3),
    )
    for function in (conv, pool, dkd.split_volume, dkd.gather_volume):
        with pytest.raises(dk.Unsupported, match="no second derivative"):
            torch.autograd.grad(function(x).sum(), x, create_graph=True)
