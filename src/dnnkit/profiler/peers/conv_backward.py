"""PyTorch's operators for the gradients of convolution, and for its transpose. On a GPU they are cuDNN's."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from dnnkit.core.errors import Unsupported
from dnnkit.core.spec import channels_last_order
from dnnkit.dispatch.data import LAYOUTS
from dnnkit.profiler.peers import CONV_RELATIVES, Configuration, cudnn
from dnnkit.profiler.peers.pytorch import geometry, padded, pads_itself, prepare, shared, unambiguous
from dnnkit.profiler.primitives.conv_transpose import Transposed
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays

VERSION = cudnn.VERSION if torch.cuda.is_available() else str(torch.__version__)
LEEWAY = 50  # A weight gradient may sum millions of terms in one chain. It is still the time to beat.

_ONEDNN = int(torch._C._ConvBackend.Mkldnn)  # The next is its transposed form, which has no name in Python.


class _Operands:
    """The forward call's x and w and the gradient of its result, in one layout, and its geometry as ATen takes it."""

    def __init__(self, workload: Any, arrays: Arrays, layout: str) -> None:
        self.problem, self.transposed = workload.ordinary, isinstance(workload, Transposed)
        self.wanted = next((name for name in ("x", "w") if name not in arrays), None)
        named = {self.wanted or "out": arrays["out"], **arrays}  # of the array that is wanted, only the form is read
        self.x, self.w, self.dy = (_laid_out(shared(named.get(name)), layout) for name in ("x", "w", "dy"))
        self.stride, self.padding, self.dilation, self.groups = geometry(self.problem)
        self.output_padding = [0] * len(self.stride)
        if self.transposed:
            self.padding = [axis.before for axis in self.problem.axes]
            self.output_padding = [axis.before - axis.after for axis in self.problem.axes]
            if min(self.padding + self.output_padding) < 0:
                raise Unsupported("has no unequal or negative padding for a transposed convolution")

    @property
    def geometry(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, self.transposed, self.output_padding, self.groups

    @property
    def runs_on_onednn(self) -> bool:
        backend = torch._C._select_conv_backend(self._as_read(self.x), self.w, None, *self.geometry)
        return int(backend) == _ONEDNN + self.transposed

    def insist_on_onednn(self) -> None:
        """PyTorch keeps 1x1 windows from it on one thread, unless they have a dilation, which changes nothing else."""
        if not self.runs_on_onednn:
            self.dilation = [2 if axis.window == 1 else axis.dilation for axis in self.problem.axes]
        if not self.runs_on_onednn:
            raise Unsupported("PyTorch never gives oneDNN a layer of this size or type")

    def call(self) -> Callable[[], Any]:
        if self.wanted is None:
            return functools.partial(torch.ops.aten.convolution.default, self.x, self.w, None, *self.geometry)
        backward, mask = torch.ops.aten.convolution_backward.default, [self.wanted == "x", self.wanted == "w", False]
        leaf = self.x.detach().requires_grad_()
        read = self._as_read(leaf)
        gradients = functools.partial(backward, self.dy, read.detach(), self.w, None, *self.geometry, mask)
        if self.wanted == "x" and read is not leaf:
            return lambda: torch.autograd.grad(read, leaf, gradients()[0], retain_graph=True)[0]
        place = mask.index(True)
        return lambda: gradients()[place]

    def _as_read(self, x: Any) -> Any:
        """After any pass of padding, which the forward call has paid for."""
        return x if self.transposed or pads_itself(self.problem) else padded(self.problem, lambda x: x, x)()


def _laid_out(tensor: Any, layout: str) -> Any:
    if tensor is None or layout == "contiguous":
        return tensor if tensor is None else unambiguous(tensor.contiguous(), layout)
    order = channels_last_order(tensor.ndim)
    return tensor.permute(order).contiguous().movedim(-1, 1)


def _contender(workload: Any, arrays: Arrays, layout: str, library: str) -> Contender | None:
    """Any epilogue is let off."""
    if (workload.device.kind == "gpu") != (library == "cudnn"):
        return None
    prepare(workload.device)
    operands = _Operands(workload, arrays, layout)
    if library == "onednn":
        operands.insist_on_onednn()
    elif library == "native" and operands.runs_on_onednn:
        return None
    solves = replace(workload, blend=None) if operands.wanted else workload.bare
    return Contender(f"{library} {layout}", operands.call(), solves=solves, leeway=LEEWAY)


def _configuration(library: str, layout: str) -> Configuration:
    def configure(workload: Any, arrays: Arrays) -> Contender | None:
        return _contender(workload, arrays, layout, library)

    configure.__name__ = f"{library} {layout}"
    return configure


def _summed(workload: Any, arrays: Arrays) -> Contender:
    """As ATen finds the gradient of a bias, for every backend but oneDNN."""
    prepare(workload.device)
    dy = shared(arrays["dy"])
    return Contender("sum", functools.partial(dy.sum, (0, *range(2, dy.ndim))), solves=replace(workload, blend=None))


_CONVOLVING = [_configuration(library, layout) for library in ("cudnn", "onednn", "native") for layout in LAYOUTS]
CONFIGURATIONS = dict.fromkeys(CONV_RELATIVES, _CONVOLVING) | {"conv_backward_bias": [_summed]}
