"""Seeds that follow `torch.manual_seed`.

A kernel takes its seed from the host. So one is drawn into a CPU tensor, which a compiled graph fills anew on each
call, and which activation checkpointing draws again alike.
"""

import torch
from torch import Tensor

from dnnkit.core.errors import Unsupported


def draw_seed() -> Tensor:
    return torch.randint(2**63 - 1, (1,), device="cpu")


def read_seed(seed: int | None, drawn: Tensor | None, x: Tensor) -> int | None:
    if drawn is None:
        return seed
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Unsupported(
            "seed=None cannot be captured in a CUDA graph, whose every replay would drop the same elements;"
            " use PyTorch's dropout there, or pass a seed to repeat one mask"
        )
    return drawn.item()
