"""Batch norm in plain NumPy, in float64."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dnnkit.ops.batch_norm.problem import PER_ELEMENT, BatchNormProblem, Numbers
from dnnkit.ops.codes import to_codes

Arrays = dict[str, np.ndarray]


def run(problem: BatchNormProblem, arrays: Sequence[np.ndarray | None], numbers: Numbers) -> dict[int, np.ndarray]:
    """The values to write, by their slots."""
    given = {role: array for role, array in zip(problem.slots, arrays) if array is not None}
    made = (problem.out_role, *problem.result_roles)
    inputs = {role: array for role, array in given.items() if role not in made}
    if "mask" in inputs:
        inputs["mask"] = np.unpackbits(inputs["mask"], bitorder="little")[bit_numbers(problem)]
    written = solve(problem, inputs, numbers)
    if "mask" in made:
        packed = np.zeros(8 * problem.operands["mask"].size, bool)
        packed[bit_numbers(problem)] = written["mask"]
        written["mask"] = np.packbits(packed, bitorder="little")
    return {problem.slots.index(role): values for role, values in written.items() if role in given}


def bit_numbers(problem: BatchNormProblem, index: tuple[Any, ...] = (...,)) -> np.ndarray:
    """Where the mask holds each element of `x[index]`."""
    shape = problem.x.shape
    along_axes = (cells * stride for cells, stride in zip(np.indices(shape, sparse=True), problem.mask_strides))
    return np.asarray(sum(np.broadcast_to(bits, shape)[index] for bits in along_axes))


def solve(problem: BatchNormProblem, inputs: Mapping[str, np.ndarray], numbers: Numbers) -> Arrays:
    """Everything that the steps compute, by role. A mask is booleans, shaped like x."""
    known = {
        role: np.expand_dims(array.astype(np.float64), () if role in PER_ELEMENT else problem.axes)
        for role, array in inputs.items()
    }
    written: Arrays = {}
    with np.errstate(all="ignore"):
        for step in problem.steps:
            written |= _STEPS[step](problem, known | written, numbers)
    return {role: each if role in PER_ELEMENT else each.squeeze(problem.axes) for role, each in written.items()}


def _statistics(problem: BatchNormProblem, known: Arrays, numbers: Numbers) -> Arrays:
    def average(values: np.ndarray) -> np.ndarray:
        return values.sum(problem.axes, keepdims=True) / max(problem.count, 1)

    exact = average(known["x"]) if problem.measures else known["given_mean"]
    mean = exact.astype(problem.arithmetic.numpy).astype(np.float64)
    low = average(known["x"] - mean) if problem.measures else exact - mean
    variance = average((known["x"] - mean - low) ** 2) if problem.measures else known["given_variance"]
    written = {"mean": mean, "mean_low": low, "variance": variance, "inv_std": (variance + numbers.eps) ** -0.5}
    for role, new in (("running_mean", exact), ("running_variance", variance * numbers.correction)):
        if role in known and numbers.population:
            written[role] = (1 - numbers.momentum) * known[role] + numbers.momentum * new
    return written


def _inv_std(known: Arrays, numbers: Numbers) -> np.ndarray:
    return known["inv_std"] if "inv_std" in known else (known["variance"] + numbers.eps) ** -0.5


def _normalized(known: Arrays, numbers: Numbers) -> np.ndarray:
    return (known["x"] - known["mean"] - known.get("mean_low", 0)) * _inv_std(known, numbers)


def _before_activation(known: Arrays, numbers: Numbers) -> np.ndarray:
    return _normalized(known, numbers) * known.get("scale", 1) + known.get("shift", 0) + known.get("residual", 0)


def _forward(problem: BatchNormProblem, known: Arrays, numbers: Numbers) -> Arrays:
    total = _before_activation(known, numbers)
    y, dtype = problem.epilogue.reference(total, None), problem.x.dtype
    written = {"y": to_codes(y, np.zeros((), np.int32), dtype) if dtype.is_integer else y}
    if window := problem.epilogue.activation.window:
        written["mask"] = (total > window[0]) & ~(total >= window[1])
    return written


def _through_activation(problem: BatchNormProblem, known: Arrays, numbers: Numbers) -> np.ndarray:
    dy, epilogue = known["dy"], problem.epilogue
    if window := epilogue.activation.window:
        return np.where(known["mask"], dy, dy * window[2] if epilogue.activation.name == "leaky_relu" else 0)
    if not problem.recomputes:
        return dy
    return dy * epilogue.activation.slope(_before_activation(known, numbers), power_floor=epilogue.power_floor)


def _sums(problem: BatchNormProblem, known: Arrays, numbers: Numbers) -> Arrays:
    gradient = _through_activation(problem, known, numbers)
    terms = {"dscale": gradient * _normalized(known, numbers), "dshift": gradient}
    return {role: each.sum(problem.axes, keepdims=True) for role, each in terms.items()}


def _backward(problem: BatchNormProblem, known: Arrays, numbers: Numbers) -> Arrays:
    gradient = centred = _through_activation(problem, known, numbers)
    if not problem.constant:
        sums = known["dshift"] + _normalized(known, numbers) * known["dscale"]
        centred = gradient - sums / max(numbers.population, 1)
    return {"dx": centred * known.get("scale", 1) * _inv_std(known, numbers), "dresidual": gradient}


_STEPS = {"statistics": _statistics, "sums": _sums, "forward": _forward, "backward": _backward}
