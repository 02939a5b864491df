"""The scales and zero points of an addition of codes, and their way to a kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dnnkit.dispatch.algorithm import OpenKernel, Run


class Coding(NamedTuple):
    """The checked parameters of one array."""

    scale: np.float32
    zero_point: int


def taking_codings(launch: Run, workspace_bytes: int) -> OpenKernel:
    """After the arrays' addresses, `launch` gets a word for each: the scale's bits, below those of the zero point."""

    def bind(codings: Sequence[Coding]) -> Run:
        words = [int(scale.view(np.uint32)) | zero_point % 2**32 << 32 for scale, zero_point in codings]
        return lambda arrays, at: launch(arrays, at + words)

    return OpenKernel(bind, workspace_bytes)
