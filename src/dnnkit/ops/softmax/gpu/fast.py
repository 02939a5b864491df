"""Softmax that subtracts no maximum, on a GPU."""

import functools

from dnnkit.ops import gpu_candidates
from dnnkit.ops.softmax.gpu import choices

variants = functools.partial(choices.variants, shifts=False)
why_not, candidates = gpu_candidates.why_not, functools.partial(gpu_candidates.candidates, variants)
