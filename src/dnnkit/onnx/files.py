"""A model's inputs, from NumPy's files or at random, and its outputs in such a file."""

import os
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from dnnkit.core.errors import InvalidArgument
from dnnkit.onnx.elements import constant_bytes, is_floating
from dnnkit.onnx.graph import Signature, blaming


def path_in(argument: str) -> Path:
    """Of FILE or NAME=FILE."""
    return Path(argument if os.path.exists(argument) else argument.split("=", 1)[-1])


def loaded(arguments: Sequence[str], signatures: Sequence[Signature]) -> dict[str, np.ndarray]:
    """Each is NAME=FILE.npy, a FILE.npz of named arrays, or a FILE.npy for the next input that has none."""
    named, unnamed = list[tuple[str, np.ndarray]](), []
    for argument in arguments:
        arrays = _arrays_in(path := path_in(argument))
        if isinstance(arrays, dict):
            named += arrays.items()
        elif path != Path(argument):
            named.append((argument.partition("=")[0], arrays))
        else:
            unnamed.append(arrays)
    inputs = dict(named)
    free = [each.name for each in signatures if each.name not in inputs]
    if len(inputs) < len(named) or len(unnamed) > len(free):
        raise InvalidArgument(f"{len(named) + len(unnamed)} arrays were given, which is twice one input or too many")
    inputs |= zip(free, unnamed)
    # NumPy's files cannot name bfloat16.
    narrow = {each.name: each.dtype for each in signatures if each.dtype.name == "bfloat16"}
    return {
        name: array.astype(
            narrow[name] if name in narrow and array.dtype == np.float32 else array.dtype.newbyteorder("=")
        )
        for name, array in inputs.items()
    }


def _arrays_in(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    try:
        found = np.load(path, mmap_mode="r")  # Mapping checks the header's shape against the file's size.
        return np.asarray(found) if isinstance(found, np.ndarray) else {name: np.asarray(found[name]) for name in found}
    except OSError as error:
        raise InvalidArgument(f"cannot read {str(path)!r}: {error.strerror}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InvalidArgument(f"{str(path)!r} is cut off, or no .npy or .npz file of numbers") from None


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


def save(path: Path, outputs: Mapping[str, np.ndarray]) -> None:
    """As .npy if the path says so, and otherwise as .npz. bfloat16 becomes float32."""
    arrays = {
        name: each.astype(np.float32) if each.dtype.name == "bfloat16" else each for name, each in outputs.items()
    }
    try:
        with path.open("wb") as file:
            if path.suffix == ".npy":
                return np.save(file, next(iter(arrays.values())))
            with zipfile.ZipFile(file, "w") as archive:  # numpy.savez would take an output named "file" for its own.
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
    except OSError as error:
        raise InvalidArgument(f"cannot write {str(path)!r}: {error.strerror}") from None
