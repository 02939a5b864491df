"""The libraries that dnnkit is raced against.

A peer has a module for each kind of device. Its CONFIGURATIONS lists, for each primitive, the ways worth trying to run
it: functions from a workload and its arrays to a Contender. All are raced, and the fastest stands for the peer.
"""

import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dnnkit.core.errors import Unsupported
from dnnkit.core.spec import Device
from dnnkit.profiler.trial import Contender
from dnnkit.profiler.workload import Arrays, Workload

Configuration = Callable[[Any, Arrays], Contender]


@dataclass(frozen=True)
class Peer:
    name: str
    version: str
    by_primitive: Mapping[str, Sequence[Configuration]]

    def configurations(self, workload: Workload) -> Sequence[Configuration]:
        return self.by_primitive.get(workload.primitive_name, ())


@dataclass(frozen=True)
class Library:
    packages: tuple[str, ...]
    modules: Mapping[str, str]  # by kind of device


LIBRARIES = {
    "torch": Library(("torch",), {"cpu": "onednn", "gpu": "cudnn"}),
    "onnxruntime": Library(("onnxruntime", "onnx"), {"cpu": "onnx_runtime"}),
    "openvino": Library(("openvino", "onnx"), {"cpu": "openvino_runtime"}),
}


def why_missing(name: str) -> str | None:
    missing = [package for package in LIBRARIES[name].packages if importlib.util.find_spec(package) is None]
    return f"install it with: pip install {' '.join(missing)}" if missing else None


def load(name: str, device: Device) -> Peer:
    """Raises Unsupported, with the remedy, for a peer that cannot run."""
    module = LIBRARIES[name].modules.get(device.kind)
    if module is None:
        raise Unsupported(f"{name} is left out: it is raced only on the CPU")
    if remedy := why_missing(name):
        raise Unsupported(f"{name} is left out; {remedy}")
    try:
        loaded = importlib.import_module(f"{__name__}.{module}")
    except (ImportError, OSError) as error:
        raise Unsupported(f"{name} is left out: it is installed but does not load: {error}") from error
    return Peer(name, loaded.VERSION, loaded.CONFIGURATIONS)
