"""Steps that one kernel takes: a convolution, a batch norm or both, then perhaps an addition, then an activation."""

import functools
import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dnnkit.core.errors import InvalidArgument, Unsupported
from dnnkit.torch import functional
from dnnkit.torch.functional.layouts import holds
from dnnkit.torch.fusion import folding, linking, records, tape
from dnnkit.torch.fusion.steps import Act, Add, Conv, Norm, Step, Whole, for_each_axis

# A fused convolution saves its result for backward, and later code may write to that unless PyTorch saves it too.
_SAVE_THEIR_RESULTS = ("relu", "sigmoid", "tanh")


class Chain(NamedTuple):
    x: Tensor
    dtype: torch.dtype  # of the result
    constant: bool  # whether the weights and the statistics outlive the call, so that packing them pays
    conv: Conv | None = None
    norm: Norm | None = None
    add: Add | None = None
    act: Act | None = None
    statistics: Tensor | None = None  # of x, if a link has measured them for the norm
    # A whole chain with `statistics` may wait to be the head of a link. The convolution's chain then has it as its
    # `head`, whose `x` stands in for the input. Whichever runs first leaves the head's result in its `done`.
    head: "Chain | None" = None
    done: list[Tensor] | None = None

    @property
    def steps(self) -> list[Step]:
        return [step for step in (self.conv, self.norm, self.add, self.act) if step]

    @property
    def inputs(self) -> list[Tensor]:
        source = (self.head.done or self.head.inputs) if self.head else [self.x]
        return [*source, *(each for step in self.steps for each in step.operands if each is not None)]

    @property
    def is_recorded(self) -> bool:
        return torch.is_grad_enabled() and any(each.requires_grad for each in self.inputs)

    def with_norm(self, norm: Norm, constant: bool) -> "Chain | None":
        chain = self._replace(norm=norm)
        folds = self.constant and constant and not (self.norm or self.add or norm.training or chain.is_recorded)
        return chain if folds else None

    def takes_residual(self) -> bool:
        return not (self.add or self.act) and not (self.conv and self.conv.transposed)

    def with_add(self, add: Add) -> "Chain | None":
        (other,), chain = add.operands, self._replace(add=add)
        if other.dtype != self.dtype or other.device != self.x.device or other.dim() != self.x.dim():
            return None
        if not all(map(holds, (a == b for a, b in zip(other.shape, self._shape())))):
            return None
        return None if self.conv and self.norm and chain.is_recorded else chain

    def with_activation(self, act: Act) -> "Chain | None":
        if self.act or (self.conv and act.activation.name not in _SAVE_THEIR_RESULTS and self.is_recorded):
            return None
        return self._replace(act=act, done=None if self.statistics is None else [])

    def run(self) -> Tensor:
        """What our primitive refuses goes to PyTorch, which either runs it or raises its own error."""
        if self.head:
            return self._replace(x=self.head.run(), head=None).run()
        if self.done is None:
            return self._run()
        if not self.done:
            self.done.append(self._run())
        return self.done[0]

    def measured(self, norm: Norm) -> tuple[Tensor, Tensor] | None:
        """A bare convolution's result and its statistics, by a link that also updates the norm's running ones."""
        conv, head = self.conv, self.head
        if not (conv and len(self.steps) == 1 and not conv.transposed and linking.pays(self.x)):
            return None
        batch, channels, *image = self._shape()
        if not (holds(channels % 8 == 0) and holds(math.prod(image, start=batch) > 1)):
            return None
        if head and (head.done or self.dtype != head.dtype or self.is_recorded != head.is_recorded):
            return self._replace(x=head.run(), head=None).measured(norm)
        options = conv.options | {"eps": norm.eps, "momentum": norm.momentum, "activation": head and head._activation}
        tensors = *(head._head_tensors if head else (self.x, *[None] * 4)), *conv.operands, *norm.operands[:2]
        try:
            with records.ours([conv]), records.ours(head.steps) if head else nullcontext():
                *y, z, statistics = tape.perform(functools.partial(linking.link, options), *tensors)
        except (InvalidArgument, Unsupported):
            return None
        if head and head.done is not None:
            head.done.extend(y)
        norm.owes_update = False
        return z, statistics

    def _run(self) -> Tensor:
        try:
            with records.ours(self.steps):
                return self._convolve(self.conv) if self.conv else self._normalize()
        except (InvalidArgument, Unsupported) as refusal:
            y = self.x
            for step in self.steps:
                y = in_pytorch(step, y, str(refusal))
            return y

    def _shape(self) -> list[Any]:
        if not self.conv:
            return list(self.x.shape)
        w, options, sizes = self.conv.operands[0], self.conv.options, self.x.shape[2:]
        if options["padding"] == "same":
            return [self.x.shape[0], w.shape[0], *sizes]
        geometry = (0 if options[name] == "valid" else options[name] for name in ("stride", "padding", "dilation"))
        per_axis = (for_each_axis(each, len(sizes)) for each in geometry)
        outputs = (
            (size + 2 * padding - dilation * (window - 1) - 1) // max(stride, 1) + 1
            for size, window, stride, padding, dilation in zip(sizes, w.shape[2:], *per_axis)
        )
        return [self.x.shape[0], w.shape[0], *outputs]

    @property
    def _activation(self) -> Any:
        return self.act.activation if self.act else None

    @property
    def _head_tensors(self) -> tuple[Any, ...]:
        assert self.norm
        return self.x, self.statistics, *self.norm.operands[2:], self.add.operands[0] if self.add else None

    @property
    def _epilogue(self) -> dict[str, Any]:
        activation = {"activation": self._activation}
        return activation | {"residual": self.add.operands[0]} if self.add else activation

    def _convolve(self, conv: Conv) -> Tensor:
        if self.constant and not self.is_recorded:
            return folding.convolve(self.x, conv, self.norm, self.dtype, **self._epilogue)
        return tape.perform(conv.ours, self.x, *conv.operands, **conv.options, **self._epilogue)

    def _normalize(self) -> Tensor:
        norm = self.norm
        assert norm
        if self.statistics is not None:
            link = functools.partial(linking.link, linking.NO_TAIL | {"activation": self._activation})
            return tape.perform(link, *self._head_tensors, *[None] * 4)[0]
        (mean, variance, scale, shift), options = norm.operands, self._epilogue
        options["eps"] = norm.eps
        if not norm.training:
            return tape.perform(functional.batch_norm, self.x, scale, shift, mean=mean, variance=variance, **options)
        if norm.owes_update:
            options |= {"running_mean": mean, "running_variance": variance, "momentum": norm.momentum}
        y = tape.perform(_batch_normalized, self.x, scale, shift, **options)
        norm.owes_update = False
        return y


def _batch_normalized(*tensors: Any, **options: Any) -> Tensor:
    return functional.batch_norm_training(*tensors, **options)[0]


def run_whole(step: Whole, x: Tensor) -> Tensor:
    try:
        with records.ours([step]):
            return tape.perform(step.ours, x)
    except (InvalidArgument, Unsupported) as refusal:
        return in_pytorch(step, x, str(refusal))


def in_pytorch(step: Step, x: Tensor, reason: str) -> Tensor:
    operands = step.operands
    if isinstance(step, Norm) and step.training:
        operands, step.owes_update = operands if step.owes_update else (None, None, *operands[2:]), False
    with records.declined(step.name, reason):
        return tape.perform(step.original, x, *operands)
