"""Replayed convolutions beside cuDNN on the same tensors: python benchmarks/gpu_replay.py FILE...

`dnnkit replay --against torch` lets a gradient's peer have its faster layout for free, and checks against a reference
on the host, which takes seconds for a large layer. Here both sides get the line's layout, and each result is checked
against cuDNN's. Kernels compile side by side first. The order is random, so a run that is cut short is a fair sample.
"""

import argparse
import functools
import random
import statistics

import torch

import dnnkit as dk
from dnnkit.backends.gpu import launch
from dnnkit.backends.gpu.timing import device_seconds
from dnnkit.cli import replay_input
from dnnkit.cli.options import LayerOptions
from dnnkit.core.spec import Device
from dnnkit.profiler.benches import open_bench
from dnnkit.profiler.peers.pytorch import geometry, pads_itself, prepare, unambiguous

WANTED = {dk.conv: "dy", dk.conv_backward_data: "x", dk.conv_backward_weights: "w"}  # what `out` stands for


def convolutions(files):
    """The distinct ones that are a single call of cuDNN."""
    tallies = replay_input.gather(files, None, "", LayerOptions(device="cuda"), replay_input.Complaints())
    found = {}
    for layer in (layer for tally in tallies for layer in tally.job.layers):
        workload = layer.workload
        if workload.primitive.function in WANTED and pads_itself(workload.ordinary) and len(workload.specs) == 3:
            found[layer.command_line()] = layer
    return [found[line] for line in sorted(found)]


def planned(layer, bench):
    workload = layer.workload
    arrays = {name: bench.empty(spec) for name, spec in layer.arrangement.specs(workload.specs).items()}
    return arrays, dk.plan(workload.primitive.function, **arrays, **workload.options)


def cudnn_call(workload, arrays):
    wanted = WANTED[workload.primitive.function]
    x, w, dy = (unambiguous({**arrays, wanted: arrays["out"]}[name], workload.layout) for name in ("x", "w", "dy"))
    stride, padding, dilation, groups = geometry(workload.ordinary)
    options = None, stride, padding, dilation, False, [0] * len(stride), groups
    if wanted == "dy":
        return lambda: torch.ops.aten.convolution(x, w, *options)
    mask = [wanted == "x", wanted == "w", False]
    return lambda: torch.ops.aten.convolution_backward(dy, x, w, *options, mask)[wanted == "w"]


def difference(result, expected):
    return ((result.float() - expected.float()).norm() / expected.float().norm()).item()


def race(layer, bench):
    """cuDNN's time over ours."""
    arrays, plan = planned(layer, bench)
    for array in arrays.values():
        array.normal_(0, 0.25)
    ours, theirs = functools.partial(plan, **arrays), cudnn_call(layer.workload, arrays)
    result, tolerance = ours(), layer.workload.problem.out.dtype.tolerance
    if not difference(result, theirs()) < tolerance:  # cuDNN may be the one that is off.
        exact = cudnn_call(layer.workload, {name: array.double() for name, array in arrays.items()})()
        if not (error := difference(result, exact)) < tolerance:
            raise SystemExit(f"the result is off by {error:.1e}: {layer.command_line()}")
    rounds = [[device_seconds(call, cold=False) for call in (ours, theirs)] for _ in range(3)]
    own, peer = map(statistics.median, zip(*rounds))
    print(f"{peer / own:5.2f}x {own * 1e6:7.0f} us  {layer.command_line()}  [{plan.variant}]", flush=True)
    return peer / own


def main(options):
    layers, bench = convolutions(options.files), open_bench(Device("gpu"))
    random.Random(0).shuffle(layers)
    with launch.deferred():
        for layer in layers:
            planned(layer, bench)
    prepare(Device("gpu"))
    ratios = [race(layer, bench) for layer in layers]
    print(f"{len(ratios)} convolutions: mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    main(parser.parse_args())
