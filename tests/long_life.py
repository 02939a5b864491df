"""`python -m tests.long_life LIFE STEPS [DEVICE]` prints what the process holds after each quarter of the steps.

A short run lowers the bounds on plans and kernels, so that it reaches them.
"""

import functools
import gc
import json
import os
import sys

import numpy as np

import dnnkit as dk
from dnnkit.backends.cpu import code
from dnnkit.dispatch import primitive

SHORT = 10_000
MEMO = type(functools.cache(len))


def maker(device):
    if device == "cpu":
        return np.ones
    import torch

    return lambda shape, dtype: torch.ones(shape, dtype=getattr(torch, np.dtype(dtype).name), device=device)


def shapes(device):
    """Each step is a call on a shape of its own, with sizes that stay in one range."""
    ones = maker(device)
    plain, codes = ones((8, 8, 3, 3), "f4"), dk.pack(ones((8, 8, 3, 3), "i1"))
    w, matrix, cell = dk.pack(plain), dk.pack(ones((8, 8), "f4")), [(dk.pack(ones((8, 8), "f4")),) * 2]
    coding = {"x_zero_point": 0, "w_scale": 0.5, "y_scale": 1.0}
    calls = [
        lambda x: dk.conv(x, w, padding=1, activation="relu"),
        lambda x: dk.conv(x, plain, padding=1, out=ones(x.shape, "f4")),
        lambda x: dk.conv_backward_data(x, w, x.shape, padding=1),
        lambda x: dk.conv_backward_weights(x, x, w.shape, padding=1),
        lambda x: dk.quantized_conv(ones(x.shape, "u1"), codes, x_scale=1 / x.shape[2], **coding),
        lambda x: dk.batch_norm_backward(x, x, saved=dk.batch_norm_training(x, activation="relu")[1]),
        lambda x: dk.max_pool(x, 2),
        lambda x: dk.softmax(x),
        lambda x: dk.matmul(ones((x.shape[2], x.shape[3], 8), "f4"), matrix),
        lambda x: dk.rnn(ones((x.shape[2], x.shape[3], 8), "f4"), cell, cell="tanh"),
    ]
    return lambda step: calls[step % len(calls)](ones(_image(step), "f4"))


def _image(step):
    """Different for each of 101 * 103 steps, and again for the next so many."""
    return 1 + step // (101 * 103), 8, 16 + step * 37 % 101, 16 + step * 41 % 103


def calls(device):
    """Each step repeats a call, some with numbers or settings that are new."""
    ones = maker(device)
    x, w = ones((1, 8, 4, 4), "f4"), dk.pack(ones((8, 8, 3, 3), "f4"))
    plan, out = dk.plan(dk.conv, x, w), dk.conv(x, w)

    def configured(step):
        with dk.config(threads=1 + step // 10 % 3):
            dk.softmax(x)

    repeated = [
        *[lambda step: dk.conv(x, w), lambda step: dk.conv(x, w, out=out), lambda step: plan(x, w)] * 2,
        lambda step: dk.batch_norm_training(x, momentum=1 / (2 + step)),
        lambda step: dk.quantize(x, 1 / (1 + step), 0, "int8"),
        lambda step: dk.dropout(x, 0.5, seed=step),
        configured,
    ]
    return lambda step: repeated[step % len(repeated)](step)


def kernels(device):
    """Each step compiles, since the channels are part of a convolution's kernel."""

    def call(step):
        inputs, outputs = 1 + step * 7 % 47, 1 + step * 11 % 53
        dk.conv(np.ones((1, inputs, 2, 2), "f4"), np.ones((outputs, inputs, 1, 1), "f4"), algorithm="direct")

    return call


def models(device):
    """Each step gives a new shape to an accelerated model, in training or not, or to an ONNX model."""
    import torch

    import dnnkit.onnx
    import dnnkit.torch
    from tests.onnx_models.common import model_of

    layers = torch.nn.Conv2d(8, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU(), torch.nn.MaxPool2d(2)
    module = dnnkit.torch.accelerate(torch.nn.Sequential(*layers).to(device))
    graph = model_of("c = Conv(x, w) y = Relu(c)", "float[n, 8, h, v] x", "float[n, 8, a, b] y", w=(8, 8, 3, 3))
    prepared = dnnkit.onnx.prepare(graph, device.upper())

    def infer(shape):
        with torch.no_grad():
            module.eval()(torch.ones(shape, device=device))

    uses = [
        lambda shape: module.train()(torch.ones(shape, device=device)).sum().backward(),
        infer,
        lambda shape: prepared.run(np.ones(shape, "f4")),
    ]
    return lambda step: uses[step % len(uses)](_image(step))


def footprint(*, short):
    gc.collect()
    if short:  # These are bounded, but would take longer to fill.
        for each in gc.get_objects():
            if type(each) is MEMO and each.__module__.startswith("dnnkit") and each.cache_parameters()["maxsize"]:
                each.cache_clear()
    kinds = code.Code, getattr(sys.modules.get("dnnkit.backends.gpu.modules"), "Module", None)
    with open("/proc/self/statm") as sizes, open("/proc/self/maps") as mappings:
        return {
            "resident_bytes": int(sizes.read().split()[1]) * os.sysconf("SC_PAGESIZE"),
            "mappings": len(mappings.readlines()),
            "descriptors": len(os.listdir("/proc/self/fd")),
            "threads": len(os.listdir("/proc/self/task")),
            "python_blocks": sys.getallocatedblocks(),
            "kernels": sum(type(each) in kinds for each in gc.get_objects()),
        }


if __name__ == "__main__":
    life, steps, device = globals()[sys.argv[1]], int(sys.argv[2]), [*sys.argv, "cpu"][3]
    if short := steps < SHORT:
        primitive.MOST_PLANS = 2
        code.MOST_LOADED = 4 if life is kernels else code.MOST_LOADED
    take = life(device)
    for quarter in range(4):
        for step in range(quarter * steps // 4, (quarter + 1) * steps // 4):
            take(step)
        print(json.dumps(footprint(short=short)), flush=True)
