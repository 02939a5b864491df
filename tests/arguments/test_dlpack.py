"""Arrays of other libraries on the CPU. Those on a card are in tests/gpu/test_foreign.py."""

import importlib.util

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dnnkit as dk
from tests.arguments.libraries import Foreign, jax_on
from tests.arguments.trials import Trial, arrays_in, assert_alike
from tests.cpu.scripts import run
from tests.profiler.calls import CALLS, W, X, real

needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")


@pytest.fixture
def jax():
    with jax_on("cpu") as jax:
        yield jax


@pytest.mark.parametrize(("device", "cause"), [((8, 0), "device type is 8"), ((2, 99), "GPU 99")])
def test_a_device_that_is_not_there(device, cause):
    elsewhere = type("Elsewhere", (Foreign,), {"__dlpack_device__": lambda self: device})
    with pytest.raises(dk.InvalidArgument, match=f"w, a Elsewhere.*{cause}"):
        dk.conv(X, elsewhere(W))


def test_bfloat16_is_never_written_to_a_copy():
    class Copying(Foreign):
        dtype = "bfloat16"

        def __array__(self, dtype=None, copy=None):
            if copy is False:
                raise ValueError("it has to copy")
            return self.array.copy()

    x = X.astype(ml_dtypes.bfloat16)
    with pytest.raises(dk.InvalidArgument, match=r"out, .*has to copy"):
        dk.activate(x, "relu", out=Copying(x.copy()))


@pytest.mark.parametrize("name", CALLS)
def test_every_primitive_takes_and_gives_jax_arrays(jax, name):
    trial = Trial.of(name)
    theirs = trial.changing(set(trial.arrays) - set(trial.written), jax.numpy.array)
    expected, result = trial.expected(), theirs.function(**theirs.copied().arguments)
    assert_alike(theirs.run(), expected)
    made = [each for each in jax.tree.leaves(result) if arrays_in(each)]
    assert all(isinstance(each, jax.Array) for each in made[("out" in trial.written) :])


def test_gradients_from_what_was_saved_of_jax_arrays(jax):
    def gradients(array):
        x, steps, weights = array(X), array(real(3, 4, 8)), [(array(real(8, 8) / 8),) * 2]
        _, normed = dk.batch_norm_training(x, activation="relu")
        y, _, _, stepped = dk.rnn(steps, weights, cell="tanh", lengths=array([3, 0, 1, 2]), training=True)
        pooled, indices = dk.max_pool(x, 2, return_indices=True)
        of_pool = dk.max_pool_backward(pooled, indices, x.shape, 2)
        return arrays_in([dk.batch_norm_backward(x * x, x, None, normed), dk.rnn_backward(y, stepped), of_pool])

    assert_alike(gradients(jax.numpy.array), gradients(np.array))


def test_a_jax_array_is_never_written(jax):
    x = jax.numpy.array(X)
    with pytest.raises(dk.InvalidArgument, match="out is an immutable"):
        dk.activate(x, "relu", out=x)
    with pytest.raises(dk.InvalidArgument, match="running_mean is an immutable"):
        dk.batch_norm_training(x, running_mean=jax.numpy.zeros(8))


def test_a_jax_array_without_values_is_refused(jax):
    x = jax.numpy.array(X)
    for transform in (jax.jit, jax.vmap, jax.grad):
        with pytest.raises(dk.InvalidArgument, match=r"x\b.*Tracer"):
            transform(lambda x: dk.softmax(x).sum())(x)
    x.delete()
    with pytest.raises(dk.InvalidArgument, match="deleted"):
        dk.softmax(x)


def test_a_call_waits_for_what_jax_has_queued(jax):
    x = jax.numpy.eye(512, dtype="float32")
    for _ in range(8):
        x = x @ x + x
        x = x / x[0, 0]
    assert_array_equal(dk.activate(x, "relu"), np.eye(512))


@needs_jax
def test_a_result_lies_on_the_jax_device_of_x():
    script = """
        import jax, dnnkit as dk
        devices = jax.devices("cpu")
        for dtype in ("float32", "bfloat16"):
            x = jax.numpy.ones((2, 3), dtype, device=devices[1])
            print(dk.softmax(x, algorithm="reference").device == devices[1])
        mesh = jax.sharding.Mesh(devices, "batch")
        try:
            dk.softmax(jax.device_put(x, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch"))))
        except dk.InvalidArgument:
            print("refused")
    """
    assert run(script, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu").split() == ["True", "True", "refused"]
