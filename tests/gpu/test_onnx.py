"""ONNX models on the GPU. The interpreter takes a sample of the node tests, and a card all of them."""

import pytest

pytest.importorskip("onnxruntime")

from dnnkit.onnx import backend
from dnnkit.onnx.running.devices import Card
from tests.effort import THOROUGH
from tests.gpu.device import DEVICE, HAS_CARD, needs_card
from tests.onnx_models import node_cases, test_graphs, test_networks
from tests.onnx_models.common import agrees, model_of

pytestmark = pytest.mark.gpu

SHARES = 16 if HAS_CARD or THOROUGH else 1  # for several workers


@pytest.fixture(autouse=True)
def on_the_card(monkeypatch):
    if not HAS_CARD:
        monkeypatch.setattr(backend, "open_device", lambda name: Card(DEVICE))


@pytest.mark.parametrize("share", range(SHARES))
def test_node_tests(share):
    node_cases.check_all(node_cases.cases()[share::16], "CUDA")


@pytest.mark.parametrize("body", list(test_graphs.FUSED)[: None if HAS_CARD else 7 : 2])
def test_fused_graphs(body):
    agrees(model_of(body, test_graphs.IMAGE, **test_graphs.CONSTANTS), test_graphs.IMAGE, "CUDA")


@pytest.mark.parametrize("form", ["QDQ", *["QOperator"] * HAS_CARD])
def test_quantized_models(form, tmp_path):
    assert "quantized_add" in agrees(*test_networks.quantized(tmp_path, form), "CUDA", tolerance=1e-2)


@needs_card
@pytest.mark.parametrize("name", ["resnet50", "squeezenet", "shufflenet"])
def test_whole_networks(name):
    agrees(*test_networks.logits_of(name), "CUDA")
