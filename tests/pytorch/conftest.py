import importlib.util

import pytest

if not importlib.util.find_spec("torch"):
    collect_ignore_glob = ["*.py"]


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs on the CPU, and on a card if there is one."""
    if "device" in metafunc.fixturenames:
        import torch

        cards = [pytest.param("cuda", marks=pytest.mark.gpu)] if torch.cuda.is_available() else []
        metafunc.parametrize("device", ["cpu", *cards])
