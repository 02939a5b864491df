"""What compiling and costing a kernel need to know of a GPU."""

import functools
from dataclasses import dataclass

import torch

from dnnkit.core.spec import Device

_LEAST_SHARED_BYTES = 48 << 10


@dataclass(frozen=True, slots=True)
class Card:
    index: int
    backend: str  # Triton's name for it: "cuda" or "hip"
    architecture: int | str  # such as 90 or "gfx942"
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one program may have
    warp_size: int = 32

    @property
    def generation(self) -> int:
        """The major part of NVIDIA's compute capability: 8 for Ampere, 9 for Hopper. 0 for AMD."""
        return self.architecture // 10 if isinstance(self.architecture, int) else 0

    @property
    def has_float64_tensor_cores(self) -> bool:
        """As fast as its float32 units, which is so only for NVIDIA's data-centre chips."""
        return self.architecture in (80, 90)

    @property
    def runs_ptx(self) -> bool:
        return self.backend == "cuda"

    def why_not(self) -> str | None:
        if 0 < self.generation < 8:
            return f"needs an NVIDIA card of at least sm_80, got sm_{self.architecture}"
        return None


def card_of(device: Device) -> Card:
    return _detect(device.index)


@functools.cache
def _detect(index: int) -> Card:
    found = torch.cuda.get_device_properties(index)
    count = found.multi_processor_count
    if torch.version.hip:
        return Card(index, "hip", found.gcnArchName.partition(":")[0], count, 64 << 10, found.warp_size)
    shared_bytes = getattr(found, "shared_memory_per_block_optin", _LEAST_SHARED_BYTES)
    return Card(index, "cuda", 10 * found.major + found.minor, count, shared_bytes)
