"""The search and the profiler's gradients on a real card, which alone can time them."""

import json

import pytest

import dnnkit as dk
from dnnkit.dispatch.algorithm import Kernel
from dnnkit.dispatch.primitive import Primitive
from dnnkit.dispatch.tuning import search

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card"),
    pytest.mark.filterwarnings("error::dnnkit.TuningWarning"),
]


@pytest.fixture(autouse=True)
def _little_time_for_variants(monkeypatch):
    monkeypatch.setitem(search.TIME_ALLOWED, "gpu", 2)


def normal(*shape, dtype=torch.float16):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to("cuda", dtype)
    return dk.channels_last(values) if len(shape) > 1 else values


CALLS = {
    "forward": lambda: (dk.conv, (normal(4, 64, 14, 14), dk.pack(normal(64, 64, 3, 3))), {"padding": 1}),
    "weights": lambda: (
        dk.conv_backward_weights,
        (normal(4, 64, 14, 14), normal(4, 64, 14, 14), (64, 64, 1, 1)),
        {"out": normal(64, 64, 1, 1, dtype=torch.float32), "blend": (1, 1)},
    ),
    "batch_norm_on_an_unaligned_view": lambda: (
        dk.batch_norm_training,
        (normal(4, 33, 14, 14, dtype=torch.bfloat16)[:, 1:],),
        {"running_mean": normal(32, dtype=torch.float32), "activation": "relu"},
    ),
}


@pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)
def test_find_times_on_the_card_and_auto_takes_the_winner(store, make):
    function, args, kwargs = make()
    tensors = [each for each in (*args, *kwargs.values()) if torch.is_tensor(each)]
    before = [each.clone() for each in tensors]

    winner = dk.find(function, *args, **kwargs)[0]

    planned, (entry,) = dk.plan(function, *args, **kwargs), json.loads(store.read_text())["entries"]
    assert (planned.algorithm, planned.variant) == (winner.algorithm, winner.variant)
    assert (entry["machine"], entry["seconds"]) == (
        torch.cuda.get_device_name(),
        pytest.approx(winner.seconds, rel=1e-3),
    )
    assert all(map(torch.equal, tensors, before))


def test_a_kernel_that_does_nothing_is_discarded_on_the_card(store, monkeypatch):
    monkeypatch.setattr(Primitive, "build", lambda *_: Kernel(lambda arrays, at: None, 0))
    function, args, kwargs = CALLS["forward"]()

    with pytest.warns(dk.TuningWarning, match="wrong result"):
        assert dk.find(function, *args, **kwargs)[0].seconds is None


def test_the_gradients_are_raced_against_cudnn(dnnkit):
    layer = "conv --input 4,64,14,14 --weight 64,64,3,3 --padding 1 --device cuda --dtype float16"

    run = dnnkit(f"profile {layer} --direction data,weights --against torch --json")

    assert [(row["primitive"], row["status"]) for row in run.rows] == [
        ("conv_backward_data", "passed"),
        ("conv_backward_weights", "passed"),
    ]
    for row in run.rows:
        assert [(each["variant"], each["status"]) for each in row["peers"]] == [
            ("cudnn channels_last", "passed"),
            ("cudnn contiguous", "passed"),
        ]
        assert None not in (row["seconds"], row["launch_seconds"], row["ratio"])
