"""Checking the arguments of each function, and turning them into a problem."""

from typing import Any

from dnnkit.core import checks
from dnnkit.core.dtypes import DTYPES, FLOAT32, INT8, UINT8, DType
from dnnkit.core.epilogue import Epilogue
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.spec import ArraySpec, check_type, required
from dnnkit.ops.batch_norm.problem import LIKE_X, PER_ELEMENT, BatchNormProblem, arithmetic_of, default_axes
from dnnkit.ops.batch_norm.saved import Record
from dnnkit.ops.batch_norm.walk import mask_bytes, mask_strides

STATISTICS = ("mean", "mean_low", "variance", "inv_std")
SUMS = ("dscale", "dshift")


class _Draft:
    """A problem while its arguments are checked."""

    def __init__(self, arguments: dict[str, Any], roles: dict[str, str], axes: Any, activation: Any = None) -> None:
        """`arguments` are the arrays, in the order of their slots. `roles` has those not known by their last word."""
        self.x = x = required("x", arguments["x"])
        if not 2 <= len(x.shape) <= 5:
            raise InvalidArgument(f"x must have 2 to 5 dimensions, got shape {x.shape}")
        self.axes, self.arithmetic = _axes(axes, len(x.shape)), arithmetic_of(x.dtype)
        self.kept = tuple(size for d, size in enumerate(x.shape) if d not in self.axes)
        self.epilogue = Epilogue.parse(activation, None, x.dtype, has_out=False)
        self.out_role, self.slots = roles["out"], []
        self.operands: dict[str, ArraySpec] = {}
        self.made: dict[bool, list[str]] = {True: [], False: []}  # by whether the caller gets them
        for name, spec in arguments.items():
            role = roles.get(name, name.rpartition(".")[2])
            self.slots.append(role if spec or name == "out" else "")
            if spec:
                self._check(name, role, spec)
                self.operands[role] = spec

    def _check(self, name: str, role: str, spec: ArraySpec) -> None:
        if spec.packed:
            raise InvalidArgument(f"{name} comes from dk.pack, which is for the weights of a layer")
        if role in LIKE_X and spec.shape != self.x.shape:
            raise InvalidArgument(f"{name} must have the shape of x, {self.x.shape}; got {spec.shape}")
        if role == "residual" and spec.dtype != self.x.dtype:
            raise InvalidArgument(f"{name} has type {spec.dtype}, but x has type {self.x.dtype}")
        if role not in PER_ELEMENT:
            check_type(name, spec, DTYPES.values())
            if spec.shape != self.kept:
                raise InvalidArgument(
                    f"{name} must have shape {self.kept}, which is that of x, {self.x.shape}, without axes {self.axes};"
                    f" got {spec.shape}"
                )

    def like(self, order: tuple[int, ...], dtype: DType) -> ArraySpec:
        return ArraySpec.dense(self.x.shape, order, dtype, self.x.device)

    @property
    def per_channel(self) -> ArraySpec:
        return ArraySpec.dense(self.kept, tuple(range(len(self.kept))), self.arithmetic, self.x.device)

    def set_out(self, default: ArraySpec) -> None:
        if (out := self.operands.setdefault(self.out_role, default)).dtype != default.dtype:
            raise InvalidArgument(f"out has type {out.dtype}, but the result has type {default.dtype}")

    def make(self, *roles: str, returned: bool, spec: ArraySpec | None = None) -> None:
        self.made[returned] += roles
        self.operands |= dict.fromkeys(roles, spec or self.per_channel)

    def problem(self, function: str, steps: tuple[str, ...], **fields: Any) -> BatchNormProblem:
        return BatchNormProblem(
            function=function,
            steps=steps,
            operands=dict(self.operands),
            slots=(*self.slots, *self.made[True], *self.made[False]),
            out_role=self.out_role,
            result_roles=tuple(self.made[True]),
            temporaries=tuple(self.made[False]),
            axes=self.axes,
            epilogue=self.epilogue,
            **fields,
        )


def inference(*, axes: Any, activation: Any, **arrays: Any) -> BatchNormProblem:
    given = _both(arrays, "mean", "variance")
    if not given and arrays["x"] and arrays["x"].dtype == INT8:
        raise InvalidArgument("x has type int8, which needs mean and variance")
    check_type("x", arrays["x"], (*DTYPES.values(), INT8))
    draft = _Draft(arrays, {"out": "y"}, axes, activation)
    draft.set_out(draft.like(draft.x.order, draft.x.dtype))
    if not given:
        draft.make("mean", "mean_low", "inv_std", returned=False)
    return draft.problem("batch_norm", ("forward",) if given else ("statistics", "forward"), constant=given)


