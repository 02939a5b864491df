"""Compiled kernels on disk: a bad entry is a miss, and a failed write is not an error."""

import pytest

from dnnkit.backends.cpu import code_cache
from tests.cpu.scripts import finish, run, start

CALL = """
    import sys
    import numpy as np
    import dnnkit as dk
    assert not {"llvmlite", "torch", "triton"} & set(sys.modules)
    x, w = np.arange(1, 10, dtype="f4").reshape(1, 1, 3, 3), np.float32([1, 2, 3, 4, 0, 1, 0, 0]).reshape(2, 1, 2, 2)
    assert dk.conv(x, w).ravel().tolist() == [37, 47, 67, 77, 2, 3, 5, 6]
    print("compiled" if "llvmlite" in sys.modules else "loaded", end="")
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DNNKIT_CACHE_DIR", str(tmp_path))
    return tmp_path / "cpu"


def test_a_later_process_does_not_load_the_compiler(cache):
    assert [run(CALL), run(CALL)] == ["compiled", "loaded"]


@pytest.mark.parametrize("kept", [0, 0.5])
def test_entries_cut_short_are_replaced(cache, kept):
    run(CALL)
    for path in cache.iterdir():
        path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    assert [run(CALL), run(CALL)] == ["compiled", "loaded"]


def test_a_folder_that_cannot_be_written(cache):
    cache.write_text("a file in its place stops even root")
    assert run(CALL) == "compiled"


def test_four_processes_share_an_empty_folder(cache):
    for process in [start(CALL) for _ in range(4)]:
        finish(process)
    assert run(CALL) == "loaded"


def test_any_flipped_bit_is_a_miss(cache):
    code_cache.write("kernel", b"some code")
    assert code_cache.read("kernel") == b"some code"
    (path,) = cache.iterdir()
    entry = path.read_bytes()
    for bit in range(8 * len(entry)):
        path.write_bytes((int.from_bytes(entry) ^ 1 << bit).to_bytes(len(entry)))
        assert code_cache.read("kernel") is None


def test_an_entry_under_another_name_is_a_miss(cache):
    code_cache.write("first", b"one")
    (first,) = cache.iterdir()
    code_cache.write("second", b"two")
    (second,) = set(cache.iterdir()) - {first}
    first.replace(second)
    assert code_cache.read("second") is None


def test_entries_are_private_and_one_that_others_can_write_is_not_trusted(cache):
    code_cache.write("kernel", b"some code")
    (path,) = cache.iterdir()
    assert not (path.stat().st_mode | cache.stat().st_mode) & 0o077
    path.chmod(0o666)
    assert code_cache.read("kernel") is None


def test_nothing_is_written_once_the_source_has_changed(cache, monkeypatch):
    monkeypatch.setitem(code_cache._STAMPS, max(code_cache._STAMPS), (0, 0))
    code_cache.write("kernel", b"some code")
    assert not cache.exists()


def test_the_cache_is_bounded_and_leaves_other_files_alone(cache, monkeypatch):
    monkeypatch.setattr(code_cache, "MOST_ENTRIES", 8)
    cache.mkdir()
    (cache / "notes.txt").touch()
    for index in range(30):
        code_cache.write(str(index), b"some code")
    assert 2 < len(list(cache.iterdir())) <= 9
    assert (cache / "notes.txt").exists()
