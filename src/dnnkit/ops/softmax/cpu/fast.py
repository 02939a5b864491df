"""Softmax on a CPU without the pass that finds the maximum."""

import functools

from dnnkit.ops.softmax.cpu import accurate

candidates = functools.partial(accurate.candidates, fast=True)
