"""The peers that run a whole ONNX file. Each configuration gives a call, which returns the outputs."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Inputs = Mapping[str, np.ndarray]
Configurations = Iterator[tuple[str, Callable[[], Callable[[], Sequence[Any]]]]]


def onnxruntime(path: Path, inputs: Inputs, has_codes: bool) -> Configurations:
    from dnnkit.profiler.peers.onnx_runtime import session_of

    def configure(**entries: str) -> Any:
        return functools.partial(session_of(str(path), **entries).run, None, inputs)

    yield "optimized", configure
    if has_codes:  # Without VNNI its usual kernels saturate.
        yield "exact", functools.partial(configure, x64quantprecision="1")


def openvino(path: Path, inputs: Inputs, has_codes: bool) -> Configurations:
    from dnnkit.profiler.peers.openvino_requests import compiled, core

    def configure(*, pinning: bool) -> Any:
        model = core.read_model(path)
        shapes = {port: list(inputs[min(port.names & inputs.keys())].shape) for port in model.inputs}
        model.reshape(shapes)  # It is faster on fixed shapes.
        request = compiled(model, pinning=pinning).create_infer_request()
        return lambda: request.infer(dict(inputs), share_inputs=True).to_tuple()

    yield "pinned", functools.partial(configure, pinning=True)
    yield "unpinned", functools.partial(configure, pinning=False)


CONFIGURATIONS = {"onnxruntime": onnxruntime, "openvino": openvino}
