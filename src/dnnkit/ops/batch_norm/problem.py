"""What a call of batch norm computes, without its data.

One problem serves all five functions. Each is some of three steps, which hand their results on through arrays:

    statistics  x, or given_mean and given_variance -> mean, mean_low, variance, inv_std, the running statistics
    sums        dy, x and the statistics -> dscale, dshift
    forward     x and the statistics -> y, mask;  or  backward  dy, x, the statistics and the sums -> dx, dresidual

An array is known by its role. `mean_low` is what rounding took from the mean, which matters when that is large.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from dnnkit.core import checks
from dnnkit.core.command_lines import activation_text, changed, layout_flag, listed
from dnnkit.core.dtypes import FLOAT32, DType
from dnnkit.core.epilogue import Epilogue
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.forking import cached_property
from dnnkit.core.integers import round_up
from dnnkit.core.spec import ArraySpec
from dnnkit.ops.batch_norm.walk import Walk

DEFAULT_EPS, DEFAULT_MOMENTUM = 1e-5, 0.1
LIKE_X = ("x", "residual", "y", "dy", "dx", "dresidual")
PER_ELEMENT = (*LIKE_X, "mask")  # the other roles have a value a channel


class Numbers(NamedTuple):
    """The checked parameters of a call."""

    eps: float
    population: int  # the elements of a channel, in every process together
    momentum: float
    correction: float  # from the biased variance to the running one


@dataclass(frozen=True, kw_only=True, eq=False)
class BatchNormProblem:
    function: str
    steps: tuple[str, ...]
    operands: Mapping[str, ArraySpec]  # by role
    slots: tuple[str, ...]  # the role of each of a kernel's addresses: arguments, out, results, and temporaries
    out_role: str
    result_roles: tuple[str, ...]
    temporaries: tuple[str, ...]  # the roles that live in the workspace
    axes: tuple[int, ...]
    epilogue: Epilogue
    mask_strides: tuple[int, ...] = ()  # in bits
    constant: bool = False  # whether the statistics do not depend on x
    unbiased: bool = True

    @property
    def x(self) -> ArraySpec:
        return self.operands["x"]

    @property
    def out(self) -> ArraySpec:
        return self.operands[self.out_role]

    @property
    def results(self) -> dict[str, ArraySpec]:
        return {role: self.operands[role] for role in self.result_roles}

    @property
    def arithmetic(self) -> DType:
        return arithmetic_of(self.x.dtype)

    @property
    def count(self) -> int:
        return math.prod(self.x.shape[axis] for axis in self.axes)

    @property
    def measures(self) -> bool:
        """Whether the statistics come from a pass over x."""
        return "statistics" in self.steps and "given_mean" not in self.operands

    @property
    def recomputes(self) -> bool:
        """Whether the activation's slope needs the forward pass again."""
        return "dy" in self.operands and "mask" not in self.operands and self.epilogue.activation.name != "identity"

    @cached_property
    def kept_roles(self) -> tuple[str, ...]:
        """What a forward call leaves for backward. Without a mask, an activation's slope needs the inputs too."""
        inputs = (
            () if self.mask_strides or self.epilogue.activation.name == "identity" else ("scale", "shift", "residual")
        )
        return (*self.result_roles, *(role for role in inputs if role in self.operands))

    @cached_property
    def walk(self) -> Walk:
        shape, order = self.x.shape, self.x.order
        if self.mask_strides:
            order = tuple(sorted(order, key=lambda d: -self.mask_strides[d]))
        return Walk.of(shape, self.axes, order, {role: self._strides(role) for role in self.operands})

    def _strides(self, role: str) -> tuple[int, ...]:
        """Along each dimension of x."""
        if role in PER_ELEMENT:
            return self.mask_strides if role == "mask" else self.operands[role].strides
        kept = iter(self.operands[role].strides)
        return tuple(0 if d in self.axes else next(kept) for d in range(len(self.x.shape)))

    @property
    def operations(self) -> int:
        a_step = {"statistics": 3 * self.measures, "sums": 5, "forward": 3, "backward": 6}
        return self.x.size * sum(a_step[step] for step in self.steps)

    @property
    def bytes_moved(self) -> int:
        return sum(spec.nbytes for role, spec in self.operands.items() if role not in self.temporaries)

    @property
    def reads(self) -> int:
        """The passes over x."""
        return self.measures + sum(step != "statistics" for step in self.steps)

    @property
    def bytes_read_again(self) -> int:
        """By the passes after the first. They cost little if a cache still holds them."""
        return max(self.reads - 1, 0) * sum(self.operands[role].nbytes for role in ("x", "dy") if role in self.operands)

    def temporary_offsets(self, alignment: int) -> list[int]:
        """Where each temporary starts when they lie one after another, and then where the last one ends."""
        return [0, *accumulate(round_up(self.operands[role].nbytes, alignment) for role in self.temporaries)]

    def parameters(self, *, eps: Any = 0.0, momentum: Any = 0.0, count: Any = None) -> Numbers:
        eps, momentum = checked_eps(eps), checks.between("momentum", momentum, 0, 1)
        if 0 < eps < 2.0**-149 and self.arithmetic == FLOAT32:
            raise InvalidArgument(f"eps is {eps}, which is 0 in float32")
        count = self.count if count is None else checks.integer("the count of statistics", count, self.count, 2**62)
        corrects = self.unbiased and "running_variance" in self.operands
        if corrects and count == 1:
            raise InvalidArgument(
                f"running_variance cannot be unbiased: x has shape {self.x.shape}, so each statistic comes from one"
                " element; pass unbiased=False"
            )
        return Numbers(eps, count, momentum, count / (count - 1) if corrects else 1.0)

    def command_line(self) -> str:
        """A half of a synchronised batch norm is given as the whole."""
        x, has = self.x, self.operands.__contains__
        name = self.function.removesuffix("_sums").replace("statistics", "training")
        dy_dtype = self.operands.get("dy", x).dtype
        flags = [
            ("input", listed(x.shape), None),
            ("axes", listed(self.axes), listed(default_axes(len(x.shape)))),
            ("dtype", x.dtype, FLOAT32),
            ("dy-dtype", dy_dtype, x.dtype),
            layout_flag(x),
            ("activation", activation_text(self.epilogue.activation), "identity"),
            ("device", str(x.device), "cpu"),
        ]
        switches = {
            "residual": has("residual") or has("dresidual"),
            "given": self.constant,
            "no-affine": not has("scale"),
            "running": has("running_mean") or has("running_variance"),
            "recompute": has("dy") and self.measures,
        }
        return " ".join([name, *changed(flags), *(f"--{switch}" for switch, on in switches.items() if on)])


def arithmetic_of(dtype: DType) -> DType:
    """Also the type of the statistics and of the parameters' gradients."""
    return FLOAT32 if dtype.is_integer else dtype.accumulator


def default_axes(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank))


def checked_eps(eps: Any) -> float:
    if not 0 <= (eps := checks.real("eps", eps)) < math.inf:
        raise InvalidArgument(f"eps must be finite and not negative, got {eps}")
    return eps
