"""MIOpenDriver rnn."""

from typing import Any

from dnnkit.core import checks
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.integers import ceil_div
from dnnkit.ops.rnn.problem import GATES
from dnnkit.profiler.primitives.rnn import RnnBackwardWorkload, RnnWorkload
from dnnkit.profiler.workload import Layer
from dnnkit.replay.job import Job
from dnnkit.replay.miopen.command import Command

_FLAGS = (
    "m mode tanh, n batchsize 4, k seq_len 1, W in_h 32, H hid_h 32, l num_layer 1, r bidirection 0, b bias 0,"
    " p inputmode 0, q use_padding, a rnnalgo, c fwdtype 0, f datatype, U use_dropout 0, P dropout 0, L seed_low,"
    " M seed_high, o dump_output, C verification_cache"
)


def parse(command: Command) -> list[Job]:
    flags, overrides = command.flags(_FLAGS), command.overrides
    steps, directions = flags.integer("seq_len", 1), flags.directions("forward", "data", "weights")
    batches = flags.integers("batchsize", 0)[:steps]
    if batches != sorted(batches, reverse=True) or not batches[0]:
        raise InvalidArgument(f"--batchsize must start above 0 and never grow, got {flags['batchsize']}")
    batch = overrides.batch_size or batches[0]
    batches = [ceil_div(size * batch, batches[0]) for size in batches]
    fields: dict[str, Any] = {
        "cell": checks.one_of("--mode", flags["mode"], GATES),
        "input": (steps, batch, flags.integer("in_h", 1)),
        "hidden": flags.integer("hid_h", 1),
        "layers": flags.integer("num_layer", 1),
        "bidirectional": flags.switch("bidirection"),
        "biases": 2 * flags.switch("bias"),
        "skip_input": flags.switch("inputmode"),
        "states": True,
        "batches": tuple(batches) if batches[-1] < batch else (),
        "training": not flags.switch("fwdtype"),
        "pack": False,
        "dtype": command.dtype,
        "device": overrides.device,
    }
    if fields["training"] and flags.switch("use_dropout") and flags.real("dropout"):
        fields |= {"drops": True, "dropout": flags.real("dropout")}
    jobs = [flags.job(Layer("rnn", RnnWorkload(**fields)), "Forward RNN")] if "forward" in directions else []
    if fields["training"] and directions != ["forward"]:
        note = None if {"data", "weights"} <= {*directions} else "one call gives the gradients of data and of weights"
        jobs.append(flags.job(Layer("rnn.backward", RnnBackwardWorkload(**fields)), "Backward RNN", note))
    if not jobs:
        raise InvalidArgument(f"--fwdtype 1 is inference, which has no backward pass for --forw {flags['forw']}")
    return jobs
