"""A model's inputs and outputs in NumPy's files."""

import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from dnnkit.core.errors import InvalidArgument
from dnnkit.onnx.graph import Signature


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
