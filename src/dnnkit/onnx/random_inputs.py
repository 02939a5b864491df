"""Seeded inputs for a model, where the user gives none."""

import re
from collections.abc import Sequence

import numpy as np

from dnnkit.core.errors import InvalidArgument
from dnnkit.onnx.elements import is_floating
from dnnkit.onnx.graph import Signature, blaming
from dnnkit.onnx.limits import constant_bytes


def drawn(
    signatures: Sequence[Signature], shapes: Sequence[str], batch: int | None, seed: int
) -> dict[str, np.ndarray]:
    """Floats are normal, bytes uniform, and the rest 0 or 1, since they may be indices.

    shapes: each is NAME=SIZES, or SIZES alone for the first input. A symbolic first size is otherwise the batch, or 1.
    """
    given, names, random = {}, [each.name for each in signatures], np.random.default_rng(seed)
    for text in shapes:
        name, _, sizes = text.rpartition("=")
        if not names or name not in ("", *names) or not re.fullmatch(r"(\d{1,12}(,|$))*", sizes):
            raise InvalidArgument(f"--shape takes NAME=N,C,H,W, where the inputs are {names}; got {text!r}")
        given[name or names[0]] = tuple(map(int, re.findall(r"\d+", sizes)))
    inputs = {}
    for each in signatures:
        with blaming(f"the input {each.name!r}"):
            constant_bytes(shape := given[each.name] if each.name in given else _usual_shape(each, batch), each.dtype)
        if is_floating(each.dtype):
            inputs[each.name] = random.standard_normal(shape, np.float32).astype(each.dtype)
        else:
            highest = 255 if each.dtype in (np.uint8, np.int8) else 1
            inputs[each.name] = random.integers(0, highest, shape, np.uint8, endpoint=True).astype(each.dtype)
    return inputs


def _usual_shape(signature: Signature, batch: int | None) -> tuple[int, ...]:
    shape = signature.shape
    if shape is None or any(isinstance(size, str) for size in shape[1:]):
        raise InvalidArgument(f"its shape is {shape or 'unknown'}, so give an array or --shape")
    return tuple(
        int(size) if axis or not (batch or isinstance(size, str)) else batch or 1 for axis, size in enumerate(shape)
    )
