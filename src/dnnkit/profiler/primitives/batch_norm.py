"""Batch norm as workloads: inference, and the two passes of training."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dnnkit.core.activation import Activation
from dnnkit.core.command_lines import changed, switched
from dnnkit.core.dtypes import FLOAT32, DType
from dnnkit.core.spec import CPU, ArraySpec, Device
from dnnkit.dispatch import data
from dnnkit.dispatch.verify import Expectation
from dnnkit.ops.batch_norm import api, reference, sampling
from dnnkit.ops.batch_norm.problem import (
    DEFAULT_EPS,
    DEFAULT_MOMENTUM,
    LIKE_X,
    BatchNormProblem,
    arithmetic_of,
    checked_eps,
)
from dnnkit.ops.batch_norm.saved import Record
from dnnkit.profiler.workload import Arrays, Workload


@dataclass(frozen=True, kw_only=True)
class BatchNormWorkload(Workload):
    """Large results are verified on whole channels: the first, the last, and some between."""

    primitive = api.BATCH_NORM
    compute_dtype = None

    input: tuple[int, ...]
    axes: tuple[int, ...] | None = None
    dtype: DType = FLOAT32
    layout: str = "channels_last"
    activation: Activation = field(default=Activation("identity"))
    residual: bool = False
    affine: bool = True  # whether it has a scale and a shift
    shift: bool | None = None  # if that differs from `affine`
    given: bool = False  # whether the statistics are
    eps: float = DEFAULT_EPS
    device: Device = CPU

    @cached_property
    def problem(self) -> BatchNormProblem:
        return self._parse(self._inputs, **self.options)

    @property
    def specs(self) -> dict[str, ArraySpec]:
        return self._inputs | {"out": self.problem.out}

    @property
    def options(self) -> dict[str, Any]:
        return {"axes": self.axes, "activation": self.activation}

    @property
    def parameters(self) -> dict[str, Any]:
        return {"eps": self.eps}

    @property
    def flags(self) -> list[str]:
        eps = changed([("eps", checked_eps(self.eps), DEFAULT_EPS)])
        return eps + switched([("shift", self._has_shift, self.affine)])

    @property
    def _has_shift(self) -> bool:
        return self.affine if self.shift is None else self.shift

    def draw(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        values = {name: data.typical(spec, random) for name, spec in self._inputs.items()}
        for name in values.keys() & {"scale", "variance", "running_variance"}:
            values[name][...] = 0.5 + np.abs(values[name])
        return values

    def expect(self, values: Arrays) -> Expectation:
        (index, of_channels), results = self._sample, self._sampled()._solve(self._gathered(values))
        others = {name: Expectation(of_channels, each) for name, each in results.items() if name not in LIKE_X}
        others |= {name: Expectation(index, results[name]) for name in results.keys() & {"dresidual"}}
        return Expectation(index, results[self.problem.out_role], others)

    def _solve(self, values: Arrays) -> dict[str, np.ndarray]:
        return {"y": reference.solve(self.problem, values, self.problem.parameters(eps=self.eps))["y"]}

    def _parse(self, specs: dict[str, ArraySpec], **options: Any) -> Any:
        return self.primitive.parse(**dict.fromkeys(self.primitive.arrays) | specs, **options)

    @property
    def _x(self) -> ArraySpec:
        return data.laid_out(self.input, self.layout, self.dtype, self.device)

    @cached_property
    def _reduced(self) -> tuple[int, ...]:
        problem: Any = api.STATISTICS.parse(x=replace(self._x, dtype=FLOAT32), out=None, axes=self.axes)
        return tuple(problem.axes)

    @property
    def _per_channel(self) -> ArraySpec:
        kept = tuple(size for d, size in enumerate(self.input) if d not in self._reduced)
        return data.laid_out(kept, "contiguous", arithmetic_of(self.dtype), self.device)

    @property
    def _inputs(self) -> dict[str, ArraySpec]:
        per_channel = ("scale",) * self.affine + ("shift",) * self._has_shift + ("mean", "variance") * self.given
        images = ("x",) + ("residual",) * self.residual
        return dict.fromkeys(images, self._x) | dict.fromkeys(per_channel, self._per_channel)

    @cached_property
    def _sample(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return sampling.some_channels(self.input, self._reduced, effort=1)

    def _sampled(self) -> Self:
        return replace(self, input=np.broadcast_to(False, self.input)[self._sample[0]].shape)

    def _gathered(self, values: Arrays) -> dict[str, np.ndarray]:
        return {name: each[self._sample[name not in LIKE_X]] for name, each in values.items()}


@dataclass(frozen=True, kw_only=True)
class TrainingWorkload(BatchNormWorkload):
    primitive = api.TRAINING

    running: bool = False  # whether it updates running statistics
    unbiased: bool = True  # whether the running variance is

    @property
    def options(self) -> dict[str, Any]:
        return super().options | {"unbiased": self.unbiased}

    @property
    def flags(self) -> list[str]:
        return super().flags + switched([("unbiased", self.unbiased, True)])

    @cached_property
    def problem(self) -> BatchNormProblem:
        problem: BatchNormProblem = self._parse(self._inputs, **self.options)
        problem.parameters()
        return problem

    @property
    def _inputs(self) -> dict[str, ArraySpec]:
        return super()._inputs | dict.fromkeys(api.TRAINING.updated * self.running, self._per_channel)

    def other_results(self, arguments: Arrays, returned: Any) -> dict[str, Any]:
        statistics = {name: getattr(returned[1], name) for name in ("mean", "variance", "inv_std")}
        return statistics | {name: arguments[name] for name in api.TRAINING.updated * self.running}

    def _solve(self, values: Arrays) -> dict[str, np.ndarray]:
        by_role = {f"given_{name}" if name in ("mean", "variance") else name: each for name, each in values.items()}
        return reference.solve(self.problem, by_role, self.problem.parameters(eps=self.eps, momentum=DEFAULT_MOMENTUM))


@dataclass(frozen=True, kw_only=True)
class BackwardWorkload(BatchNormWorkload):
    """Its arrays include those of the forward call, which each side makes for itself before the timing."""

    primitive = api.BACKWARD

    dy_dtype: DType | None = None
    recompute: bool = False  # whether the statistics come from x, and not from the forward call
    parameter_gradients: bool = True

    @property
    def forward(self) -> TrainingWorkload:
        return TrainingWorkload(**{each.name: getattr(self, each.name) for each in fields(BatchNormWorkload)})

    @cached_property
    def problem(self) -> BatchNormProblem:
        forward, record = self.forward.problem, None
        specs = {name: spec for name, spec in self._inputs.items() if name in api.BACKWARD.arrays}
        if not self.recompute:
            record = Record.of(forward)
            specs |= {f"saved.{role}": forward.operands[role] for role in forward.kept_roles if role != "scale"}
        return self._parse(specs, record=record, **self.options)

    @property
    def options(self) -> dict[str, Any]:
        return {"axes": self.axes, "parameter_gradients": self.parameter_gradients}

    @property
    def flags(self) -> list[str]:
        return super().flags + switched([("parameter-gradients", self.parameter_gradients, True)])

    @property
    def _inputs(self) -> dict[str, ArraySpec]:
        dy = data.laid_out(self.input, self.layout, self.dy_dtype or self.dtype, self.device)
        return {"dy": dy} | super()._inputs

    def arguments(self, arrays: Arrays) -> dict[str, Any]:
        forward = {name: array for name, array in arrays.items() if name not in ("dy", "out")}
        saved = None if self.recompute else api.batch_norm_training(**forward, **self.forward.options, eps=self.eps)[1]
        return {name: array for name, array in arrays.items() if name in api.BACKWARD.arrays} | {"saved": saved}

    def other_results(self, arguments: Arrays, returned: Any) -> dict[str, Any]:
        return {name: each for name, each in zip(("dscale", "dshift", "dresidual"), returned[1:]) if each is not None}

    def draw(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        """Beside a kink of the activation, rounding decides the slope. So among the samples, dy is 0 there."""
        values, margin = super().draw(random), 4 * max(self.dtype.tolerance, FLOAT32.tolerance)
        plain = replace(self._sampled().forward, activation=Activation("identity"))
        total = plain._solve(self._gathered(values))["y"]
        jump = np.abs(self.activation.slope(total + margin) - self.activation.slope(total - margin))
        values["dy"][self._sample[0]] *= jump <= 3 * margin
        return values

    def _solve(self, values: Arrays) -> dict[str, np.ndarray]:
        saved = self.forward._solve(values)
        inputs = {name: each for name, each in {**values, **saved}.items() if name in self.problem.operands}
        results = reference.solve(self.problem, inputs, self.problem.parameters(eps=self.eps))
        return {name: results[name] for name in ("dx", *self.problem.result_roles)}
