"""ckProfiler's bnorm_fwd, bnorm_bwd and bnorm_infer."""

import getopt
from collections.abc import Sequence
from typing import Any

from dnnkit.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8
from dnnkit.core.errors import InvalidArgument
from dnnkit.profiler.primitives.batch_norm import BackwardWorkload, BatchNormWorkload, TrainingWorkload
from dnnkit.replay import building
from dnnkit.replay.ck import output
from dnnkit.replay.job import INTEGER_GRADIENTS, Dump, Job, Overrides, Refusal
from dnnkit.replay.words import chosen, integer, switch

EPS = 2.0**-23
ARGUMENTS = {
    "bnorm_fwd": ("dtype", "update_running", "save_stats", "init", "time"),
    "bnorm_bwd": ("dtype", "use_saved_stats", "init", "time"),
    "bnorm_infer": ("dtype", "init", "time"),
}
_OPTIONS = {"-D": "--inOutLengths", "-R": "--reduceDims", "-v": "--verify", "-o": "--dumpout"}
_DTYPES = {"0": FLOAT16, "1": FLOAT32, "3": INT8, "5": BFLOAT16, "6": FLOAT64}
_FILLS = {"0": None, "1": (1, 1), "2": (-5, 4), "3": None}


def parse(operation: str, words: Sequence[str], text: str, overrides: Overrides) -> Job:
    given = _arguments(operation, words)
    switches = {name: switch(name, word) for name, word in given.items() if name not in ("dtype", "init", "-D", "-R")}
    dtype, fill = chosen("dtype", given["dtype"], _DTYPES), chosen("init", given["init"], _FILLS)
    fields: dict[str, Any] = {
        "input": overrides.batched([integer("each length of -D", word, 1) for word in given["-D"].split(",")]),
        "axes": tuple(sorted(integer("each axis of -R", word) for word in given["-R"].split(","))),
        "dtype": dtype,
        "layout": "contiguous",
        "eps": EPS,
        "device": overrides.device,
    }
    workload: BatchNormWorkload
    if operation == "bnorm_infer":
        workload, inputs, results, per_channel = BatchNormWorkload(**fields, given=True), ["x"], {"y": "out"}, 2
    elif operation == "bnorm_fwd":
        workload, inputs = TrainingWorkload(**fields, running=switches["update_running"], unbiased=False), ["x"]
        results = {"y": "out"} | ({"mean": "mean", "invvar": "inv_std"} if switches["save_stats"] else {})
        per_channel = 4 * switches["update_running"] + 2 * switches["save_stats"]
    elif dtype == INT8:
        return Job((Refusal(operation, "batch_norm_backward", INTEGER_GRADIENTS, text),), output.refused)
    else:
        workload = BackwardWorkload(**fields, dy_dtype=dtype.accumulator, recompute=not switches["use_saved_stats"])
        inputs, results, per_channel = ["x", "dy"], {"dx": "out", "dscale": "dscale"}, 2 * switches["use_saved_stats"]

    specs, dumps = workload.specs, [Dump(name, name) for name in inputs]
    for stem, array in results.items():
        dumps += Dump(stem, array), Dump(f"{stem}_ref", array, "reference")
    moved = sum(specs[name].nbytes for name in (*inputs, "out")) + (2 + per_channel) * specs["scale"].nbytes
    narrow = [(name, dtype.name) for name in ("scale", "shift") if dtype != INT8]
    return Job(
        (building.arranged(operation, workload, narrow, fill),),
        output.BatchNormLines(moved),
        output.options(timed=switches["time"]),
        dumps=tuple(dumps) if switches["-o"] else (),
    )


def _arguments(operation: str, words: Sequence[str]) -> dict[str, str]:
    """By their names, or the short forms of options."""
    try:
        options, positional = getopt.gnu_getopt(list(words), "D:R:v:o:", [f"{name[2:]}=" for name in _OPTIONS.values()])
    except getopt.GetoptError as error:
        raise InvalidArgument(str(error)) from None
    shorts, names = {long: short for short, long in _OPTIONS.items()}, ARGUMENTS[operation]
    given = {"-v": "0", "-o": "0"} | {shorts.get(option, option): word for option, word in options}
    if missing := [f"{short} ({long})" for short, long in _OPTIONS.items() if short not in given]:
        raise InvalidArgument(f"{operation} needs {' and '.join(missing)}")
    if len(positional) != len(names):
        raise InvalidArgument(f"{operation} takes {len(names)} arguments ({', '.join(names)}), got {len(positional)}")
    return given | dict(zip(names, positional))
