"""What happens to a sum on its way out: out = alpha * activation(sum + bias + residual) + beta * out."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dnnkit.core import checks
from dnnkit.core.activation import Activation, as_activation
from dnnkit.core.dtypes import FLOAT32, FLOAT64, DType
from dnnkit.core.errors import InvalidArgument


@dataclass(frozen=True, slots=True)
class Epilogue:
    activation: Activation
    alpha: float
    beta: float  # 0 means that the old output is not read
    power_floor: float  # the power activation gives 0 for a base up to this

    @classmethod
    def parse(cls, activation: Any, blend: Any, dtype: DType, *, has_out: bool) -> Self:
        alpha, beta, arithmetic = 1.0, 0.0, FLOAT64 if dtype == FLOAT64 else FLOAT32
        if blend is not None:
            if not checks.is_sequence(blend) or len(blend) != 2:
                raise InvalidArgument(f"blend must be a pair (alpha, beta), got {blend!r}")
            alpha, beta = (checks.real("each value of blend", value) for value in blend)
            if max(abs(alpha), abs(beta)) > -arithmetic.lowest:
                raise InvalidArgument(f"blend must be finite in {arithmetic}, got {blend!r}")
            if beta != 0 and not has_out:
                raise InvalidArgument(f"blend={blend!r} reads the old output, so it needs out=")
        activation = as_activation(activation)
        factors = () if activation.name in ("clip", "clipped_relu") else activation.parameters  # not bounds
        if any(-arithmetic.lowest < abs(each) < math.inf for each in factors):
            raise InvalidArgument(f"activation {activation} has a parameter that is too large for {arithmetic}")
        return cls(activation, alpha, beta, 1e-4 if dtype.size == 2 else 1e-6)

    def reference(self, total: np.ndarray, old: np.ndarray | None) -> np.ndarray:
        """The definition, on float64. `total` holds the bias and the residual already."""
        return self.blend(self.activation.reference(total, power_floor=self.power_floor), old)

    def blend(self, result: np.ndarray, old: np.ndarray | None) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            scaled = self.alpha * result
            return scaled if self.beta == 0 or old is None else scaled + self.beta * old.astype(np.float64)
