"""What batch norm's forward pass leaves for the backward one."""

import functools
from dataclasses import dataclass
from typing import Any, Self

from dnnkit.core import checks
from dnnkit.core.activation import Activation
from dnnkit.core.errors import InvalidArgument
from dnnkit.dispatch.composite import Outcome
from dnnkit.dispatch.primitive import hashable
from dnnkit.ops.batch_norm.problem import DEFAULT_EPS, BatchNormProblem, checked_eps


@dataclass(frozen=True, slots=True)
class Record:
    """All that is not an array or a run-time number, and so keys the backward pass's plan."""

    axes: Any
    constant: bool
    shape: tuple[int, ...] | None = None
    activation: Activation | None = None
    mask_strides: tuple[int, ...] = ()
    scaled: bool = False
    residual: bool = False
    merged: bool = False  # whether the statistics came from statistics=
    overwritten: str | None = None  # an input that backward needs, and that `out` replaced

    @classmethod
    def of(cls, forward: BatchNormProblem, overwritten: str | None = None) -> Self:
        return cls(
            axes=forward.axes,
            constant=forward.constant,
            shape=forward.x.shape,
            activation=forward.epilogue.activation,
            mask_strides=forward.mask_strides,
            scaled="scale" in forward.operands,
            residual="residual" in forward.operands,
            merged="given_mean" in forward.operands and not forward.constant,
            overwritten=overwritten if overwritten in ("x", *forward.kept_roles) else None,
        )


_record_of = functools.lru_cache(maxsize=256)(Record.of)


class BatchNormSaved:
    """The statistics for `dk.batch_norm_backward`. Training gives one; build your own for statistics from elsewhere.

    It needs `variance`, which is biased, or `inv_std`, which is 1 / sqrt(variance + eps) and is used if both are given.
    With `constant_statistics`, they do not count as functions of x. Each argument is an attribute too.
    """

    def __init__(
        self,
        mean: Any,
        variance: Any = None,
        *,
        inv_std: Any = None,
        axes: Any = None,
        eps: float = DEFAULT_EPS,
        constant_statistics: bool = False,
    ) -> None:
        if mean is None or (variance is None and inv_std is None):
            raise InvalidArgument("BatchNormSaved needs a mean, and with it a variance or an inv_std")
        for axis in () if axes is None else axes if checks.is_sequence(axes) else [axes]:
            checks.integer("each of axes", axis, -5, 4)
        self.eps = checked_eps(eps)
        self._record = Record(hashable(axes), checks.flag("constant_statistics", constant_statistics))
        self._arrays = {"saved.mean": mean, "saved.variance": variance, "saved.inv_std": inv_std}
        self._count = None

    @classmethod
    def _after(cls, outcome: Outcome, flat: dict[str, Any]) -> Self:
        """`flat` has the arguments of the forward call."""
        self, known = cls.__new__(cls), flat | outcome.results
        self._arrays = {f"saved.{role}": known[role] for role in outcome.problem.kept_roles}
        self._record = _record_of(outcome.problem, outcome.overwritten)
        self.eps, self._count = float(flat["eps"]), flat.get("count")
        return self

    @classmethod
    def _restored(cls, arrays: dict[str, Any], record: Record, eps: float) -> Self:
        """From the parts that `flattened` gives, for a framework that must hold the arrays itself."""
        self = cls.__new__(cls)
        self._arrays, self._record, self.eps, self._count = arrays, record, eps, None
        return self

    @property
    def mean(self) -> Any:
        return self._arrays["saved.mean"]

    @property
    def variance(self) -> Any:
        """Biased."""
        variance = self._arrays["saved.variance"]
        return self.inv_std**-2 - self.eps if variance is None else variance

    @property
    def inv_std(self) -> Any:
        inv_std = self._arrays["saved.inv_std"]
        return (self.variance + self.eps) ** -0.5 if inv_std is None else inv_std

    @property
    def mask(self) -> Any:
        """For the ReLU family, bytes with a bit for each element, in an order of their own. Otherwise None."""
        return self._arrays.get("saved.mask")

    @property
    def axes(self) -> Any:
        return self._record.axes

    @property
    def constant_statistics(self) -> bool:
        return self._record.constant

    def __repr__(self) -> str:
        return f"<dnnkit.BatchNormSaved axes={self.axes} eps={self.eps}>"


def flattened(saved: Any) -> dict[str, Any]:
    """As arguments of the backward primitives."""
    if not isinstance(saved, BatchNormSaved):
        raise InvalidArgument(f"saved must be a dk.BatchNormSaved, got {type(saved).__name__}")
    return saved._arrays | {"record": saved._record, "eps": saved.eps, "count": saved._count}
