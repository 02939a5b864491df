"""Compile the Hopper kernel with batch norm's sums: python -m tests.gpu.cross_compile_links sm_90 [every]"""

import sys
from dataclasses import replace

from dnnkit.ops.conv.gpu import hopper
from dnnkit.ops.conv.gpu.data_gradient.phases import phases_of
from dnnkit.ops.conv.gpu.layer import flattened
from tests.gpu.cross_compile import CARDS, check_program, problem
from tests.gpu.cross_compile_training import in_direction


def launches(card):
    """For each kind of layer, all its tiles."""
    for window in (1, 3):
        forward = problem((8, 256, 28, 28), (256, 256, window, window), "bfloat16")
        ((phase, _),) = phases_of(in_direction("data", forward))
        for each in (forward, replace(phase, residual=phase.out if window == 1 else None)):
            yield hopper.tallying(flattened(each), card)


if __name__ == "__main__":
    target = CARDS[sys.argv[1]]
    for number, tiles in enumerate(launches(target)):
        for launch in tiles if sys.argv[2:] else tiles[-1:] if number in (1, 2) else ():
            print(launch.name, flush=True)
            check_program(launch.program(), target)
