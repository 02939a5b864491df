import importlib.util

import pytest

from dnnkit.core.spec import Device


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    """A GPU is a card: Triton's interpreter would take days."""
    if request.param == "cpu":
        yield Device("cpu")
        return
    if not (importlib.util.find_spec("triton") and (torch := pytest.importorskip("torch")).cuda.is_available()):
        pytest.skip("needs a card")
    yield Device("gpu")
    torch.cuda.empty_cache()
