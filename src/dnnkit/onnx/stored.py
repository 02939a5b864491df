"""The tensors that a model stores, within its file or beside it."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from dnnkit.core.errors import InvalidArgument
from dnnkit.onnx.elements import dtype_of
from dnnkit.onnx.limits import constant_bytes


def array_of(tensor: Any, model_path: Path | None) -> np.ndarray:
    """Of a TensorProto or a SparseTensorProto."""
    if isinstance(tensor, onnx.SparseTensorProto):
        values, places = array_of(tensor.values, model_path), array_of(tensor.indices, model_path)
        constant_bytes(tensor.dims, values.dtype)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        dense.flat[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape)] = values
        return dense
    dtype = dtype_of(tensor.data_type)
    if min(tensor.dims, default=0) < 0:
        raise InvalidArgument(f"its shape {tuple(tensor.dims)} has a negative size")
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return np.asarray(numpy_helper.to_array(tensor))
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = _beside(model_path, entries.get("location", ""))
    offset, count = int(entries.get("offset") or 0), math.prod(tensor.dims)
    size = count * dtype.itemsize
    if int(entries.get("length") or size) != size or not 0 <= offset <= path.stat().st_size - size:
        raise InvalidArgument(f"{path.name!r} does not hold its {size:,} bytes from offset {offset:,}; is it cut off?")
    return np.fromfile(path, dtype, count, offset=offset).reshape(tuple(tensor.dims))


def _beside(model_path: Path | None, location: str) -> Path:
    """In a download cache the model and its data are both links, into one folder."""
    if model_path is None:
        raise InvalidArgument(f"its data is in {location!r}, so give the model by its path")
    path = (model_path.parent / location).resolve()
    if not any(map(path.is_relative_to, (model_path.parent.resolve(), model_path.resolve().parent))):
        raise InvalidArgument(f"its data is in {location!r}, which is outside the model's folder")
    if not path.is_file():
        raise InvalidArgument(f"its data is in {location!r}, and there is no such file beside the model")
    return path
