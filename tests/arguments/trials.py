"""A call of a primitive with its arguments by name, to be changed and then held to the reference."""

import contextlib
import inspect
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.testing import assert_allclose

import dnnkit as dk
from dnnkit.core import foreign
from dnnkit.core.arrays import to_numpy, unpacked
from dnnkit.dispatch.primitive import PRIMITIVES
from tests.effort import THOROUGH
from tests.profiler.calls import CALLS

FORWARD = {
    dk.conv_backward_data: dk.conv,
    dk.conv_backward_weights: dk.conv,
    dk.conv_transpose_backward_weights: dk.conv_transpose,
    dk.col2im: dk.im2col,
    dk.max_pool_backward: dk.max_pool,
    dk.avg_pool_backward: dk.avg_pool,
}
# The calls whose arrays can all be moved to another device. What a forward call has saved cannot.
MOVABLE = [n for n, call in CALLS.items() if not {dk.BatchNormSaved, dk.RnnSaved} & set(map(type, call.args))]
MOST_ELEMENTS = 100_000  # of a result that is worth computing
TOLERANCES = {"float64": 1e-5, "float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2, "uint8": 0, "int8": 0}


@contextlib.contextmanager
def noting(*case):
    try:
        yield
    except BaseException as error:
        error.add_note(f"with {case}")
        raise


def share(cases, name, one_in):
    """All of them in the thorough run. Otherwise each call takes another share, so that together they take all."""
    cases = list(cases)
    return cases if THOROUGH else cases[list(CALLS).index(name) % one_in :: one_in]


def mapped(function, nest, kind=np.ndarray):
    """With `function` applied to each array of that kind in it."""
    if isinstance(nest, kind):
        return function(nest)
    return type(nest)(mapped(function, each, kind) for each in nest) if type(nest) in (tuple, list) else nest


def arrays_in(nest):
    """Their values, whatever their library."""
    if isinstance(nest, tuple | list):
        return [array for each in nest for array in arrays_in(each)]
    native = foreign.adopt("an array", nest)
    return [to_numpy(native)] if isinstance(native, np.ndarray | torch.Tensor) else []


@dataclass(frozen=True)
class Trial:
    function: Any
    arguments: dict
    arrays: tuple  # the names of those that are, or hold, arrays

    @classmethod
    def of(cls, name):
        function, args, kwargs = CALLS[name]
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = bound.arguments | ({"seed": 7} if "seed" in bound.arguments else {})
        arrays = [n for n, value in arguments.items() if n not in PRIMITIVES[function].parameters and arrays_in(value)]
        return cls(function, arguments, tuple(arrays)).copied()

    @property
    def primitive(self):
        return PRIMITIVES[self.function]

    @property
    def written(self):
        return [name for name in self.arrays if name in ("out", *self.primitive.updated)]

    @property
    def options(self):
        return [name for name in self.arguments if name not in (*self.arrays, *self.primitive.arrays)]

    def but(self, **changes):
        return replace(self, arguments=self.arguments | changes)

    def changing(self, names, change):
        return self.but(**{name: mapped(change, self.arguments[name]) for name in names})

    def copied(self):
        tensors = {name: value.clone() for name in self.written if torch.is_tensor(value := self.arguments[name])}
        return self.changing(self.arguments, lambda array: array.copy("K")).but(**tensors)

    def unpacked(self):
        """With plain weights, which count among its arrays."""
        arguments = {name: mapped(unpacked, value, dk.Packed) for name, value in self.arguments.items()}
        arrays = [name for name, value in self.arguments.items() if name in self.arrays or isinstance(value, dk.Packed)]
        return Trial(self.function, arguments, tuple(arrays))

    def with_out(self):
        if "out" in self.arrays:
            return self
        return replace(self, arrays=(*self.arrays, "out")).but(out=np.ones_like(self.expected()[0]))

    def with_geometry(self, options):
        """None if it has no such options. A gradient gets a `dy` that fits them."""
        if not options.keys() <= self.arguments.keys():
            return None
        changed, forward = self.but(**options), FORWARD.get(self.function)
        if not forward:
            return changed
        given = changed.arguments
        shapes = {name: given.get(f"{name}_shape") or np.shape(given.get(name)) for name in ("x", "w")}
        known = given | {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
        taken = inspect.signature(forward).parameters.keys() & known.keys() - {"out", "blend", "algorithm"}
        try:
            shape = dk.plan(forward, **{name: known[name] for name in taken}, algorithm="reference").output_shape
        except dk.Error:
            return None
        like_dy = [name for name in ("dy", "columns", "indices") if name in given]
        if math.prod(shape) >= MOST_ELEMENTS:
            return None
        return changed.changing(like_dy, lambda array: np.resize(array, shape))

    def is_small(self):
        """Or else refused."""
        try:
            return math.prod(dk.plan(self.function, **self.arguments).output_shape) < MOST_ELEMENTS
        except dk.Error:
            return True

    def run(self):
        """The values of every result, and of what is updated in place."""
        result = self.function(**self.arguments)
        return arrays_in([result, *(self.arguments.get(name) for name in self.primitive.updated)])

    def expected(self):
        """By the reference, on dense copies."""
        with np.errstate(all="ignore"):
            return self.copied().but(algorithm="reference").run()

    def refusal(self):
        """The message of its error, or None."""
        try:
            self.run()
        except dk.Error as error:
            return str(error)
        return None

    def check(self):
        """It is refused, or agrees with the reference. Gives the error's message, or None."""
        before = self.copied()
        try:
            found = self.run()
        except dk.Error as error:
            return str(error)
        assert_alike(found, before.expected())
        return None


def assert_alike(found, expected):
    """Closely enough to show a misread argument. The tests of each primitive hold it to its accuracy."""
    assert [(each.shape, each.dtype) for each in found] == [(each.shape, each.dtype) for each in expected]
    for one, other in zip(found, expected):
        tolerance, other = TOLERANCES.get(one.dtype.name, 0), other.astype(np.float64)
        scale = np.abs(other[np.isfinite(other)]).max(initial=1)
        assert_allclose(one.astype(np.float64), other, rtol=0, atol=tolerance * scale)
