"""The worst error of the GPU kernels' elementary functions and activations, in ulp: python benchmarks/gpu_ulp.py

float32 takes every value whose result is a normal number, against PyTorch in float64. float64 takes a sample, against
mpmath. The 16-bit types take every value through `dk.activate`, so their figures include the last rounding.
"""

import math

import mpmath
import numpy as np
import torch
import triton
import triton.language as tl

import dnnkit as dk
from dnnkit.backends.gpu import elementwise, launch, maths
from dnnkit.backends.gpu.card import card_of
from dnnkit.core.arrays import describe

SAMPLES = 20_000  # in float64
CHUNK = 1 << 27  # of the values of float32

# Each in PyTorch, in mpmath, and with the largest magnitude worth sampling.
FUNCTIONS = {
    "exp": (torch.exp, mpmath.exp, 700),
    "expm1": (torch.expm1, mpmath.expm1, 700),
    "log": (torch.log, lambda x: mpmath.log(x) if x > 0 else 0, 1e300),
    "log1p": (torch.log1p, lambda x: mpmath.log1p(x) if x > -1 else 0, 1e300),
    "tanh": (torch.tanh, mpmath.tanh, 20),
    "normal_cdf": (lambda x: torch.erfc(-x / math.sqrt(2)) / 2, mpmath.ncdf, 37),
    "sigmoid": (torch.sigmoid, lambda x: 1 / (1 + mpmath.exp(-x)), 700),
    "softplus": (lambda x: torch.logaddexp(x, x.new_zeros(())), lambda x: mpmath.log1p(mpmath.exp(x)), 700),
}
ACTIVATIONS = "sigmoid", "tanh", "softplus", "elu", "gelu", "gelu_tanh", "silu", "mish"


@triton.jit
def _apply(tiles, NAME: tl.constexpr):
    x = tiles[0]
    if NAME == "exp":
        y = maths.exp(x)
    elif NAME == "expm1":
        y = maths.expm1(x)
    elif NAME == "log":
        y = maths.log(x)
    elif NAME == "log1p":
        y = maths.log1p(x)
    elif NAME == "tanh":
        y = maths.tanh(x)
    elif NAME == "normal_cdf":
        y = maths.normal_cdf(x)
    elif NAME == "sigmoid":
        y = maths.sigmoid(x)
    else:
        y = maths.softplus(x)
    return y


def on_card(name, x):
    spec, y = describe("x", x), torch.empty_like(x)
    card = card_of(spec.device)
    program = elementwise.program(card, elementwise.TILINGS[0], _apply, name, [spec], spec)
    launch.prepare(program, card, call=name, debug=False)([x.data_ptr(), y.data_ptr()])
    return y


def ulps(found, exact, rest=0.0):
    """The worst, where `exact + rest` is the true result. Those near an overflow or an underflow are left out."""
    limits = torch.finfo(found.dtype)
    counted = (exact.abs() > 128 * limits.tiny) & (exact.abs() < limits.max / 2)
    spacing = torch.exp2(torch.frexp(exact).exponent.double() - 1) * limits.eps
    errors = ((found.double() - exact - rest).abs() / spacing).nan_to_num(math.inf)
    return float(torch.where(counted, errors, 0).max())


def in_float32(name):
    def worst(first):
        x = torch.arange(first, first + CHUNK, device="cuda").int().view(torch.float32)
        x = x.nan_to_num(0, 0, 0)
        return ulps(on_card(name, x), FUNCTIONS[name][0](x.double()))

    return max(map(worst, range(-(2**31), 2**31, CHUNK)))


def in_float64(name):
    _, function, largest = FUNCTIONS[name]
    random = np.random.default_rng(0)
    spread = np.exp(random.uniform(math.log(1e-18), math.log(largest), SAMPLES // 2))
    x = np.concatenate([spread, random.uniform(0, 4, SAMPLES // 2)]) * random.choice([-1, 1], SAMPLES)
    with mpmath.workdps(30):
        exact = [function(mpmath.mpf(each)) for each in x]
        parts = torch.tensor([(float(each), float(each - float(each))) for each in exact], dtype=torch.float64)
    return ulps(on_card(name, torch.from_numpy(x).cuda()).cpu(), *parts.T)


def in_16_bits(name, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).nan_to_num(0, 0, 0)
    exact = torch.from_numpy(dk.Activation(name).reference(x.double().numpy()))
    return ulps(dk.activate(x.cuda(), name).cpu(), exact)


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, Triton {triton.__version__}\n\n{'':12}{'float32':>10}{'float64':>10}")
    for each in FUNCTIONS:
        print(f"{each:12}{in_float32(each):10.2f}{in_float64(each):10.2f}", flush=True)
    print(f"\n{'':12}{'float16':>10}{'bfloat16':>10}")
    for each in ACTIVATIONS:
        print(f"{each:12}{in_16_bits(each, torch.float16):10.3f}{in_16_bits(each, torch.bfloat16):10.3f}", flush=True)
