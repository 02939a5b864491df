"""These tests run on a card if there is one, and otherwise in Triton's interpreter."""

import importlib.util
import os

import pytest

if not all(map(importlib.util.find_spec, ("torch", "triton"))):
    collect_ignore_glob = ["*.py"]
else:
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as each kernel is defined.
    # Otherwise an earlier test's graph may be collected during a capture, and break it.
    torch.compiler.config.force_cudagraph_gc = True


def use_a_gpu(monkeypatch):
    from tests.gpu import device, interpreter

    if not device.HAS_CARD:
        interpreter.install(monkeypatch)


@pytest.fixture(autouse=True)
def _gpu(monkeypatch):
    from dnnkit.dispatch.primitive import PRIMITIVES

    use_a_gpu(monkeypatch)
    for primitive in PRIMITIVES.values():
        primitive.forget_plans()
    yield
    for primitive in PRIMITIVES.values():
        primitive.forget_plans()


@pytest.fixture(params=["default", "side"])
def torch_stream(request):
    with torch.cuda.stream(torch.cuda.Stream() if request.param == "side" else None):
        yield
