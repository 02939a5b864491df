"""What only a card can show of the gradients and of the algorithms with several launches."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dnnkit as dk
from dnnkit.backends.gpu import launch
from dnnkit.core.dtypes import DTYPES
from tests.conv_cases import BASE
from tests.gpu.device import check_direction, exact_offers, needs_card, run_offer
from tests.gpu.subprocesses import run_module
from tests.gpu.test_card import STALL_CYCLES, exact, integers
from tests.gpu.test_conv_algorithms import each_algorithm, each_direction
from tests.gpu.test_conv_gradients import FUNCTIONS, each_gradient

pytestmark = [pytest.mark.gpu, needs_card]


def call_and_answer(direction, x, w, dy, **options):
    """The function, its arguments, and PyTorch's result in float64."""
    if direction == "forward":
        return dk.conv, (x, w), exact(x, w, **options)
    leaves = [each.double().requires_grad_() for each in (x, w)]
    with torch.backends.cudnn.flags(enabled=False):
        (answer,) = torch.autograd.grad(exact(*leaves, **options), leaves[direction == "weights"], dy.double())
    return FUNCTIONS[direction], (dy, w, x.shape) if direction == "data" else (dy, x, w.shape), answer


def is_close(result, answer):
    return (result - answer).norm() <= DTYPES[str(result.dtype).removeprefix("torch.")].tolerance * answer.norm()


def small_call(direction):
    return call_and_answer(direction, integers(8, 64, 24, 24), integers(64, 64, 3, 3), integers(8, 64, 22, 22))


@each_gradient
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "stride", "dtype"),
    [
        ((37, 128, 28, 30), (256, 128, 3, 3), 1, torch.float16),
        ((37, 64, 55, 57), (64, 64, 3, 3), 1, torch.bfloat16),
        ((37, 128, 29, 28), (256, 128, 3, 3), 2, torch.bfloat16),
        ((37, 64, 56, 56), (264, 64, 1, 1), 1, torch.float16),
        ((37, 128, 56, 56), (128, 4, 3, 3), 1, torch.float16),
        ((37, 256, 28, 28), (256, 8, 3, 3), 2, torch.bfloat16),
        ((37, 96, 55, 57), (96, 1, 7, 7), 1, torch.float16),
        ((37, 72, 29, 28), (72, 1, 3, 3), 2, torch.bfloat16),
        ((37, 3, 128, 128), (64, 3, 7, 7), 2, torch.float16),
        ((37, 64, 28, 30), (64, 64, 3, 3), 2, torch.float32),
    ],
    ids=str,
)
def test_many_tiles_a_multiprocessor_are_exact_on_every_run(x_shape, w_shape, stride, dtype, direction):
    x, w = integers(*x_shape, dtype=dtype), integers(*w_shape, dtype=dtype)
    options = {"stride": stride, "padding": w_shape[2] // 2, "groups": x_shape[1] // w_shape[1]}
    dy = integers(x_shape[0], w_shape[0], *(math.ceil(size / stride) for size in x_shape[2:]), dtype=dtype)
    function, arguments, answer = call_and_answer(direction, x, w, dy, **options)
    expected = dk.channels_last(answer.to(dtype)) if direction == "data" else answer.float().contiguous()
    for offer in exact_offers(*arguments, function=function, out=expected.clone(), **options):
        for _ in range(3):
            out = run_offer(offer, *arguments, function=function, out=torch.full_like(expected, math.nan), **options)
            assert torch.equal(out, expected), offer[1].variant


@each_algorithm
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_long_sum_of_one_sign_keeps_its_accuracy(algorithm, dtype):
    x, dy = (dk.channels_last(torch.rand(64, 8, n, n, device="cuda", dtype=dtype) / 8) for n in (130, 128))
    function, arguments, answer = call_and_answer("weights", x, integers(8, 8, 3, 3), dy)
    assert is_close(function(*arguments, algorithm=algorithm), answer)
    assert is_close(dk.conv_backward_bias(dy / 4), (dy / 4).double().sum((0, 2, 3)))


@each_algorithm
@each_direction
def test_no_more_memory_is_taken_than_the_workspace_reported(algorithm, direction):
    function, arguments, answer = small_call(direction)
    out = function(*arguments, algorithm=algorithm)
    for limit in (None, 6 << 20):
        with dk.config(workspace_limit=limit):
            plan = dk.plan(function, *arguments, out=out, algorithm=algorithm)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        plan(*arguments[:2], out=out.zero_())
        assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= plan.workspace_bytes
        assert is_close(out, answer)


@each_algorithm
@each_direction
def test_a_first_call_can_be_captured_in_a_graph(algorithm, direction):
    function, (first, second, *shape), answer = small_call(direction)
    second, graph = second if direction == "weights" else dk.pack(second), torch.cuda.CUDAGraph()
    torch.backends.cuda.cufft_plan_cache.clear()
    with dk.config(debug=True), torch.cuda.graph(graph):
        result = function(first, second, *shape, algorithm=algorithm)
    assert is_close(function(first, second, *shape, algorithm=algorithm), answer)
    for sign in (-1, 1):
        first.neg_()
        graph.replay()
        assert is_close(result, sign * answer)


def test_a_graph_can_capture_the_first_fourier_transform_of_a_process():
    run_module("pytest", f"{__file__}::test_a_first_call_can_be_captured_in_a_graph[forward-fft]")


@each_algorithm
@each_direction
def test_threads_and_streams_share_a_plan_but_no_workspace(algorithm, direction):
    function, (first, *rest), answer = small_call(direction)
    torch.cuda.synchronize()

    def work(scale):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(STALL_CYCLES)
            results = [function(scale * first, *rest, algorithm=algorithm) for _ in range(10)]
            return all(is_close(result, scale * answer) for result in results)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, (1, 2, -1, -2)))


@each_algorithm
@each_direction
def test_the_launcher_of_other_vendors(algorithm, direction, monkeypatch):
    monkeypatch.setattr(launch, "CudaLauncher", launch.TritonLauncher)
    check_direction(direction, BASE, algorithm=algorithm)
