import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import dnnkit as dk
from dnnkit.dispatch.tuning import search
from tests.cpu.scripts import run
from tests.profiler.common import misses_a_store, slightly_off
from tests.profiler.scripted import USUAL, Tile, W, X, chosen

pytestmark = pytest.mark.filterwarnings("error::dnnkit.TuningWarning")
LAYER = "conv --input 1,4,6,6 --weight 4,4,3,3 --layout contiguous --no-pack"


def test_each_algorithm_is_listed_by_its_fastest_variant(script):
    found = dk.find(dk.conv, X, W)

    assert [(each.algorithm, each.variant, each.seconds, each.workspace_bytes, each.why_not) for each in found] == [
        ("winograd", "F4", 1e-3, 1000, None),
        ("gemm", "rows", 2e-3, 100, None),
        ("direct", "narrow", 4e-3, 0, None),
        ("implicit_gemm", None, None, None, "has no kernel for cpu"),
        ("fft", None, None, None, "has no kernel for cpu"),
    ]
    assert "4.4 times behind" in found[2].variants[1].why_not


def test_a_call_that_was_already_planned_takes_the_winner(script):
    dk.conv(X, W)
    frozen = dk.plan(dk.conv, X, W)
    assert script.latest.variant == "narrow"

    dk.find(dk.conv, X, W)

    dk.conv(X, W)
    assert script.latest.variant == "F4"
    frozen(X, W)
    assert script.latest.variant == "narrow"


def test_naming_an_algorithm_pins_its_fastest_variant(script):
    (found,) = dk.find(dk.conv, X, W, algorithm="ALGO_1")

    assert (found.variant, chosen(), chosen(algorithm="direct"), chosen(algorithm="gemm")) == ("wide",) * 3 + ("rows",)


@pytest.mark.parametrize("data", [0, np.nan, np.inf])
@pytest.mark.parametrize("wrong", [slightly_off, misses_a_store, lambda out, y: out.fill(0)])
def test_a_wrong_kernel_is_discarded_whatever_the_callers_data(script, wrong, data):
    script.install(*USUAL[:3], replace(USUAL[3], store=wrong))

    with pytest.warns(dk.TuningWarning, match=r"winograd \(F4\) gave a wrong result"):
        found = {each.algorithm: each for each in dk.find(dk.conv, X * data, W * data)}

    assert found["winograd"].seconds is None
    assert chosen() == "rows"


def test_a_kernel_that_cannot_run_is_passed_over(script):
    def exhausted(out, y):
        raise MemoryError

    script.install(replace(USUAL[0], store=exhausted), *USUAL[2:])

    assert {each.algorithm: each.why_not for each in dk.find(dk.conv, X, W)}["direct"] == "could not run: out of memory"
    assert chosen() == "F4"


def test_hopeless_candidates_are_not_compiled(script):
    script.install(
        Tile("direct", "likely", 1, 1),
        Tile("direct", "far", 3, 0),
        Tile("gemm", "behind", 4, 4),
        Tile("fft", "lost", 50, 0),
    )

    found = dk.find(dk.conv, X, W)

    assert script.built == ["likely", "behind"]
    assert found[2].why_not == "was not tried: the cost model puts it 50.0 times behind"


def test_an_untried_algorithm_goes_before_a_variant_that_looks_a_little_faster(script):
    script.install(Tile("direct", "first", 1, 1), Tile("direct", "second", 1.1, 1), Tile("gemm", "other", 1.8, 1))

    dk.find(dk.conv, X, W)

    assert script.built == ["first", "other", "second"]


def test_without_time_it_tries_only_each_algorithm_and_the_stored_winner(script):
    script.install(*USUAL[:2], Tile("direct", "third", 1.15e-3, 3.5e-3), replace(USUAL[2], seconds=1))
    dk.find(dk.conv, X, W)
    script.built.clear()
    search.TIME_ALLOWED["cpu"] = 0

    assert dk.find(dk.conv, X, W)[0].variant == "wide"
    assert sorted(script.built) == ["narrow", "rows", "wide"]


@pytest.mark.parametrize(
    ("settings", "reason"), [({"transforms": False}, "transforms=False"), ({"workspace_limit": 500}, "1000 bytes")]
)
def test_settings_that_rule_out_the_winner_have_a_winner_of_their_own(script, settings, reason):
    dk.find(dk.conv, X, W)
    with dk.config(**settings):
        assert chosen() == "narrow"
        assert reason in {each.algorithm: each.why_not for each in dk.find(dk.conv, X, W)}["winograd"]
        assert chosen() == "rows"
    assert chosen() == "F4"


@pytest.mark.parametrize("settings", [{"threads": 7}, {"workspace_limit": 1000}, {"flush_subnormals": True}], ids=str)
def test_other_settings_keep_the_winner(script, settings):
    with dk.config(threads=1):
        dk.find(dk.conv, X, W)
    with dk.config(**settings):
        assert chosen() == "F4"


