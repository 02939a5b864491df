"""Softmax that subtracts the maximum first, and the gradient of either kind, on a GPU."""

import functools

from dnnkit.ops import gpu_candidates
from dnnkit.ops.softmax.gpu import choices

variants = functools.partial(choices.variants, shifts=True)
why_not, candidates = gpu_candidates.why_not, functools.partial(gpu_candidates.candidates, variants)
