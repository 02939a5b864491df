"""MIOpenDriver bnorm."""

import math
from typing import Any

from dnnkit.core.errors import InvalidArgument
from dnnkit.profiler.primitives.batch_norm import BackwardWorkload, BatchNormWorkload, TrainingWorkload
from dnnkit.replay import building
from dnnkit.replay.job import Job
from dnnkit.replay.miopen.command import SHAPE, Command, layout
from dnnkit.replay.miopen.layers import activation_of

EPS = 1e-3

_LATER_FLAGS = "I inverse_variance, f activ_mode 0, x activ_alpha 1, y activ_beta 1, z activ_gamma 1"
_FLAGS = (
    f"{SHAPE}, n batchsize 32, D in_d 0, L layout, m mode 0, b back 0, s save 0, r run 0, A alpha 1, B beta 0,"
    f" P printconv, {_LATER_FLAGS}"
)


def parse(command: Command) -> list[Job]:
    flags = command.flags(_FLAGS)
    if (flags.real("alpha"), flags.real("beta")) != (1, 0):
        raise InvalidArgument("--alpha must be 1 and --beta 0, as MIOpen's batch norm demands")
    shape = flags.shape("dhw" if flags.integer("in_d") else "hw")
    order = layout("--layout", flags["layout"], len(shape)) if flags["layout"] else "contiguous"
    axes = (0, *range(2, len(shape))) if flags.switch("mode") else (0,)
    fields: dict[str, Any] = {
        "input": shape,
        "axes": axes,
        "dtype": command.dtype,
        "layout": building.nearest_named(order),
        "activation": activation_of(flags, "activ_"),
        "eps": EPS,
        "device": command.overrides.device,
    }
    # Logs swap --save and --run. Only in training could the two be told apart, and there only the prefix shows a log.
    saves, runs = flags.switch("save"), flags.switch("run")
    swapped = command.logged and not flags.given.keys() & {"inverse_variance", "activ_mode"}
    forward, workload = flags.integer("forw", 0, 2), BatchNormWorkload(**fields, given=saves or runs)
    if forward == 0 and flags.switch("back"):
        workload = BackwardWorkload(**fields, recompute=not (saves or runs) and not flags.integer("activ_mode"))
        name, label = "bnorm.backward", "Backward Batch Normalization"
    elif forward == 2:
        name, label = "bnorm.inference", "Forward Batch Normalization"
    else:
        unbiased = math.prod(shape[axis] for axis in axes) > 1
        workload = TrainingWorkload(**fields, running=saves if swapped else runs, unbiased=unbiased)
        name, label = "bnorm.training", "Forward Batch Normalization"
    return [flags.job(building.arranged(name, workload, [(array, order) for array in ("x", "dy", "out")]), label)]
