"""Running out of memory is an exception, after which the same call works as soon as there is room."""

import contextlib
import re
import resource
import sys
from pathlib import Path

import numpy as np
import pytest

import dnnkit as dk
from dnnkit.backends.cpu import memory
from dnnkit.core.arrays import to_numpy
from tests.cpu import scripts
from tests.scale import large
from tests.soak.calls import dense

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")

ROOM = 8 << 20  # for Python's own objects


@contextlib.contextmanager
def no_memory_left(device):
    """Gives what the allocator of that device raises."""
    if device.kind == "gpu":
        import torch

        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(0.0)
        try:
            yield torch.OutOfMemoryError
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        return
    memory._idle.clear()
    mapped = int(re.search(r"VmSize:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped + ROOM, limits[1]))
    try:
        yield MemoryError
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def ones(shape, device):
    """It takes no memory."""
    if device.kind == "cpu":
        return np.broadcast_to(np.float32(1), shape)
    return pytest.importorskip("torch").ones((), device="cuda").expand(shape)


def check_results(device, function, *arguments):
    x = ones((64, 256, 1024), device)
    plan = dk.plan(function, x, *arguments)
    with no_memory_left(device) as error, pytest.raises(error):
        plan(x)
    y = plan(x)
    assert (y == 1).all() if function is dk.activate else not y[0].any()


def check_memory_beside_the_arrays(device, packed):
    """The rearranged weights are too large to come from what the allocator has kept."""
    x, w = ones((1, 2048, 8, 8), device), ones((1024, 2048, 3, 3), device)
    weights, out = dk.pack(w) if packed else w, large.zeros(dense((1, 1024, 6, 6), "float32", device=device))
    plan = dk.plan(dk.conv, x, weights, out=out, algorithm="gemm")
    with no_memory_left(device) as error, pytest.raises(error):
        plan(x, weights, out=out)
    assert not to_numpy(out).any()
    assert (to_numpy(plan(x, weights, out=out)) == 2048 * 9).all()


CHECKS = {
    "one result": lambda device: check_results(device, dk.activate, "relu"),
    "several results": lambda device: check_results(device, dk.batch_norm_training),
    "workspace": lambda device: check_memory_beside_the_arrays(device, packed=False),
    "packed form": lambda device: check_memory_beside_the_arrays(device, packed=True),
}


@pytest.mark.parametrize("name", CHECKS)
def test_no_room_for(name, device):
    if device.kind == "gpu":
        CHECKS[name](device)
        return
    # A limit on the address space leaves malloc the holes in its heap, and earlier tests leave large ones.
    scripts.run(f"""
        from dnnkit.core.spec import Device
        from {__name__} import CHECKS
        CHECKS[{name!r}](Device("cpu"))
    """)
