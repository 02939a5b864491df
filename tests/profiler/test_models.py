"""The row of a whole model. tests/onnx_models/test_commands.py has the commands on models."""

import pytest

import dnnkit as dk
from dnnkit.core.spec import Device
from dnnkit.profiler.benches.cpu import CpuBench
from dnnkit.profiler.models import measure_model

pytest.importorskip("onnx")


def test_it_records_its_device_and_instruction_set_as_a_layers_row_does(tmp_path):
    import dnnkit.onnx
    from tests.onnx_models.common import model_of, normal

    model, inputs = dnnkit.onnx.prepare(model_of("y = Identity(x)", "float[2] x")), {"x": normal(2)}

    with dk.config(max_isa="portable"):
        row = measure_model(tmp_path, model, inputs, Device("gpu", 1), [], CpuBench(), timed=False, cold=False)

    assert (row.status, row.problem, row.max_isa) == ("passed", f"{tmp_path} --shape=x=2 --device cuda:1", "portable")
