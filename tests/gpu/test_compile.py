"""The kernels compile for each vendor's card, and fit its shared memory."""

import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import triton

import dnnkit as dk
from dnnkit.backends.gpu import launch, program
from dnnkit.backends.gpu.cuda import CudaLauncher
from dnnkit.backends.gpu.program import Program
from dnnkit.ops.conv.gpu import hopper
from tests.gpu.cross_compile import CARDS, problem
from tests.gpu.subprocesses import TARGETS, run_module

pytestmark = pytest.mark.gpu


@pytest.mark.long
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles(target):
    compiled = {line.split()[0] for line in run_module("tests.gpu.cross_compile", target).splitlines()}
    gluon = {"hopper"} if hopper.runs_on(CARDS[target]) else set()
    assert compiled == {"gather", "plain", "small_groups", "depthwise", "stem"} | gluon


@pytest.mark.long
@pytest.mark.parametrize("target", TARGETS)
def test_the_kernels_of_training_and_of_the_other_algorithms_compile(target):
    compiled = set(run_module("tests.gpu.cross_compile_training", target).splitlines())
    assert {"_stem_data", "_small_groups_weights", "_patches", "_spread", "_multiply_spectra"} < compiled
    assert ("hopper_weights" in compiled) == hopper.runs_on(CARDS[target])


@pytest.mark.skipif("sm_80" in TARGETS, reason="every kernel is compiled for it")
def test_a_kernel_of_each_kind_compiles_for_sm_80():
    compiled = [line.split()[0] for line in run_module("tests.gpu.cross_compile", "sm_80", "sample").splitlines()]
    assert compiled == ["gather", "plain", "small_groups", "depthwise", "stem"]


@pytest.mark.long
@pytest.mark.skipif(not hopper.runs_on(CARDS["sm_90"]), reason="needs a known Triton")
def test_hoppers_kernel_compiles_with_batch_norms_sums():
    assert len(run_module("tests.gpu.cross_compile_links", "sm_90").splitlines()) == 2


@pytest.mark.parametrize("target", TARGETS)
def test_a_bad_entry_of_the_code_cache_is_a_miss_and_other_libraries_keep_tritons(target, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    folders = {"DNNKIT_CACHE_DIR": tmp_path / "ours", "TRITON_CACHE_DIR": tmp_path / "tritons", "TMPDIR": scratch}
    assert run_module("tests.gpu.code_cache_cases", target, **folders).splitlines() == [
        *("first: compiled", "again: loaded", "cut short: compiled", "flipped bit: compiled"),
        *("open to others: compiled", "mended: loaded", "unwritable: compiled", *["capped: compiled"] * 3),
        *("another library's: compiled", "another library's: loaded"),
        *("the user's manager", "another library's: loaded"),
    ]
    assert not list(scratch.glob("dnnkit*"))


def test_a_program_compiles_once_ahead_and_reports_its_error_when_needed(monkeypatch):
    monkeypatch.undo()  # The interpreter compiles nothing ahead.
    threads, card = [], CARDS["sm_90"]
    good, bad = (Program(kernel=SimpleNamespace, arguments={}, count=1, warps=warps) for warps in (1, 2))

    def compile_in_name_only(card, kernel, arguments, warps, *options):
        threads.append(threading.current_thread())
        return SimpleNamespace(metadata=SimpleNamespace(shared=1 // (2 - warps)))

    monkeypatch.setattr(program, "_compile", compile_in_name_only)
    monkeypatch.setattr(Program, "ordered", ())
    for each in (good, good, bad):
        each.compile_ahead(card)
    for thread in threading.enumerate():
        if thread.name == "dnnkit compiler":
            thread.join()
    good.compile(card)
    assert len(threads) == 2 and threading.current_thread() not in threads
    with pytest.raises(ZeroDivisionError):
        bad.compile(card)


def test_kernels_that_compile_side_by_side_leave_the_warning_filters_alone(monkeypatch):
    class Source:
        """As Triton 3.6's. The first to begin ends first, so each would restore the filters of the one before."""

        def __init__(self, *arguments):
            pass

        def make_ir(self, warps):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", f"kernel {warps}")
                time.sleep(0.02 * warps)

    monkeypatch.setattr(program, "ASTSource", Source)
    monkeypatch.setattr(program.cached_code, "compiled", lambda s, target, options: s.make_ir(options["num_warps"]))
    kernel, before = SimpleNamespace(is_gluon=lambda: False, arg_names=()), list(warnings.filters)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda warps: program._compile(CARDS["sm_90"], kernel, (), warps, 1, True, None), (1, 2, 4)))
    assert warnings.filters == before


@pytest.mark.parametrize(
    ("reason", "hint"),
    [
        ("CUDA error 901: operation failed due to a previous error during capture", "once before.*thread_local"),
        ("CUDA error 700: an illegal memory access was encountered", "DNNKIT_DEBUG=1"),
    ],
)
def test_a_failed_launch_says_what_to_try(reason, hint):
    with pytest.raises(dk.DeviceError, match=f"{reason}, on launching `conv`.*{hint}"):
        raise launch.fault(RuntimeError(reason), "conv")


@pytest.mark.parametrize("size", ["global_scratch_size", "profile_scratch_size"])
def test_a_kernel_that_needs_tritons_scratch_is_refused(size):
    """Our launcher passes null pointers for it."""
    compiled = SimpleNamespace(name="needy", metadata=SimpleNamespace(**{size: 128}))
    with pytest.raises(dk.Unsupported, match="needy needs scratch memory"):
        CudaLauncher(SimpleNamespace(compile=lambda card: compiled), CARDS["sm_90"])


@pytest.mark.parametrize(
    ("target", "version", "offered"),
    [("sm_90", "3.6.0", True), ("sm_90", "3.60.0", False), ("sm_90", "4.0.0", False), ("sm_80", "3.6.0", False)],
)
def test_gluon_is_offered_only_on_hopper_with_a_known_triton(target, version, offered, monkeypatch):
    monkeypatch.setattr(triton, "__version__", version)
    assert bool(hopper.variants(problem((8, 64, 28, 28), (64, 64, 3, 3), "float16"), CARDS[target])) == offered
