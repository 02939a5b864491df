import os
import platform
import subprocess
import sys

import pytest

import dnnkit as dk
from dnnkit.backends.cpu import targets
from dnnkit.profiler import peers
from dnnkit.profiler.benches import host
from dnnkit.profiler.peers import isa


def test_every_x86_target_has_a_ceiling_for_the_peers():
    assert list(isa.X86_CEILINGS) == [target.name for target in targets.FAMILIES["x86_64"]]


def test_a_report_warns_of_amx_only_where_it_may_be_used(monkeypatch):
    monkeypatch.setattr(host, "has_amx", lambda: True)
    monkeypatch.setattr(os, "environ", {})
    with dk.config(max_isa=None):
        isa.hold()
        assert "may use AMX" in isa.notes(["onednn"])[0]

        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
        assert isa.notes(["onnxruntime"]) == ["peers held by ONEDNN_MAX_CPU_ISA=AVX2; onnxruntime cannot be held"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 peers can be held")
def test_peers_held_to_avx2_use_it_and_do_not_saturate():
    if peers.why_missing("onednn") or "avx2" not in [target.name for target in targets.available()]:
        pytest.skip("needs PyTorch and AVX2")
    line = "profile quantized_conv --input 1,32,8,8 --weight 32,32,3,3 --against fbgemm,onednn --no-time"
    environment = {name: value for name, value in os.environ.items() if name not in isa.VARIABLES}
    environment |= {"DNNKIT_MAX_ISA": "avx2", "ONEDNN_VERBOSE": "1", "PYTHONPATH": os.pathsep.join(sys.path)}

    run = subprocess.run(
        [sys.executable, "-m", "dnnkit", *line.split()], capture_output=True, text=True, env=environment, timeout=120
    )

    assert run.returncode == 0, run.stderr
    assert "isa:Intel AVX2\n" in run.stdout
    assert "peers held by ONEDNN_MAX_CPU_ISA=AVX2 FBGEMM_ENABLE_INSTRUCTIONS=AVX2" in run.stdout
    assert "MKL_ENABLE_INSTRUCTIONS=AVX2" in run.stdout
    assert "discarded" not in run.stdout
    assert "declined" not in run.stdout
