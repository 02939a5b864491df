"""The worst error of the CPU kernels' elementary functions and activations, in ulp: python benchmarks/cpu_ulp.py

float32 takes every 61st value, against PyTorch in float64. float64 takes a sample, against mpmath. Results near an
overflow or an underflow are left out.
"""

import math
from typing import NamedTuple

import mpmath
import numpy as np
import torch

import dnnkit as dk
from dnnkit.backends.cpu import elementwise, targets, vector_math
from dnnkit.backends.cpu.launch import Launch
from dnnkit.core import settings
from dnnkit.core.arrays import addresses, describe

SAMPLES = 20_000  # in float64


def root_two(x):
    return mpmath.sqrt(2) if isinstance(x, mpmath.mpf) else math.sqrt(2)


# Each as a function of a library and of x, with its lowest and highest argument.
FUNCTIONS = {
    "exp": (lambda m, x: m.exp(x), -700, 700),
    "exp in softmax": (lambda m, x: m.exp(x), -700, 0),
    "log": (lambda m, x: m.log(x), 1e-37, 1e300),
    "tanh": (lambda m, x: m.tanh(x), -20, 20),
    "erfc, to 3": (lambda m, x: m.erfc(x / root_two(x)) / 2, 0, 3),
    "sigmoid": (lambda m, x: 1 / (1 + m.exp(-x)), -700, 700),
    "softplus": (lambda m, x: m.log1p(m.exp(x)), -700, 700),
    "elu": (lambda m, x: m.expm1(x), -700, 0),
    "silu": (lambda m, x: x / (1 + m.exp(-x)), -80, 700),
    "mish": (lambda m, x: x * m.tanh(m.log1p(m.exp(x))), -80, 700),
    "gelu, from -3": (lambda m, x: x * m.erfc(-x / root_two(x)) / 2, -3, 700),
    "gelu": (lambda m, x: x * m.erfc(-x / root_two(x)) / 2, -12, 700),
}
INNER = {
    "exp": vector_math.exp,
    "exp in softmax": lambda b, x: vector_math.decay(b, x, quick=True),
    "log": vector_math.log,
    "erfc, to 3": lambda b, x: math.prod(vector_math.normal_tail(b, x)),
}


class Apply(NamedTuple):
    name: str

    def prepare(self, b, type):
        return lambda runs, span: INNER[self.name](b, runs[0].load(b, span))


def ours(name, x):
    if name not in INNER:
        return dk.activate(x, name.partition(",")[0])
    y, spec = np.empty_like(x), describe("x", x)
    Launch(elementwise.work(Apply(name), (spec, spec), {}), 2, 1, settings.current()).run(0, *addresses([x, y]))
    return y


def ulps(found, exact, rest=0.0):
    """The true result is `exact + rest`."""
    limits = np.finfo(found.dtype)
    counted = (np.abs(exact) > 128 * limits.tiny) & (np.abs(exact) < limits.max / 2)
    with np.errstate(all="ignore"):
        return (np.abs(found - exact - rest) / np.spacing(np.abs(exact).astype(found.dtype)))[counted].max()


def in_float32(name):
    function, low, high = FUNCTIONS[name]
    x = np.arange(0, 2**32, 61, np.uint32).view(np.float32)
    x = x[(x >= low) & (x <= min(high, 3e38))]
    return ulps(ours(name, x), function(torch, torch.from_numpy(x).double()).numpy())


def in_float64(name):
    (function, low, high), random = FUNCTIONS[name], np.random.default_rng(0)
    spread = np.exp(random.uniform(math.log(1e-18), math.log(max(-low, high)), SAMPLES // 2))
    x = np.concatenate([spread, random.uniform(0, 4, SAMPLES // 2)]) * random.choice([-1, 1], SAMPLES)
    x = x[(x >= low) & (x <= high)]
    with mpmath.workdps(30):
        exact = [function(mpmath, mpmath.mpf(each)) for each in x]
        return ulps(ours(name, x), *np.array([(float(each), float(each - float(each))) for each in exact]).T)


if __name__ == "__main__":
    print(f"{targets.current().name}\n\n{'':16}{'float32':>10}{'float64':>10}")
    for each in FUNCTIONS:
        print(f"{each:16}{in_float32(each):10.1f}{in_float64(each):10.1f}", flush=True)
