"""Libraries that share a process with dnnkit. Each function loads one, and gives a call that checks its own result."""

import ctypes
import os
import signal
import sys

import numpy as np

SIDE = 256


def dnnkit():
    import dnnkit as dk

    x, w = dk.channels_last(np.ones((1, 64, 56, 56), np.float32)), dk.pack(np.ones((64, 64, 3, 3), np.float32))
    return lambda: _check(dk.conv(x, w, algorithm="direct"), 576)


def torch():
    import torch

    a = torch.ones(SIDE, SIDE)
    return lambda: _check((a @ a).relu_().numpy(), SIDE)


def numba():
    import numba

    @numba.njit(parallel=True)
    def roots(values):
        sums = np.empty(len(values))
        for row in numba.prange(len(values)):
            sums[row] = np.sqrt(values[row]).sum()
        return sums

    a = np.full((4 * SIDE, SIDE), 4.0)
    return lambda: _check(roots(a), 2 * SIDE)


def onnxruntime():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx.parser
    import onnxruntime

    matrix = f"float[{SIDE}, {SIDE}]"
    text = f'<ir_version: 10, opset_import: ["": 21]> g ({matrix} a) => ({matrix} y) {{ y = MatMul(a, a) }}'
    session = onnxruntime.InferenceSession(
        onnx.parser.parse_model(text).SerializeToString(), providers=["CPUExecutionProvider"]
    )
    a = np.ones((SIDE, SIDE), np.float32)
    return lambda: _check(session.run(None, {"a": a})[0], SIDE)


def _check(result, value):
    assert result.flat[0] == result.flat[-1] == value


def shared_state():
    """What a library could change for everyone in the process."""
    libc, environment = ctypes.CDLL(None), (ctypes.c_uint16 * 32)()
    libc.fegetenv(environment)
    state = {
        # The control words of x87 and SSE, or of Arm, without the flags that any arithmetic raises.
        "floats": (environment[0], environment[14] >> 6) if os.uname().machine == "x86_64" else environment[:2],
        "numpy": np.geterr(),
        "handlers": [_handler(libc, number) for number in sorted(signal.valid_signals())],
        "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "affinity": os.sched_getaffinity(0),
        "environment": dict(os.environ),
    }
    if loaded := sys.modules.get("torch"):
        state["torch"] = loaded.get_num_threads(), loaded.get_num_interop_threads(), loaded.get_rng_state().tolist()
    if loaded := sys.modules.get("numba"):
        state["numba"] = loaded.get_num_threads(), _numbas_code()
    return state


def _handler(libc, number):
    """As the system knows it, since Python sees only its own."""
    action = (ctypes.c_size_t * 32)()
    libc.sigaction(number, None, action)
    return action[0]


def _numbas_code():
    """The instructions of a newly compiled loop, which LLVM's options would change."""
    import numba

    @numba.njit("f4(f4[::1])", fastmath=True)
    def squares(values):
        return (values * values).sum()

    lines = squares.inspect_asm(squares.signatures[0]).splitlines()
    return [line.split()[0] for line in lines if line.startswith("\t") and not line.startswith("\t.")]
