"""A bench for each kind of device: where the arrays go, how calls are timed, and what the ceilings are."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from dnnkit.core import extras
from dnnkit.core.dtypes import DType
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.spec import ArraySpec, Device

Call = Callable[[], object]


class Bench(Protocol):
    @property
    def description(self) -> str:
        """The hardware, and how much of it is used."""

    @property
    def threads(self) -> int | None: ...

    def free_bytes(self) -> int: ...

    def empty(self, spec: ArraySpec) -> Any: ...

    def place(self, values: np.ndarray, spec: ArraySpec) -> Any:
        """An array on the device with those values. It may be `values` itself."""

    def settle(self) -> None:
        """Wait until earlier work has let go of the device."""

    def time_turn(self, call: Call, *, cold: bool) -> list[float]:
        """Some timings of `call`, in seconds, undisturbed by the side whose turn came before."""

    def launch_seconds(self, call: Call) -> float | None:
        """The host's time for a call, where that is apart from the device's."""

    def peak_flops(self, dtype: DType) -> float: ...

    def peak_probe(self, dtype: DType) -> tuple[Call, int] | None:
        """A call at the peak rate and its operations, where the peak varies enough to be measured in every race."""

    def copy_probe(self, footprint: int | None) -> tuple[Call, int] | None:
        """Likewise a copy that touches `footprint` bytes, and the bytes that it reads and writes."""

    def bandwidth(self, footprint: int | None) -> float:
        """Bytes read plus written in a second, by a copy that touches `footprint` bytes. None is beyond any cache."""


def open_bench(device: Device) -> Bench:
    """The bench for `device` under the current settings."""
    if device.kind == "gpu":
        if absence := extras.why_missing("gpu"):
            raise InvalidArgument(absence)
        from dnnkit.profiler.benches.gpu import GpuBench

        return GpuBench(device)
    from dnnkit.profiler.benches.cpu import CpuBench

    return CpuBench()
