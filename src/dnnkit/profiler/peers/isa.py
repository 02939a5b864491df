"""Holding the peers to the instruction set that `max_isa` holds dnnkit to."""

import os
from collections.abc import Collection

from dnnkit.backends.cpu import targets
from dnnkit.core import settings
from dnnkit.profiler.benches import host

# OpenVINO has its own copy of oneDNN, which reads the same variable. Each library reads its variable once.
VARIABLES = ("ONEDNN_MAX_CPU_ISA", "FBGEMM_ENABLE_INSTRUCTIONS", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS")
X86_CEILINGS = {  # None where the library has nothing better. FBGEMM has nothing below AVX2
    "portable": ("SSE41", "AVX2", "default", "SSE4_2"),
    "avx2": ("AVX2", "AVX2", "avx2", "AVX2"),
    "avx_vnni": ("AVX2_VNNI", "AVX2", "avx2", "AVX2"),
    "avx512": ("AVX512_CORE", "AVX512", None, "AVX512"),
    "avx512_vnni": ("AVX512_CORE_VNNI", None, None, "AVX512_E1"),
    "avx512_bf16": ("AVX512_CORE_BF16", None, None, "AVX512_E2"),
    "amx": (None, None, None, None),
}


def hold() -> None:
    """Call it before a peer loads. A variable that the user has set stays."""
    if settings.current().max_isa is None:
        return
    target = targets.current()
    for variable, value in zip(VARIABLES, X86_CEILINGS[target.name] if target.architecture == "x86_64" else ()):
        if value:
            os.environ.setdefault(variable, value)


def notes(peers: Collection[str]) -> list[str]:
    """What a report should say of the instructions that those peers could use."""
    if limits := [f"{variable}={os.environ[variable]}" for variable in VARIABLES if variable in os.environ]:
        return [f"peers held by {' '.join(limits)}" + "; onnxruntime cannot be held" * ("onnxruntime" in peers)]
    if settings.current().max_isa not in (None, "amx"):
        return ["the peers cannot be held to an instruction set on this processor"]
    return ["the peers may use AMX; DNNKIT_MAX_ISA=avx512_vnni holds every side to VNNI"] if host.has_amx() else []
