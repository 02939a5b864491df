"""cuDNN, through PyTorch, with each algorithm chosen by cuDNN's own timing."""

import torch

from dnnkit.core.errors import Unsupported
from dnnkit.profiler.peers.pytorch import CONVOLUTIONS, geometry, padded, prepare, unambiguous
from dnnkit.profiler.primitives.conv import ConvWorkload
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

VERSION = f"{torch.__version__} with cuDNN {torch.backends.cudnn.version()}"


def fused(workload: ConvWorkload, arrays: Arrays) -> Contender:
    problem, epilogue = workload.problem, workload.problem.epilogue
    if (epilogue.activation.name, epilogue.alpha, epilogue.beta) != ("relu", 1, 0):
        raise Unsupported("fuses only ReLU, without a blend")
    prepare(workload.device)
    (x, w), rest = _factors(workload, arrays), (arrays.get("bias"), *geometry(problem))
    if workload.residual:
        return Contender("fused", padded(problem, torch.cudnn_convolution_add_relu, x, w, arrays["residual"], 1, *rest))
    return Contender("fused", padded(problem, torch.cudnn_convolution_relu, x, w, *rest))


def bare(workload: ConvWorkload, arrays: Arrays) -> Contender:
    """The epilogue is let off, as if cuDNN could fuse any at no cost: its fused call is often the slower one."""
    prepare(workload.device)
    problem = workload.problem
    call = padded(problem, CONVOLUTIONS[len(problem.axes)], *_factors(workload, arrays), None, *geometry(problem))
    return Contender("bare", call, solves=workload.bare)


CONFIGURATIONS = {"conv": (fused, bare)}


def _factors(workload: ConvWorkload, arrays: Arrays) -> list[torch.Tensor]:
    return [unambiguous(arrays[name], workload.layout) for name in ("x", "w")]
