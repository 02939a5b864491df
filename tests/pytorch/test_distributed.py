"""The distributed layers. What needs several processes is in the `distributed_*_cases` modules."""

import copy
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import dnnkit as dk
from dnnkit.torch import distributed as dkd
from tests.effort import THOROUGH
from tests.pytorch.distributed_checks import assert_near, random

ROOT = Path(__file__).parents[2]

needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card")


def run(*arguments, seconds):
    """In a process group of the system's, so that no rank outlives a failure."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1", "DNNKIT_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            pytest.fail(f"no end after {seconds} s:\n{process.communicate()[0]}")
    assert process.returncode == 0, output
    return output


def run_ranks(backend, device, *counts):
    output = run("-m", "tests.pytorch.distributed_ranks", backend, device, *counts, seconds=3600 if THOROUGH else 600)
    assert all(f"{count} ranks passed" in output for count in counts), output


@pytest.mark.long
def test_gloo_on_two_and_on_three_ranks():
    run_ranks("gloo", "cpu", "2", "3")


@needs_card
def test_nccl_on_one_rank():
    run_ranks("nccl", "cuda", "1")


@needs_card
def test_gloo_on_two_ranks_that_share_a_card():
    run_ranks("gloo", "cuda", "2")


@pytest.mark.skipif(not THOROUGH, reason="starts three more interpreters")
def test_the_example_agrees_with_one_process():
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    assert "agree" in run(*launcher, "examples/split_volume.py", "--device=cpu", seconds=600)


@pytest.mark.parametrize("options", [{}, {"momentum": None}], ids=str)
def test_without_a_process_group_it_is_plain_batch_norm(options):
    ours, theirs = dkd.SyncBatchNorm(4, **options), nn.BatchNorm2d(4, **options).double()
    for seed in range(2):
        x = random(seed, 5, 4, 3, 3)
        assert_near(ours(x.float()), theirs(x))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for name, expected in theirs.state_dict().items():
        assert_near(ours.state_dict()[name], expected)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        ours(torch.ones(1, 4))


def test_a_norm_without_a_bias_can_be_reset():
    norm = dkd.SyncBatchNorm(3, bias=False)
    nn.init.zeros_(norm.weight)
    norm.reset_parameters()
    assert {name: each.tolist() for name, each in norm.named_parameters()} == {"weight": [1, 1, 1]}


class NormThenRelu(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))


@pytest.mark.parametrize("convert", [dkd.SyncBatchNorm.convert_sync_batchnorm, dkd.split_model])
def test_conversion_keeps_parameters_keys_hooks_and_modes(convert):
    model = nn.Sequential(nn.Sequential(nn.BatchNorm2d(4).eval(), nn.Softmax(1)), nn.Upsample(scale_factor=2))
    state, seen, x = model.state_dict(keep_vars=True), [], random(0, 5, 4, 3, 3)
    expected = copy.deepcopy(model).double()(x)
    model[0][0].register_forward_hook(lambda layer, *_: seen.append(layer))

    assert convert(model) is model

    assert [(k, id(v)) for k, v in model.state_dict(keep_vars=True).items()] == [(k, id(v)) for k, v in state.items()]
    assert_near(copy.deepcopy(model)(x.float()), expected)
    assert [isinstance(layer, dkd.SyncBatchNorm) for layer in seen] == [True]


@pytest.mark.parametrize(("norm", "reason"), [(NormThenRelu(2), "own forward"), (nn.LazyBatchNorm2d(), "lazy")])
def test_convert_sync_batchnorm_refuses_what_it_would_break(norm, reason):
    with pytest.raises(dk.InvalidArgument, match=rf"cannot convert 0 \({type(norm).__name__}\).*{reason}"):
        dkd.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(norm))


WRONG_ON_A_SHARD = [
    (nn.AdaptiveAvgPool2d(1), "whole volume"),
    (nn.ConvTranspose2d(2, 2, 3), "whole volume"),
    (nn.InstanceNorm2d(2), "whole volume"),
    (nn.GroupNorm(1, 2), "whole volume"),
    (nn.Dropout2d(), "whole volume"),
    (nn.ZeroPad2d(1), "whole volume"),
    (nn.Flatten(), "whole volume"),
    (nn.Softmax(2), "may be the split one"),
    (nn.Softmax(-2), "may be the split one"),
    (nn.Upsample(scale_factor=2, mode="bilinear"), "nearest"),
    (nn.Upsample(size=8), "nearest"),
    (nn.PReLU(), "gradients of its parameters"),
    (Scaled(), "gradients of its parameters"),
    (NormThenRelu(2), "subclass of BatchNorm2d"),
    (nn.MaxPool2d(2, return_indices=True), "return_indices"),
    (nn.AvgPool2d(2, divisor_override=3), "divisor_override"),
]


@pytest.mark.parametrize(("layer", "reason"), WRONG_ON_A_SHARD, ids=lambda each: str(each)[:40])
def test_split_model_names_a_layer_that_is_wrong_on_a_shard_and_changes_nothing(layer, reason):
    model = nn.ModuleDict({"first": nn.Conv2d(2, 2, 3), "block": nn.Sequential(layer)})
    with pytest.raises(dk.InvalidArgument, match=rf"block\.0 \({type(layer).__name__}\): .*{reason}"):
        dkd.split_model(model)
    assert type(model["first"]) is nn.Conv2d


def test_a_split_layer_refuses_what_it_would_misread():
    with pytest.raises(dk.InvalidArgument, match="return_indices"):
        dkd.SplitMaxPool1d(2, return_indices=True)
    with pytest.raises(dk.InvalidArgument, match="2 spatial axes"):
        dkd.SplitAvgPool3d(2)(torch.ones(2, 4, 4, 4))