def training(*, axes: Any, unbiased: Any, activation: Any, **arrays: Any) -> BatchNormProblem:
    check_type("x", arrays["x"], DTYPES.values())
    given, merged = _both(arrays, "mean", "variance"), _both(arrays, "statistics[0]", "statistics[1]")
    for name, clashes in {"statistics": merged, **{n: arrays[n] for n in ("running_mean", "running_variance")}}.items():
        if given and clashes:
            raise InvalidArgument(f"{name} cannot go with mean and variance, which are constants")
    roles = {"out": "y"} | dict.fromkeys(("mean", "statistics[0]"), "given_mean")
    draft = _Draft(arrays, roles | dict.fromkeys(("variance", "statistics[1]"), "given_variance"), axes, activation)
    x = draft.x
    draft.set_out(draft.like(x.order, x.dtype))
    draft.make(*STATISTICS, returned=True)
    fields = {"constant": given, "unbiased": checks.flag("unbiased", unbiased)}
    problem = draft.problem("batch_norm_training", ("statistics", "forward"), **fields)
    if not draft.epilogue.activation.window:
        return problem
    strides = mask_strides(x.shape, draft.axes, x.order, problem.walk)
    draft.make("mask", returned=True, spec=ArraySpec.dense((mask_bytes(x.shape, strides),), (0,), UINT8, x.device))
    return draft.problem(problem.function, problem.steps, **fields, mask_strides=strides)


def statistics(*, axes: Any, **arrays: Any) -> BatchNormProblem:
    check_type("x", arrays["x"], DTYPES.values())
    draft = _Draft(arrays, {"out": "mean"}, axes)
    draft.set_out(draft.per_channel)
    draft.make("variance", returned=True)
    return draft.problem("batch_norm_statistics", ("statistics",))


def backward(*, axes: Any, record: Record | None, parameter_gradients: Any, **arrays: Any) -> BatchNormProblem:
    draft = _gradients(arrays, {"out": "dx", "sums[0]": "dscale", "sums[1]": "dshift"}, axes, record)
    dy, summed = draft.operands["dy"], _both(arrays, "sums[0]", "sums[1]")
    wanted, constant = checks.flag("parameter_gradients", parameter_gradients), bool(record and record.constant)
    if record and record.scaled and not arrays["scale"]:
        raise InvalidArgument("scale is None, but saved comes from a call that had one")
    if record and record.merged and not summed:
        raise InvalidArgument("saved comes from statistics=, so backward needs sums= from every process, added up")
    broadcast = any(size > 1 and not stride for size, stride in zip(dy.shape, dy.strides))
    gradient = draft.like((draft.x if broadcast else dy).order, dy.dtype)
    draft.set_out(gradient)
    if record and record.residual:
        draft.make("dresidual", returned=True, spec=gradient)
    if not record:
        draft.make("mean", "mean_low", "inv_std", returned=False)
    if sums := not summed and (wanted or not constant):
        draft.make(*SUMS, returned=wanted)
    steps = ("statistics",) * (not record) + ("sums",) * sums + ("backward",)
    return draft.problem(
        "batch_norm_backward", steps, constant=constant, mask_strides=record.mask_strides if record else ()
    )


def backward_sums(*, record: Record, **arrays: Any) -> BatchNormProblem:
    draft = _gradients(arrays, {"out": "dscale"}, None, record)
    draft.set_out(draft.per_channel)
    draft.make("dshift", returned=True)
    return draft.problem("batch_norm_backward_sums", ("sums",), mask_strides=record.mask_strides)


def _gradients(arrays: dict[str, Any], roles: dict[str, str], axes: Any, record: Record | None) -> _Draft:
    dy, x = required("dy", arrays["dy"]), required("x", arrays["x"])
    check_type("x", x, DTYPES.values())
    if dy.dtype != x.dtype and (dy.dtype, x.dtype.size) != (FLOAT32, 2):
        raise InvalidArgument(f"dy has type {dy.dtype}, but x has {x.dtype}; only float32 may go beside a 16-bit x")
    if record is None:
        return _Draft(arrays, roles, axes)
    if record.shape not in (None, x.shape):
        raise InvalidArgument(f"saved comes from an x of shape {record.shape}, but this x has shape {x.shape}")
    if record.overwritten:
        raise InvalidArgument(f"saved comes from a call with out={record.overwritten}, which backward needs unchanged")
    draft = _Draft(arrays, roles, axes if record.axes is None else record.axes, record.activation)
    if axes is not None and _axes(axes, len(x.shape)) != draft.axes:
        raise InvalidArgument(f"axes is {axes!r}, but saved has axes {draft.axes}")
    mask, size = arrays["saved.mask"], record.mask_strides and mask_bytes(x.shape, record.mask_strides)
    if record.mask_strides and not (
        mask and mask.dtype == UINT8 and mask.shape == (size,) and mask.strides[0] in (0, 1)
    ):
        raise InvalidArgument(f"saved.mask must be the {size} bytes that batch_norm_training gave")
    required("saved.mean", arrays["saved.mean"])
    required("saved.inv_std", arrays["saved.inv_std"] or arrays["saved.variance"])
    return draft


def _axes(axes: Any, rank: int) -> tuple[int, ...]:
    if axes is None:
        return default_axes(rank)
    given = tuple(axes) if checks.is_sequence(axes) else (axes,)
    found = [
        checks.integer(f"for an x of {rank} dimensions, each of axes", axis, -rank, rank - 1) % rank for axis in given
    ]
    if not found or len(set(found)) < len(found):
        raise InvalidArgument(f"axes must have at least one axis, and none twice; got {axes!r}")
    return tuple(sorted(found))


def _both(arrays: dict[str, Any], first: str, second: str) -> bool:
    if (arrays[first] is None) != (arrays[second] is None):
        given, missing = (first, second) if arrays[first] else (second, first)
        raise InvalidArgument(f"{given} was given without {missing}")
    return arrays[first] is not None
