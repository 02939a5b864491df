"""The instruction sets that kernels are generated for, and which of them this machine has."""

import ctypes
import functools
import platform
import sys
from typing import NamedTuple

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found,unused-ignore]

from dnnkit.core import forking, settings
from dnnkit.core.dtypes import BFLOAT16, INT8, UINT8, DType
from dnnkit.core.errors import InvalidArgument, Unsupported


class Target(NamedTuple):
    """All that a generator knows of a processor. Tiles follow from the width and the number of its registers."""

    name: str
    architecture: str
    cpu: str  # in LLVM's terms, as are the features
    features: str
    vector_bytes: int
    registers: int
    cache_bytes: int  # a core's second-level cache, as is usual with this instruction set
    converts_float16: bool = True
    bfloat16_dot: bool = False
    byte_dot: DType | None = None  # the inputs that it multiplies by int8 weights, four to a lane
    amx: bool = False

    def serves(self, dtype: DType) -> bool:
        """Whether that type has a use for its extension, if it has one."""
        if self.byte_dot and dtype.is_integer:
            return True
        return dtype == BFLOAT16 if self.bfloat16_dot else not self.byte_dot

    def lanes(self, dtype: DType) -> int:
        """The sums of that type in one vector."""
        return self.vector_bytes // dtype.accumulator.size


_AVX2 = Target("avx2", "x86_64", "x86-64-v3", "", 32, 16, 1 << 19)
_AVX512 = Target("avx512", "x86_64", "x86-64-v4", "", 64, 32, 1 << 20)
_NEON = Target("neon", "aarch64", "generic", "+neon,+reserve-x18", 16, 32, 1 << 20)

# From worst to best.
FAMILIES = {
    "x86_64": (
        Target("portable", "x86_64", "x86-64", "", 16, 16, 1 << 18, converts_float16=False),
        _AVX2,
        _AVX2._replace(name="avx_vnni", features="+avxvnni", byte_dot=UINT8),
        _AVX512,
        _AVX512._replace(name="avx512_vnni", features="+avx512vnni", byte_dot=UINT8),
        _AVX512._replace(name="avx512_bf16", features="+avx512bf16", bfloat16_dot=True),
        _AVX512._replace(
            name="amx",
            features="+avx512vnni,+avx512bf16,+amx-tile,+amx-int8,+amx-bf16",
            cache_bytes=1 << 21,
            bfloat16_dot=True,
            byte_dot=UINT8,
            amx=True,
        ),
    ),
    "aarch64": (
        _NEON._replace(name="portable", registers=16, cache_bytes=1 << 18, converts_float16=False),
        _NEON,
        _NEON._replace(name="neon_dot", features=f"{_NEON.features},+dotprod", byte_dot=INT8),
        _NEON._replace(name="neon_bf16", features=f"{_NEON.features},+bf16", bfloat16_dot=True),
    ),
}


def _family() -> tuple[Target, ...]:
    architecture = platform.machine().replace("arm64", "aarch64")
    if architecture not in FAMILIES:
        raise Unsupported(f"CPU kernels need Linux or macOS on x86-64 or 64-bit Arm; this machine is {architecture}")
    return FAMILIES[architecture]


# NumPy has asked the processor already. LLVM knows more, but takes longer to load than a call from the code cache.
_NUMPY_FEATURES = {
    "portable": (),
    "avx2": ("AVX2", "FMA3", "F16C"),
    "avx512": ("AVX512_SKX",),
    "avx512_vnni": ("AVX512_CLX",),
    "neon": (),
    "neon_dot": ("ASIMDDP",),
}
_LLVM_FEATURES = {"avx_vnni": "avxvnni", "avx512_bf16": "avx512bf16", "neon_bf16": "bf16"}


_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def _may_use_amx() -> bool:
    """Linux grants it to the whole process and to its forks, and refuses where the processor has none."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and _host_has("avx512_vnni") and ctypes.CDLL(None).syscall(*arguments) == 0


@functools.cache
def _host_has(name: str) -> bool:
    if name == "amx":
        return _may_use_amx()
    if name in _NUMPY_FEATURES:
        return all(__cpu_features__[feature] for feature in _NUMPY_FEATURES[name])
    features = forking.in_own_thread(lambda: forking.import_module("llvmlite.binding").get_host_cpu_features())
    return bool(features.get(_LLVM_FEATURES[name]))


def baseline() -> Target:
    """What every processor of this architecture runs."""
    return _family()[0]


def available() -> list[Target]:
    return [target for target in _family() if _host_has(target.name)]


def current(dtype: DType | None = None) -> Target:
    """The best target for that type that the host has and the settings allow."""
    family, ceiling = _family(), settings.current().max_isa
    names = [target.name for target in family]
    if ceiling is not None:
        if ceiling not in names:
            raise InvalidArgument(f"max_isa must be one of {', '.join(names)} on this machine; got {ceiling!r}")
        family = family[: names.index(ceiling) + 1]
    return next(each for each in reversed(family) if (dtype is None or each.serves(dtype)) and _host_has(each.name))
