"""SyncBatchNorm, as each rank sees it."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import dnnkit as dk
from dnnkit.torch import accelerate
from dnnkit.torch import distributed as dkd
from tests.effort import THOROUGH
from tests.pytorch.distributed_checks import (
    assert_near,
    check_sync_batch_norm,
    leaf,
    random,
    randomized,
    recorded,
    refused,
)
from tests.pytorch.models import Block


def case_unequal_and_empty_batches(rank, count):
    for batches in ((5, 2, 3), (0, 4, 2), (3, 0, 0)):
        check_sync_batch_norm(batches[:count])
        check_sync_batch_norm(batches[:count], activation="relu")


def case_options(rank, count):
    batches = (2, 4, 3)[:count]
    check_sync_batch_norm(batches, momentum=None)
    check_sync_batch_norm(batches, track_running_stats=False)
    check_sync_batch_norm(batches, affine=False, momentum=0.5, eps=0.1)
    check_sync_batch_norm(batches, plane=(3, 1, 3, 1))
    check_sync_batch_norm((1, 5, 1)[:count], plane=())


def case_types(rank, count):
    """Each compiles its own kernels, so the groups share them out."""
    choices = {2: [(torch.float16, None), (torch.float64, "silu")], 3: [(torch.bfloat16, "relu")]}
    for dtype, activation in choices[2] + choices[3] if THOROUGH else choices[count]:
        check_sync_batch_norm((2, 4, 0)[:count], dtype=dtype, activation=activation)


def case_autocast_gives_the_types_of_the_unfused_layers(rank, count):
    norm, x = dkd.SyncBatchNorm(4, activation="relu"), random(rank, 2, 4, 3, 3).bfloat16()
    with torch.autocast("cpu"):
        wide, narrow = norm(x, residual=x.float()), norm(x, residual=x)
    assert (wide.dtype, narrow.dtype, norm.running_var.dtype) == (torch.float32, torch.bfloat16, torch.float32)
    assert_near(narrow, wide)


def case_no_samples_anywhere_leave_the_running_statistics(rank, count):
    norm = dkd.SyncBatchNorm(4)
    norm(torch.ones(0, 4, 3, 3)).sum().backward()
    assert [each.tolist() for each in (norm.running_mean, norm.running_var, norm.weight.grad)] == [
        [value] * 4 for value in (0, 1, 0)
    ]


def case_one_collective_each_way_and_none_in_eval_mode(rank, count):
    norm, x = dkd.SyncBatchNorm(4), leaf(random(rank, 2, 4, 3, 3), torch.float32)
    with recorded((dist, "all_gather"), (dist, "all_reduce")) as calls:
        for training in (True, False):
            norm.train(training)(x).backward(x.detach())
    assert calls == ["all_gather", "all_reduce"]


def case_under_distributed_data_parallel(rank, count):
    model = randomized(nn.Sequential(nn.Conv2d(2, 4, 1, bias=False), nn.BatchNorm2d(4), nn.Tanh()))
    theirs, batches = copy.deepcopy(model).double(), (4, 2, 3)[:count]
    ours = DistributedDataParallel(dkd.SyncBatchNorm.convert_sync_batchnorm(model))
    x, target = random(0, sum(batches), 2, 3, 3), random(1, sum(batches), 4, 3, 3)

    (theirs(x) * target).sum().div(count).backward()
    (ours(x.split(batches)[rank].float()) * target.split(batches)[rank]).sum().backward()

    for parameter, whole in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_near(parameter.grad, whole.grad)


def case_an_accelerated_model_under_distributed_data_parallel(rank, count):
    model, x = randomized(Block(4, 4, 1)), random(rank, 2, 4, 3, 3).float()
    theirs, ours = DistributedDataParallel(copy.deepcopy(model)), DistributedDataParallel(accelerate(model))
    for each in (theirs, ours):
        optimizer = torch.optim.SGD(each.parameters(), 0.01)
        for _ in range(2):
            each.train()(x).sin().sum().backward()
            optimizer.step()
            with torch.no_grad():
                each.result = [each.eval()(x) for _ in range(2)]
    torch.testing.assert_close((ours.result, ours.state_dict()), (theirs.result, theirs.state_dict()))


def case_process_group(rank, count):
    members = list(range(1, count))
    norm, x = dkd.SyncBatchNorm(4, process_group=dist.new_group(members)), random(0, 2 * len(members), 4, 3, 3)
    if rank in members:
        expected = nn.BatchNorm2d(4).double()(x)
        assert_near(norm(x.split(2)[rank - 1].float()), expected.split(2)[rank - 1])
    else:
        with refused("not in process_group"):
            norm(x)


def case_refusals_reach_every_rank(rank, count):
    norm, x = dkd.SyncBatchNorm(4), torch.ones(2, 4, 3, 3)
    with refused("on rank 1, .* with 4 channels"):
        norm(x[:, :3] if rank == 1 else x)
    with refused("on rank 0, residual must have"):
        norm(x, residual=x[:1] if rank == 0 else x)
    with refused("disagree on whether a gradient is needed"), torch.set_grad_enabled(rank == 0):
        norm(x)
    assert norm.num_batches_tracked == 0
    with pytest.raises(dk.Unsupported, match="no second derivative"):
        torch.autograd.grad(norm(x).sum(), norm.weight, create_graph=True)
