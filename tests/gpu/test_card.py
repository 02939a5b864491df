"""What only a card can show: races, streams, graphs, threads and faults."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn import functional

import dnnkit as dk
from dnnkit.backends.gpu import launch
from tests.conv_cases import BASE
from tests.gpu.device import check, exact_offers, needs_card, run_offer
from tests.gpu.kernels import GATHER, PLAIN, SMALL_GROUPS, STEM, each_kernel
from tests.gpu.subprocesses import run_module

pytestmark = [pytest.mark.gpu, needs_card]

STALL_CYCLES = 1 << 26  # long enough for work on the wrong stream to overtake


def integers(*shape, dtype=torch.float16):
    """Small enough that their sums of products are exact."""
    values = torch.randint(-1, 2, shape, device="cuda", generator=torch.Generator("cuda").manual_seed(sum(shape)))
    return dk.channels_last(values.to(dtype))


def operands(kernel):
    return integers(4, kernel.inputs, 12, 10), integers(kernel.outputs, kernel.inputs // kernel.groups, 3, 3)


def exact(x, w, **options):
    with torch.backends.cudnn.flags(enabled=False):
        return functional.conv2d(x.double(), w.double(), **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "stride"),
    [
        ((37, 128, 28, 30), (256, 128, 3, 3), 1),
        ((37, 64, 55, 57), (64, 64, 3, 3), 1),
        ((37, 128, 29, 28), (256, 128, 3, 3), 2),
        ((37, 64, 56, 56), (264, 64, 1, 1), 1),
        ((37, 128, 56, 56), (128, 4, 3, 3), 1),
        ((37, 256, 28, 28), (256, 8, 3, 3), 2),
        ((37, 96, 55, 57), (96, 1, 7, 7), 1),
        ((37, 3, 128, 128), (64, 3, 7, 7), 2),
    ],
    ids=str,
)
def test_many_tiles_a_multiprocessor_are_exact_on_every_run(x_shape, w_shape, stride, dtype):
    x, w = integers(*x_shape, dtype=dtype), integers(*w_shape, dtype=dtype)
    options = {"stride": stride, "padding": w_shape[2] // 2, "groups": x_shape[1] // w_shape[1]}
    sums = exact(x, w, **options)
    residual = integers(*sums.shape, dtype=dtype) if dtype == torch.bfloat16 else None
    expected = dk.channels_last((sums if residual is None else sums + residual).to(dtype))
    for offer in exact_offers(x, w, residual=residual, **options):
        for _ in range(5):
            out = run_offer(offer, x, w, residual=residual, out=torch.full_like(expected, np.nan), **options)
            assert torch.equal(out, expected), offer[1].variant


@pytest.mark.parametrize(("channels", "groups", "window"), [(64, 1, 1), (64, 1, 3), (24, 1, 3), (64, 16, 3), (3, 1, 3)])
def test_each_call_sees_all_that_the_one_before_wrote(channels, groups, window):
    """On Hopper a kernel starts before its predecessor ends. Each call here moves the channels round by one."""
    size, middle = channels // groups, window // 2
    w = torch.zeros(channels, size, window, window, dtype=torch.float16, device="cuda")
    w[range(channels), [(k + 1) % size for k in range(channels)], middle, middle] = 1
    x = integers(16, channels, 40, 40)
    buffers, w = [x.clone(), torch.empty_like(x)], dk.pack(w)
    plan = dk.plan(dk.conv, x, w, padding=middle, groups=groups, out=buffers[1])
    torch.cuda._sleep(STALL_CYCLES)
    for step in range(101):
        plan(buffers[step % 2], w, out=buffers[1 - step % 2])
    assert torch.equal(buffers[1], x.unflatten(1, (groups, size)).roll(-101, 2).flatten(1, 2))


@each_kernel
def test_a_call_runs_on_the_current_stream(kernel):
    x, w = operands(kernel)
    expected, late = kernel.conv(x, w, groups=kernel.groups), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(STALL_CYCLES)
        y = kernel.conv(late.copy_(x), w, groups=kernel.groups)
        assert torch.equal(y, expected)


@each_kernel
@pytest.mark.parametrize("weights", [dk.pack, torch.Tensor.contiguous], ids=["packed", "contiguous"])
def test_a_first_call_can_be_captured_in_a_graph(kernel, weights):
    x, w = operands(kernel)
    given, graph = weights(w), torch.cuda.CUDAGraph()
    options = {"groups": kernel.groups, "padding": 1}
    with dk.config(debug=True), torch.cuda.graph(graph):
        first = kernel.conv(x, given, **options, activation="abs")
        second = kernel.conv(2 * x, given, **options, activation="abs")
    for _ in range(2):
        x.copy_(x.roll(1, 0))
        graph.replay()
        assert torch.equal(first, exact(x, w, **options).abs())
        assert torch.equal(second, 2 * first)


@pytest.mark.parametrize(("inputs", "groups"), [(64, 1), (32, 8)])
def test_threads_share_a_first_call_and_its_plan(inputs, groups):
    x, w = integers(8, inputs, 32, 32), integers(inputs, inputs // groups, 3, 3)
    expected = exact(x, w, groups=groups)
    copies = [
        (scale * x, torch.empty_like(expected, dtype=x.dtype, memory_format=torch.channels_last)) for scale in range(8)
    ]
    torch.cuda.synchronize()

    def work(scale):
        own, out = copies[scale]
        dk.conv(own, w, groups=groups, out=out)  # the thread's first use of CUDA, so it has no context yet
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [dk.conv(own, w, groups=groups) for _ in range(50)]
            return all(torch.equal(y, scale * expected) for y in results)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))
    assert all(torch.equal(out, scale * expected) for scale, (_, out) in enumerate(copies))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_a_call_runs_on_the_device_of_its_arrays():
    x, w = (array.to("cuda:1") for array in operands(GATHER))
    assert torch.equal(dk.conv(x, w, groups=GATHER.groups), exact(x, w, groups=GATHER.groups))
    assert torch.cuda.current_device() == 0


def test_the_workspace_reported_is_the_memory_taken():
    x, w = integers(32, 128, 28, 28), integers(128, 128, 3, 3).contiguous()
    out = dk.conv(x, w)
    for limit, expected in ((None, w.nbytes), (0, 0)):
        with dk.config(workspace_limit=limit):
            plan = dk.plan(dk.conv, x, w, out=out)
        torch.cuda.reset_peak_memory_stats()
        plan(x, w, out=out)
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() == plan.workspace_bytes == expected


@pytest.mark.parametrize("kernel", [GATHER, PLAIN, SMALL_GROUPS, STEM], ids=lambda kernel: kernel.name)
def test_the_launcher_of_other_vendors(kernel, monkeypatch):
    monkeypatch.setattr(launch, "CudaLauncher", launch.TritonLauncher)
    check(kernel.adapt(BASE.but(residual="out", blend=(2.0, 0.5))), kernel.conv)


def test_a_fault_is_a_device_error_of_a_later_call():
    at_fault, later = run_module("tests.gpu.faulting", DNNKIT_DEBUG="0").splitlines()
    assert at_fault == "no error"
    assert "illegal memory access" in later and "DNNKIT_DEBUG=1" in later


def test_debug_pins_a_fault_on_its_call():
    at_fault, later = run_module("tests.gpu.faulting", DNNKIT_DEBUG="1").splitlines()
    assert "illegal memory access" in at_fault and "in `conv --input 2,8,1024,1024" in at_fault
    assert "before `conv --input 1,8,4,4" in later
