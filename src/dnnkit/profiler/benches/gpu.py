"""Timing on a GPU."""

from typing import Any

import numpy as np
import torch

from dnnkit.backends.gpu import ceilings, timing
from dnnkit.core import settings
from dnnkit.core.arrays import assign
from dnnkit.core.dtypes import FLOAT16, DType
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.spec import ArraySpec, Device, dense_strides
from dnnkit.profiler.benches import Call


class GpuBench:
    threads = None

    def __init__(self, device: Device) -> None:
        if device.index >= torch.cuda.device_count():
            raise InvalidArgument(f"there is no device {device}: PyTorch sees {torch.cuda.device_count()} GPUs")
        torch.cuda.set_device(device.index)
        self.description = f"{torch.cuda.get_device_name()}, {device}"

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    def empty(self, spec: ArraySpec) -> Any:
        steps = spec.steps if spec.has_gaps else dense_strides(spec.shape, spec.order, 1)
        return torch.empty_strided(spec.shape, steps, dtype=spec.dtype.torch, device=str(spec.device))

    def place(self, values: np.ndarray, spec: ArraySpec) -> Any:
        tensor = self.empty(spec)
        assign(tensor.permute(spec.order), values.transpose(spec.order))  # in memory order, so nothing is transposed
        return tensor

    def settle(self) -> None:
        torch.cuda.synchronize()

    def time_turn(self, call: Call, *, cold: bool) -> list[float]:
        return [timing.device_seconds(call, cold=cold)]

    def launch_seconds(self, call: Call) -> float:
        return timing.launch_seconds(call)

    def peak_flops(self, dtype: DType) -> float:
        if dtype.is_integer:  # tensor cores do twice as many in int8, a rate that PyTorch's own product falls short of
            return 2 * self.peak_flops(FLOAT16)
        return ceilings.peak_flops(dtype, settings.current().tf32)

    def peak_probe(self, dtype: DType) -> None:
        return None

    def copy_probe(self, footprint: int | None) -> None:
        return None

    def bandwidth(self, footprint: int | None) -> float:
        return ceilings.memory_bandwidth()
