"""The module for batch norm over the batches of several ranks."""

from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

import dnnkit as dk
from dnnkit.core import checks
from dnnkit.core.arrays import describe
from dnnkit.core.dtypes import DTYPES
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.spec import check_type
from dnnkit.ops.batch_norm.problem import checked_eps
from dnnkit.torch.distributed.agreement import Facts, agree
from dnnkit.torch.distributed.normalize import Normalization, Normalize
from dnnkit.torch.distributed.ranks import HOST, Ranks
from dnnkit.torch.distributed.statistics import Statistics, row_of, row_width

TORCH_BATCH_NORMS = torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm

_MOST_DIMENSIONS = 5  # that the kernels take


class SyncBatchNorm(_BatchNorm):
    """`torch.nn.SyncBatchNorm` for the CPU too, giving `activation(batch_norm(x) + residual)` in one pass.

    As there, each rank gets its own part of the parameters' gradients, for DistributedDataParallel to average. It is
    no subclass of that class, which DistributedDataParallel refuses on the CPU.
    """

    _sums_parameter_gradients = False

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        activation: str | dk.Activation | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device=device, dtype=dtype)
        if not bias:
            self.bias = None
        self.process_group = process_group
        self.activation = dk.Activation(activation) if isinstance(activation, str) else activation

    @classmethod
    def convert_sync_batchnorm(cls, module: torch.nn.Module, process_group: Any = None) -> torch.nn.Module:
        """Turns every batch norm in `module` into this class, in place, so parameters and hooks stay."""
        norms = [(name, each) for name, each in module.named_modules() if isinstance(each, _BatchNorm)]
        for name, norm in norms:
            if not isinstance(norm, SyncBatchNorm) and (reason := _why_not_convertible(norm)):
                raise InvalidArgument(f"cannot convert {name or 'the module'} ({type(norm).__name__}): {reason}")
        for _, norm in norms:
            if not isinstance(norm, SyncBatchNorm):
                norm.__class__, norm.activation = cls, None
            norm.process_group = process_group
        return module

    def reset_parameters(self) -> None:
        """PyTorch 2.11's own expects a bias beside every weight."""
        self.reset_running_stats()
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                torch.nn.init.constant_(parameter, value)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.activation}" if self.activation else "")

    @torch.compiler.disable
    def forward(self, input: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        """`residual` is shaped like `input`, and is added before the activation."""
        ranks = Ranks(self.process_group)
        merged = self._merged_statistics(ranks, input, residual)
        x, residual = _operands(input, residual)
        options = {"eps": self.eps, "activation": self.activation}
        tracks = self.training and self.track_running_stats and self.running_mean is not None
        if not self._measures:
            options |= {"mean": self.running_mean, "variance": self.running_var}
        elif not merged and x.numel() == x.shape[1]:
            raise InvalidArgument(f"expected more than 1 value per channel when training, got shape {tuple(x.shape)}")
        if tracks:
            self.num_batches_tracked.add_(1)
            momentum = self.num_batches_tracked.double().reciprocal() if self.momentum is None else self.momentum
            running = self.running_mean, self.running_var
            if merged:
                merged.update(*running, momentum)
            else:
                options |= {"running_mean": running[0], "running_variance": running[1], "momentum": float(momentum)}

        if merged or tracks or torch.is_grad_enabled():
            how = Normalization(
                name=type(self).__name__,
                ranks=ranks,
                options=options,
                merged=merged,
                sums_parameter_gradients=self._sums_parameter_gradients,
            )
            y = Normalize.apply(how, x, self.weight, self.bias, residual)
        else:
            y = dk.batch_norm(x, self.weight, self.bias, residual=residual, **options)
        return y if input.dim() <= _MOST_DIMENSIONS else y.unflatten(2, input.shape[2:])

    @property
    def _measures(self) -> bool:
        """Whether it normalises by the batch's own statistics."""
        return self.training or self.running_mean is None

    def _merged_statistics(self, ranks: Ranks, x: Any, residual: Any) -> Statistics | None:
        """Checks the arguments. Gives None if this rank needs no other."""
        if not self.training or ranks.alone:
            self._checked_facts(x, residual)
            return None
        if ranks.carrier(x.device if isinstance(x, torch.Tensor) else HOST) != HOST:
            self._checked_facts(x, residual)  # Comparing them would make the host wait for the card.
            return self._gathered_statistics(ranks, x, residual)
        rows = agree(
            ranks,
            type(self).__name__,
            lambda: (self._checked_facts(x, residual), row_of(_operands(x, residual)[0])),
            row_width(self.num_features),
        )
        return Statistics.merged(rows.to(x.device))

    def _gathered_statistics(self, ranks: Ranks, x: torch.Tensor, residual: torch.Tensor | None) -> Statistics:
        return Statistics.merged(ranks.gather(row_of(_operands(x, residual)[0])))

    def _checked_facts(self, x: Any, residual: Any) -> Facts:
        """Refuses wrong arguments before any collective, and gives what all ranks must have in common."""
        optional = {"residual": residual, "weight": self.weight, "bias": self.bias, "running_mean": self.running_mean}
        tensors = {"the input": x} | {name: each for name, each in optional.items() if each is not None}
        for name, tensor in tensors.items():
            if not isinstance(tensor, torch.Tensor):
                raise InvalidArgument(f"{name} must be a tensor, got {type(tensor).__name__}")
            if tensor.device != x.device:
                raise InvalidArgument(f"{name} is on {tensor.device}, but the input is on {x.device}")
        check_type("the input", describe("the input", x.detach()), DTYPES.values())
        if x.dim() < 2 or x.shape[1] != self.num_features or not self.num_features:
            raise InvalidArgument(
                f"the input must have dimensions N, C, ... with {self.num_features} channels, and at least one;"
                f" got shape {tuple(x.shape)}"
            )
        if residual is not None and residual.shape != x.shape:
            raise InvalidArgument(
                f"residual must have the input's shape, {tuple(x.shape)}; got {tuple(residual.shape)}"
            )
        return {
            "the type of the input": x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype),
            "eps": checked_eps(self.eps),
            "momentum": None if self.momentum is None else checks.between("momentum", self.momentum, 0, 1),
            "activation": self.activation,
            "whether a gradient is needed": torch.is_grad_enabled() and any(t.requires_grad for t in tensors.values()),
        }


def _operands(x: torch.Tensor, residual: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor | None]:
    """As the kernels take them. Under autocast their types may differ, and the sum then has the wider one."""
    if residual is not None:
        dtype = torch.promote_types(x.dtype, residual.dtype)
        x, residual = x.to(dtype), residual.to(dtype)
    if x.dim() > _MOST_DIMENSIONS:
        return x.flatten(2), None if residual is None else residual.flatten(2)
    return x, residual


def _why_not_convertible(norm: torch.nn.Module) -> str | None:
    if isinstance(norm, LazyModuleMixin):
        return "it is lazy, so run it once first"
    if is_parametrized(norm):
        return "its parametrization would be lost"
    if "forward" in vars(norm) or all(type(norm).forward is not each.forward for each in TORCH_BATCH_NORMS):
        return "its own forward would be lost"
    return None
