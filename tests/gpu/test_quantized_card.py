"""What only a card can show of the integer kernels: races, streams and graphs."""

import pytest
import torch

import dnnkit as dk
from dnnkit.dispatch.runner import MOST_BINDINGS
from tests.gpu.device import needs_card
from tests.gpu.test_card import STALL_CYCLES, exact
from tests.gpu.test_quantized import offers, run_offer

pytestmark = [pytest.mark.gpu, needs_card]


def codes(*shape, dtype):
    limits, generator = torch.iinfo(dtype), torch.Generator("cuda").manual_seed(sum(shape))
    return dk.channels_last(
        torch.randint(limits.min, limits.max + 1, shape, device="cuda", generator=generator).to(dtype)
    )


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "stride", "dtype", "kernel"),
    [
        ((37, 128, 28, 30), (256, 128, 3, 3), 1, torch.uint8, "gather"),
        ((37, 256, 28, 30), (264, 256, 1, 1), 1, torch.int8, "gather 128x128"),
        ((37, 128, 56, 56), (128, 4, 3, 3), 1, torch.uint8, "small_groups"),
        ((37, 256, 29, 28), (256, 8, 3, 3), 2, torch.uint8, ("small_groups", "gather", "stored")),
    ],
    ids=str,
)
def test_many_tiles_a_multiprocessor_are_exact_on_every_run(x_shape, w_shape, stride, dtype, kernel):
    x, w = codes(*x_shape, dtype=dtype), codes(*w_shape, dtype=torch.int8)
    options = {"stride": stride, "padding": w_shape[2] // 2, "groups": x_shape[1] // w_shape[1]}
    for w_zero_point in (0, -128):
        expected = dk.channels_last(exact(x.int() - 7, w.int() - w_zero_point, **options).int())
        named = options | {"x_zero_point": 7, "w_zero_point": w_zero_point}
        for offer in offers(dk.integer_conv, x, w, **named):
            for _ in range(3 * offer[1].variant.startswith(kernel)):
                out = run_offer(offer, dk.integer_conv, x, w, **named, out=torch.zeros_like(expected))
                assert torch.equal(out, expected), offer[1].variant


def operands():
    return codes(4, 64, 12, 10, dtype=torch.uint8), codes(32, 64, 3, 3, dtype=torch.int8)


def forget_zero_points(x, w, **options):
    """Calls with so many others that the memory of the earlier ones is up for reuse."""
    for zero_point in range(100, 100 + 2 * MOST_BINDINGS):
        dk.integer_conv(x, w, x_zero_point=zero_point, **options)


@pytest.mark.parametrize("algorithm", ["implicit_gemm", "gemm"])
@pytest.mark.parametrize("weights", [dk.pack, torch.clone], ids=["packed", "unpacked"])
def test_a_first_call_can_be_captured_in_a_graph(weights, algorithm):
    x, w = operands()
    given, graph = weights(w), torch.cuda.CUDAGraph()
    with dk.config(debug=True):
        with torch.cuda.graph(graph):
            y = dk.integer_conv(x, given, x_zero_point=9, algorithm=algorithm)
        assert torch.equal(dk.integer_conv(x, given, algorithm=algorithm), exact(x, w))
        forget_zero_points(x, given, algorithm=algorithm)
    for _ in range(2):
        x.copy_(x.roll(1, 0))
        graph.replay()
        assert torch.equal(y, exact(x.int() - 9, w))


def test_a_queued_call_keeps_its_stream_and_its_zero_points():
    x, w = operands()
    packed, late, stream = dk.pack(w), torch.zeros_like(x), torch.cuda.Stream()
    dk.integer_conv(x, packed)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(4 * STALL_CYCLES)
        y = dk.integer_conv(late.copy_(x), packed, x_zero_point=9)
    forget_zero_points(x, packed)
    stream.synchronize()
    assert torch.equal(y, exact(x.int() - 9, w))
