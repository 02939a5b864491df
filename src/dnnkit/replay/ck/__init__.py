"""Composable Kernel's ckProfiler, and its two examples of rearranging a tensor."""

from collections.abc import Sequence

from dnnkit.replay.ck import batch_norm, convolution, rearrangement
from dnnkit.replay.job import Job, Overrides, UnknownCommand

OPERATIONS = {
    **dict.fromkeys(batch_norm.ARGUMENTS, batch_norm.parse),
    rearrangement.OPERATION: rearrangement.parse,
    **dict.fromkeys(convolution.LAYOUTS, convolution.parse),
}


def parse(words: Sequence[str], text: str, overrides: Overrides) -> Job:
    if not words or words[0] not in OPERATIONS:
        raise UnknownCommand(
            f"ckProfiler's operation must be one of {', '.join(OPERATIONS)}; got {''.join(words[:1])!r}"
        )
    return OPERATIONS[words[0]](words[0], words[1:], text, overrides)
