"""Compile the kernels of matmul and of recurrent networks for a card that is not here, as cross_compile.py does."""

import sys
from unittest import mock

from dnnkit.backends.gpu import card as cards
from dnnkit.backends.gpu import launch
from dnnkit.core.dtypes import FLOAT16
from dnnkit.core.settings import Settings
from dnnkit.core.spec import ArraySpec, Device
from dnnkit.ops.matmul.gpu import gemv
from dnnkit.ops.matmul.problem import MatmulProblem
from dnnkit.ops.rnn import parsing
from dnnkit.ops.rnn.gpu import persistent, standard
from tests.gpu.cross_compile import CARDS, check_program


def spec(*shape):
    return ArraySpec.dense(shape, tuple(range(len(shape))), FLOAT16, Device("gpu"))


def problems():
    """With their algorithms."""
    yield gemv, MatmulProblem.parse(a=spec(2, 8192), b=spec(8192, 64))
    network = parsing.Network("lstm", 1, 1, False, False, True, ragged=True, drops=False, training=True)
    arrays = {"x": spec(9, 8, 64), "h0": None, "c0": None, **dict.fromkeys(parsing.weight_keys(0)[:2], spec(256, 64))}
    forward = parsing.forward(network=network, **arrays, out=None)
    gradients = {"dy": spec(9, 8, 64), "dh": None, "dc": None, "reserve": forward.reserve.spec}
    yield persistent, forward
    yield standard, parsing.backward(network=network, **gradients, **arrays, out=None)


def compile_instead(program, card, call):
    check_program(program, card)
    print(program.kernel.__name__, flush=True)


if __name__ == "__main__":
    with (
        mock.patch.object(cards, "_detect", lambda index: CARDS[sys.argv[1]]),
        mock.patch.object(launch, "_launcher", compile_instead),
        mock.patch("torch._C._cuda_getCurrentRawStream", create=True),
    ):
        for algorithm, problem in problems():
            if not algorithm.why_not(problem, Settings()):
                algorithm.candidates(problem, Settings())[0].build()
