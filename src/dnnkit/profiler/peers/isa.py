"""Holding the peers to the instruction set that `max_isa` holds dnnkit to."""

import os

from dnnkit.core import settings

# OpenVINO has its own copy of oneDNN, which reads the same variable. Each library reads its variable once.
VARIABLES = ("ONEDNN_MAX_CPU_ISA", "FBGEMM_ENABLE_INSTRUCTIONS", "ATEN_CPU_CAPABILITY")
CEILINGS = {
    "portable": ("SSE41", None, "default"),
    "avx2": ("AVX2", "AVX2", "avx2"),
    "avx_vnni": ("AVX2_VNNI", "AVX2", "avx2"),
    "avx512": ("AVX512_CORE", "AVX512", None),
    "avx512_vnni": ("AVX512_CORE_VNNI", None, None),
    "avx512_bf16": ("AVX512_CORE_BF16", None, None),
}


def hold() -> None:
    """Call it before a peer loads. A variable that the user has set stays."""
    for variable, value in zip(VARIABLES, CEILINGS.get(settings.current().max_isa or "", ())):
        if value:
            os.environ.setdefault(variable, value)


def limits() -> list[str]:
    return [f"{variable}={os.environ[variable]}" for variable in VARIABLES if variable in os.environ]
