"""What a stored choice is for. Users keep these words for good, so they must not change within a format."""

import functools
import platform
import re
import sys
from collections.abc import Mapping
from typing import Any

from dnnkit.backends.cpu import targets
from dnnkit.core.dtypes import FLOAT32
from dnnkit.core.settings import Settings, use
from dnnkit.core.spec import ArraySpec, Device
from dnnkit.dispatch.algorithm import Problem

_PROCESSOR_NUMBERS = ("cpu family", "model", "CPU implementer", "CPU part")  # of x86, then of Arm


def problem_text(problem: Problem) -> str:
    """Cards of one kind share their choices, whatever their numbers."""
    return re.sub(r"(--device cuda):\d+", r"\1", problem.command_line())


def array_texts(specs: Mapping[str, ArraySpec]) -> dict[str, str]:
    return {name: _array_text(spec) for name, spec in specs.items()}


def _array_text(spec: ArraySpec) -> str:
    if spec.strides == ArraySpec.dense(spec.shape, tuple(range(len(spec.shape))), spec.dtype).strides:
        layout = "contiguous"
    else:
        layout = "channels_last" if spec.is_channels_last else f"strides={','.join(map(str, spec.strides))}"
    words = [spec.dtype.name, ",".join(map(str, spec.shape)) or "scalar", layout]
    words += ["packed"] * spec.packed + ["unaligned"] * (not spec.aligned)
    return " ".join(words + [f"outlier_bits={spec.outlier_bits}"] * (spec.outlier_bits is not None))


def settings_that_matter(settings: Settings, device: Device, *, narrowing: bool = True) -> dict[str, Any]:
    """Those that differ from their defaults. The `narrowing` ones only rule candidates out."""
    names = ["tf32" if device.kind == "gpu" else "max_isa", *["transforms", "workspace_limit"] * narrowing]
    return {name: getattr(settings, name) for name in names if getattr(settings, name) != getattr(_USUAL, name)}


_USUAL = Settings()


def machine(device: Device) -> str:
    """Its kind, whatever the number of its cores."""
    if device.kind == "gpu":
        return str(sys.modules["torch"].cuda.get_device_name(device.index))
    return _processor()


@functools.cache
def _processor() -> str:
    """Virtual machines give many generations one name, and may hide instruction sets."""
    try:
        with open("/proc/cpuinfo", errors="replace") as file:
            facts = dict(re.findall(r"^(.*?)\s*: (.*)$", file.read(4096).partition("\n\n")[0], re.MULTILINE))
    except OSError:
        facts = {}
    name = facts.get("model name") or f"{platform.system()} {platform.machine()}"
    numbers = "-".join(facts[field] for field in _PROCESSOR_NUMBERS if field in facts)
    with use(_USUAL):
        return " ".join(f"{name} {numbers} {targets.current(FLOAT32).name}".split())
