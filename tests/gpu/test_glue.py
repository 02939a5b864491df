"""copy, arithmetic, quantized_add and resample on a GPU."""

import numpy as np
import pytest
import torch

from dnnkit.backends.gpu import grid
from dnnkit.core.arrays import to_numpy
from tests import glue_cases
from tests.glue_cases import LAST, PLANAR, some
from tests.gpu import device
from tests.gpu.cross_compile import CARDS
from tests.gpu.subprocesses import run_module

pytestmark = pytest.mark.gpu


class TestChecks(glue_cases.Checks):
    fetch, broadcast = map(staticmethod, (to_numpy, torch.broadcast_to))

    def place(self, values, layout):
        values = np.asarray(values)
        if not values.size:
            return (torch.empty(values.shape, dtype=getattr(torch, values.dtype.name), device=device.DEVICE),) * 2
        if values.dtype == bool:  # whose gaps could hold no rubbish
            view, storage = device.place(values.view(np.uint8), layout)
            return view.view(torch.bool), storage
        return device.place(values, layout)

    def test_wide_offsets_and_spare_programs(self, monkeypatch):
        monkeypatch.setattr(grid, "_NARROW_LIMIT", 1)
        monkeypatch.setattr(grid, "ROW", 4)
        self.check_resampling((1, 64, 5, 16), 2, 9, 2, "float32", LAST, LAST)
        self.check_resampling((1, 9, 16, 20), 3, 33, None, "float32", PLANAR, PLANAR)


@pytest.mark.parametrize("target", some(["sm_90"], CARDS))
def test_the_kernels_compile(target):
    compiled = set(run_module("tests.gpu.cross_compile_glue", target).split())
    assert compiled == {"copy", "arithmetic", "quantized_add", "resample"}