def test_a_winner_is_for_one_whole_problem_however_it_is_spelled(script):
    torch = pytest.importorskip("torch")
    dk.find(dk.conv, X, W, padding="same")

    assert chosen(torch.from_numpy(X), torch.from_numpy(W), padding=[1, (1, 1)], out=torch.empty(1, 4, 6, 6)) == "F4"
    for x, w in ((X, dk.pack(W)), (dk.channels_last(X), W), (X[..., ::-1], W), (X.astype(float), W.astype(float))):
        assert chosen(x, w, padding=1) == "narrow"
    assert chosen(padding=1, activation="relu") == chosen(padding=1, padding_mode="reflect") == "narrow"
    with dk.config(max_isa="portable"):
        assert chosen(padding=1) == "narrow"


def test_a_winner_that_is_no_longer_offered_leaves_the_choice_to_the_model(script):
    dk.find(dk.conv, X, W)

    script.install(*USUAL[:3], replace(USUAL[3], variant="F6"))

    assert chosen() == "narrow"
    with dk.config(search=True):
        assert chosen() == "F6"


def test_nothing_is_timed_unless_search_is_on_and_then_once(script, store):
    def convolve(threads):
        with dk.config(search=True, threads=threads):
            return dk.conv(X, W)

    dk.conv(X, W)
    with dk.config(search=True):
        dk.conv(X, W, algorithm="gemm")
    assert not store.parent.exists()
    script.built.clear()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(convolve, range(1, 5)))

    assert all(np.all(y == 36) for y in results)
    assert sorted(script.built) == ["F4"] * 5 + ["narrow", "rows"]


@pytest.mark.parametrize(
    ("arguments", "options", "error", "named"),
    [
        ((np.convolve, X, W), {}, dk.InvalidArgument, "a primitive"),
        ((dk.conv, X), {}, dk.InvalidArgument, "'w'"),
        ((dk.conv, X, W), {"stride": 0}, dk.InvalidArgument, "stride"),
        ((dk.conv, X, W), {"algorithm": "reference"}, dk.InvalidArgument, "reference"),
        ((dk.conv, X, W), {"algorithm": "fft"}, dk.Unsupported, "fft"),
        ((dk.quantize, X, -1.0, 0, "int8"), {}, dk.InvalidArgument, "scale"),
    ],
)
def test_a_bad_call_is_refused_and_nothing_is_stored(script, store, arguments, options, error, named):
    with pytest.raises(error, match=named):
        dk.find(*arguments, **options)
    assert not store.exists()


def test_a_later_process_takes_the_winner_and_loads_no_search(store):
    start = """
        import sys, numpy as np, dnnkit as dk
        x, w = np.ones((1, 16, 8, 8), "f4"), np.ones((16, 16, 3, 3), "f4")
        """
    report = "print(dk.plan(dk.conv, x, w).algorithm, 'dnnkit.dispatch.tuning.search' in sys.modules)"

    assert run(start + "dk.find(dk.conv, x, w, algorithm='implicit_gemm');" + report) == "implicit_gemm True\n"
    assert run(start + report) == "implicit_gemm False\n"


def test_the_variable_turns_search_on_and_without_it_no_store_is_loaded(store):
    program = """
        import sys, numpy as np, dnnkit as dk
        dk.batch_norm(np.ones((2, 4), "f4"))
        print("dnnkit.dispatch.tuning.store" in sys.modules)
    """

    assert (run(program), store.exists()) == ("False\n", False)
    assert (run(program, DNNKIT_SEARCH="1"), store.exists()) == ("True\n", True)


def test_tune_stores_what_a_program_then_finds(script, dnnkit):
    (row,) = dnnkit(f"tune {LAYER} --json").rows

    assert (row["variant"], row["model_variant"], row["model_ratio"]) == ("F4", "narrow", 4)
    assert {"algorithm": "gemm", "variant": "rows", "seconds": 2e-3, "estimate": 1.2e-3}.items() <= row["candidates"][
        1
    ].items()
    assert chosen() == "F4"


def test_a_dry_run_compares_over_a_suite_whatever_is_stored(script, dnnkit, store):
    suite = "tune mobilenet_v2 --match b1[45].depthwise"
    assert "2 stored" in dnnkit(f"{suite} --algorithm gemm").out
    before = store.read_bytes()

    tuned = dnnkit(f"{suite} --dry-run")

    assert "2 layers: geometric mean 4.000x" in tuned.out
    assert store.read_bytes() == before
    assert [entry["algorithm"] for entry in json.loads(before)["entries"]] == ["gemm"] * 2


def test_tune_reports_a_wrong_kernel_and_one_that_declines(script, dnnkit):
    script.install(*USUAL[:3], replace(USUAL[3], store=slightly_off))

    tuned = dnnkit(f"tune {LAYER}")

    assert tuned.status == 1
    assert "winograd (F4) gave a wrong result" in tuned.out
    assert chosen() == "rows"
    assert dnnkit(f"tune {LAYER} --algorithm fft --json").rows[0]["status"] == "unsupported"
