"""The memory that a call uses beside its arguments."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import dnnkit as dk
from dnnkit.backends.cpu import memory
from tests.conv_cases import BASE, CASES, check

each_algorithm = pytest.mark.parametrize("algorithm", ["direct", "implicit_gemm", "gemm", "winograd", "fft"])


@each_algorithm
@pytest.mark.parametrize("packed", [False, True])
def test_the_reported_workspace_is_what_a_call_borrows(algorithm, packed, monkeypatch):
    x, w = np.ones((2, 32, 40, 40), np.float32), np.ones((64, 32, 3, 3), np.float32)
    w = dk.pack(w) if packed else w
    with dk.config(threads=3):
        plan = dk.plan(dk.conv, x, w, padding=1, algorithm=algorithm)
    plan(x, w)
    made, block = [], memory.Block
    monkeypatch.setattr(memory, "Block", lambda size: made.append(size) or block(size))
    plan(x, w)
    assert made == [plan.workspace_bytes]


@each_algorithm
@pytest.mark.parametrize("image", [(2000, 2000, 2000), (3, 3, 10**9), (10**9, 3, 3)])
def test_a_volume_of_any_size_needs_under_64_mb_a_thread(algorithm, image):
    x, w = np.broadcast_to(np.float32(1), (1, 256, *image)), np.ones((256, 256, 3, 3, 3), np.float32)
    with dk.config(threads=1):
        assert dk.plan(dk.conv, x, w, padding=1, algorithm=algorithm).workspace_bytes < 64e6


@pytest.mark.parametrize("limit", [0, 10_000, 200_000, 1_000_000])
def test_a_limit_is_kept(limit):
    def run(*args, **kwargs):
        assert dk.plan(dk.conv, *args, **kwargs).workspace_bytes <= limit
        dk.conv(*args, **kwargs)

    with dk.config(workspace_limit=limit, threads=8):
        for case in (BASE.but(x=(2, 32, 45, 37)), CASES["packed"], CASES["contiguous_depthwise"]):
            check(case, run)


def test_a_named_algorithm_over_the_limit_says_what_it_needs():
    with dk.config(workspace_limit=100), pytest.raises(dk.Unsupported, match=r"needs \d+ bytes.*limit is 100"):
        check(BASE, algorithm="winograd")


@pytest.mark.skipif(not os.path.isdir("/sys/kernel/mm/transparent_hugepage"), reason="the system has no huge pages")
def test_a_large_tensor_is_offered_huge_pages():
    y = dk.activate(pytest.importorskip("torch").ones(40 << 18), "relu")  # so large that it is a new mapping
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = (flags for start, end, flags in mappings if int(start, 16) <= y.data_ptr() < int(end, 16))
    assert "hg" in flags.split()
