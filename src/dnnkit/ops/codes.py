"""What the primitives share that take or give integer codes."""

import numpy as np

from dnnkit.core.activation import Activation
from dnnkit.core.dtypes import INT8, UINT8, DType

CODES = (UINT8, INT8)


def to_codes(scaled: np.ndarray, zero_point: np.ndarray | int, dtype: DType) -> np.ndarray:
    """Ties go to even, the zero point is added, and the result saturates. NaN gives the lowest code."""
    lowest, highest = dtype.limits
    return np.fmin(np.fmax(np.rint(scaled).astype(np.float64) + zero_point, lowest), highest).astype(dtype.numpy)


def tolerated_steps(activation: Activation) -> int:
    """By which a code may differ from the reference's. Most activations round, each device in its own way."""
    return int(activation.name not in ("identity", "relu", "abs", "clip", "clipped_relu"))
