"""What a process holds levels off. The thorough profile runs the lives at full length."""

import json

import pytest

from tests.effort import THOROUGH
from tests.gpu.subprocesses import run_module

MOST_NEW_BYTES = 4 << 20  # in the last quarter: the allocator still settles just after the plan caches fill
OBJECTS_A_KERNEL = 100  # A tile variant that is new late in life is no leak.

# Steps in a short life and in a full one. Those of `calls` are whole cycles of a plan's bindings.
LIVES = {"shapes": (400, 10_400), "calls": (7_680, 1_024_000), "kernels": (16, 1_000), "models": (0, 10_400)}


def assert_levels_off(life, steps, device="cpu"):
    lines = run_module("tests.long_life", life, str(steps), device).splitlines()
    print(*lines, sep="\n")
    _, halfway, late, end = map(json.loads, lines)
    growth = {name: end[name] - halfway[name] for name in end}
    assert growth["descriptors"] <= 0 and growth["threads"] <= 0
    assert growth["mappings"] <= 8
    assert growth["kernels"] <= (0 if life == "kernels" else 24)
    assert growth["python_blocks"] < min(steps / 4, 2600) + OBJECTS_A_KERNEL * (2 + growth["kernels"])
    assert end["resident_bytes"] - late["resident_bytes"] < MOST_NEW_BYTES


@pytest.mark.long
@pytest.mark.parametrize("life", [life for life, steps in LIVES.items() if steps[THOROUGH]])
def test_on_the_cpu(life):
    assert_levels_off(life, LIVES[life][THOROUGH])


@pytest.mark.gpu
@pytest.mark.skipif(not THOROUGH, reason="compiles for minutes")
@pytest.mark.parametrize("life", ["shapes", "calls"])
def test_on_a_card(life):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a card")
    assert_levels_off(life, LIVES[life][THOROUGH], "cuda")
