"""Steps that one kernel takes: a convolution, a batch norm or both, then perhaps an addition, then an activation."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dnnkit.core.errors import InvalidArgument, Unsupported
from dnnkit.torch import functional
from dnnkit.torch.functional.layouts import holds
from dnnkit.torch.fusion import folding, records, tape
from dnnkit.torch.fusion.steps import Act, Add, Conv, Norm, Step, Whole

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

    @property
    def steps(self) -> list[Step]:
        return [step for step in (self.conv, self.norm, self.add, self.act) if step]

    @property
    def inputs(self) -> list[Tensor]:
        return [self.x, *(each for step in self.steps for each in step.operands if each is not None)]

    @property
    def is_recorded(self) -> bool:
        return torch.is_grad_enabled() and any(each.requires_grad for each in self.inputs)

    def with_norm(self, norm: Norm, constant: bool) -> "Chain | None":
        chain = self._replace(norm=norm)
        folds = self.constant and constant and not (self.norm or self.add or norm.training or chain.is_recorded)
        return chain if folds else None

    def takes_residual(self) -> bool:
        return not self.add and not (self.conv and self.conv.transposed)

    def with_add(self, add: Add) -> "Chain | None":
        (other,), chain = add.operands, self._replace(add=add)
        if other.dtype != self.dtype or other.device != self.x.device or other.dim() != self.x.dim():
            return None
        if not all(map(holds, (a == b for a, b in zip(other.shape, self._shape())))):
            return None
        return None if self.conv and self.norm and chain.is_recorded else chain

    def with_activation(self, act: Act) -> "Chain | None":
        if self.conv and act.activation.name not in _SAVE_THEIR_RESULTS and self.is_recorded:
            return None
        return self._replace(act=act)

    def run(self) -> Tensor:
        """What our primitive refuses goes to PyTorch, which either runs it or raises its own error."""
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
        per_axis = (each if isinstance(each, tuple) else (each,) * len(sizes) for each in geometry)
        outputs = (
            (size + 2 * padding - dilation * (window - 1) - 1) // max(stride, 1) + 1
            for size, window, stride, padding, dilation in zip(sizes, w.shape[2:], *per_axis)
        )
        return [self.x.shape[0], w.shape[0], *outputs]

    @property
    def _epilogue(self) -> dict[str, Any]:
        activation = {"activation": self.act.activation if self.act else None}
        return activation | {"residual": self.add.operands[0]} if self.add else activation

    def _convolve(self, conv: Conv) -> Tensor:
        if self.constant and not self.is_recorded:
            return folding.convolve(self.x, conv, self.norm, self.dtype, **self._epilogue)
        function: Any = functional.conv_transpose if conv.transposed else functional.conv
        return tape.perform(function, self.x, *conv.operands, **conv.options, **self._epilogue)

    def _normalize(self) -> Tensor:
        norm = self.norm
        assert norm
        (mean, variance, scale, shift), options = norm.operands, self._epilogue
        options["eps"] = norm.eps
        if not norm.training:
            return tape.perform(functional.batch_norm, self.x, scale, shift, mean=mean, variance=variance, **options)
        tape.abandon()
        if norm.owes_update:
            options |= {"running_mean": mean, "running_variance": variance, "momentum": norm.momentum}
        y, _ = functional.batch_norm_training(self.x, scale, shift, **options)
        norm.owes_update = False
        return y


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
