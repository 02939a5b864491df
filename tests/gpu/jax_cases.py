"""JAX's arrays on a card. test_foreign.py runs these in a process of their own.

Once JAX has used a card, a thread of its own polls its streams for good, which would break other tests' graph captures.
"""

import time

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import dnnkit as dk
from tests.arguments.libraries import jax_on
from tests.arguments.trials import Trial
from tests.gpu.device import needs_card
from tests.gpu.test_card import STALL_CYCLES
from tests.gpu.test_foreign import NAMES, X, check_on_the_card, overwrite_freed_memory
from tests.gpu.test_quantized_card import exact, operands

pytestmark = [pytest.mark.gpu, needs_card]

POLL_SECONDS = 5


@pytest.fixture
def jax():
    with jax_on("gpu") as jax:
        yield jax


@pytest.mark.parametrize("name", NAMES)
def test_jax_arrays_in_and_out(jax, name):
    if Trial.of(name).written:
        pytest.skip("JAX's arrays cannot be written")
    check_on_the_card(name, jax.numpy.array, jax.Array)


@pytest.mark.usefixtures("torch_stream")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_call_waits_for_jax_and_its_result_lasts_until_jax_has_read_it(jax, dtype):
    @jax.jit
    def slowly_negated(x, one):
        ones = jax.lax.fori_loop(0, 50, lambda _, ones: ones[::-1] * one, jax.numpy.full(1 << 26, one, "float32"))
        return -x * ones[0].astype(x.dtype)

    x = jax.numpy.asarray(X, dtype)
    for _ in range(2):
        torch.cuda._sleep(STALL_CYCLES)
        y = dk.activate(slowly_negated(x, 1.0), "relu")
        assert (y.dtype, y.devices()) == (x.dtype, x.devices())
        negated = slowly_negated(y, 1.0)
        del y
        overwrite_freed_memory()
        assert_array_equal(np.asarray(negated, np.float32), np.minimum(X, 0))
    with pytest.raises(dk.InvalidArgument, match="immutable"):
        dk.activate(x, "relu", out=x)


def test_a_jax_array_on_the_cpu_stays_there(jax):
    for dtype in ("float32", "bfloat16"):
        x = jax.numpy.ones(4, dtype, device=jax.devices("cpu")[0])
        assert dk.activate(x, "relu", algorithm="reference").device == x.device


def test_a_thread_local_capture_of_a_first_call_outlasts_jaxs_polling(jax):
    dk.activate(jax.numpy.asarray(X), "relu")
    x, w = operands()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        time.sleep(POLL_SECONDS + 1)
        y = dk.integer_conv(x, w, x_zero_point=9)
    graph.replay()
    assert torch.equal(y, exact(x.int() - 9, w))
