"""Comparing a rank's results with those of one process in plain PyTorch and float64. Every rank draws the same data."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dnnkit as dk
from dnnkit.torch import distributed as dkd

BOUNDS = {torch.float64: 1e-12, torch.float32: 2e-5} | {
    dtype: 2 * torch.finfo(dtype).eps for dtype in (torch.float16, torch.bfloat16)
}


def random(seed, *shape, dtype=torch.float32):
    """float64 values that `dtype` holds exactly."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype).double()


def assert_near(actual, expected, like=None):
    """Within the bound of its own type, or of the type `like`."""
    assert actual.shape == expected.shape
    error = (actual.detach().cpu().double() - expected).norm()
    assert error <= BOUNDS.get(like or actual.dtype, 0) * expected.double().norm(), (error, expected.double().norm())


def refused(cause):
    return pytest.raises(dk.InvalidArgument, match=cause)


def leaf(values, dtype=torch.float64, device="cpu"):
    return values.detach().to(device, dtype, copy=True).requires_grad_()


def randomized(model):
    with torch.no_grad():
        for seed, parameter in enumerate(model.parameters()):
            parameter.copy_(random(seed, *parameter.shape, dtype=torch.bfloat16) / 2)
    return model


@contextlib.contextmanager
def recorded(*targets):
    """The names of those functions, each given as (owner, name), in the order of their calls."""
    calls = []

    def recording(name, function):
        return lambda *arguments, **options: calls.append(name) or function(*arguments, **options)

    with contextlib.ExitStack() as stack:
        for owner, name in targets:
            stack.enter_context(mock.patch.object(owner, name, recording(name, getattr(owner, name))))
        yield calls


def check_sync_batch_norm(batches, *, plane=(3, 3), dtype=torch.float32, device="cpu", activation=None, **options):
    """Two steps of training and one in eval mode. With an activation there is a residual too."""
    rank, wide = dist.get_rank(), torch.promote_types(dtype, torch.float32)
    theirs = randomized(nn.BatchNorm1d(4, **options).double())
    ours = dkd.SyncBatchNorm(4, **options, activation=activation, device=device, dtype=wide)
    ours.load_state_dict(theirs.state_dict())
    act = getattr(nn.functional, activation) if activation else None

    def own(whole):
        return whole.split(batches)[rank]

    for step in range(3 if theirs.track_running_stats else 2):
        for norm in (ours, theirs):
            norm.train(step < 2).zero_grad()
        x, skip, dy = (random(3 * step + seed, sum(batches), 4, *plane, dtype=dtype) for seed in range(3))
        x, skip, own_x, own_skip = leaf(x), leaf(skip), leaf(own(x), dtype, device), leaf(own(skip), dtype, device)
        expected = theirs(x.reshape(*x.shape[:2], -1)).view_as(x)
        expected = act(expected + skip) if act else expected
        expected.backward(dy)

        y = ours(own_x, residual=own_skip if act else None)
        y.backward(own(dy).to(device, dtype))

        assert y.dtype == own_x.grad.dtype == dtype
        assert_near(y, own(expected))
        assert_near(own_x.grad, own(x.grad))
        if act:
            assert_near(own_skip.grad, own(skip.grad))
        for parameter, whole in zip(ours.parameters(), theirs.parameters(), strict=True):
            dist.all_reduce(parameter.grad)
            assert_near(parameter.grad, whole.grad)
        for buffer, whole in zip(ours.buffers(), theirs.buffers(), strict=True):
            assert_near(buffer, whole)


def check_split(split, whole, x, parameters=(), *, dtype=torch.float64, device="cpu", sizes=None, **where):
    """`split` takes a shard and the parameters, and `whole` the volume and the parameters."""
    expected_inputs = [leaf(each) for each in (x, *parameters)]
    expected = whole(*expected_inputs)
    dy = random(1, *expected.shape, dtype=dtype)
    expected.backward(dy)

    volume, *own_parameters = inputs = [leaf(each, dtype, device) for each in (x, *parameters)]
    y = dkd.gather_volume(split(dkd.split_volume(volume, sizes=sizes, **where), *own_parameters, **where), **where)
    y.backward(dy.to(device, dtype))

    assert y.dtype == dtype
    assert_near(y, expected)
    for actual, each in zip(inputs, expected_inputs):
        assert_near(actual.grad, each.grad)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def stack():
    """A layer of each kind, for a volume of 4 channels."""
    return randomized(
        nn.Sequential(
            Residual(nn.Conv3d(4, 4, 3, padding=1, bias=False), nn.BatchNorm3d(4), nn.ReLU(inplace=True)),
            nn.MaxPool3d(3, stride=2, padding=1),
            nn.Conv3d(4, 4, 3, padding="same"),
            nn.AvgPool3d(2, ceil_mode=True),
        )
    )


def check_model(model, x, *, modes=(True, False), device="cpu", **where):
    """In each of those values of `training`. The loss is a sum over the shards."""
    theirs = copy.deepcopy(model).double()
    ours = dkd.split_model(model.to(device), **where)
    for training in modes:
        for each in (ours, theirs):
            each.train(training).zero_grad()
        volume, shard = leaf(x), leaf(dkd.split_volume(x, **where), torch.float32, device)
        expected, y = theirs(volume), ours(shard)
        expected.square().sum().backward()
        y.square().sum().backward()

        assert_near(dkd.gather_volume(y, **where), expected)
        assert_near(dkd.gather_volume(shard.grad, **where), volume.grad)
        for parameter, whole in zip(ours.parameters(), theirs.parameters(), strict=True):
            assert_near(parameter.grad, whole.grad)
        assert list(ours.state_dict()) == list(theirs.state_dict())
        for buffer, whole in zip(ours.buffers(), theirs.buffers(), strict=True):
            assert_near(buffer, whole)
