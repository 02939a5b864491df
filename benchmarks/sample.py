"""Print the distinct convolutions in some logs or batch files, at batch 1 and shuffled, for `dnnkit replay -`."""

import argparse
import random

from dnnkit.cli import replay_input
from dnnkit.cli.options import LayerOptions

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--count", type=int, help="only so many")
    parser.add_argument("--seed", type=int, default=5)
    options = parser.parse_args()
    tallies = replay_input.gather(options.files, None, "", LayerOptions(batch_size=1), replay_input.Complaints())
    lines = {layer.command_line() for tally in tallies for layer in tally.job.layers}
    convolutions = sorted(line for line in lines if line.startswith("conv "))
    for line in random.Random(options.seed).sample(convolutions, len(convolutions))[: options.count]:
        print("dnnkit profile", line)
