"""Profiling recurrent networks and matrix products."""

import pytest

RACED = {
    "rnn --cell lstm --input 4,3,8 --layers 2 --bidirectional --ragged --states": {"torch", "onnxruntime"},
    "rnn --cell lstm --input 4,3,8 --peepholes --biases 1": {"onnxruntime"},
    "rnn --cell gru --input 4,3,8 --reset-first": {"onnxruntime"},
    "rnn --cell relu --input 4,3,8 --training --batch-first": {"torch"},
    "rnn_backward --cell lstm --input 4,3,8 --ragged --bidirectional": {"torch"},
    "rnn_backward --cell lstm --input 4,3,8 --peepholes --skip-input --drops --layers 2": set(),
    "matmul --input 4,8 --weight 8,5 --bias --activation relu": {"torch", "onnxruntime", "numpy"},
}


@pytest.mark.parametrize(("line", "peers"), RACED.items())
def test_every_peer_that_has_the_mode_agrees(dnnkit, monkeypatch, line, peers):
    monkeypatch.setattr("dnnkit.profiler.peers.numpy_blas.hold_threads", lambda: None)

    (row,) = dnnkit(f"profile {line} --against all --no-time --json").rows

    assert row["status"] == "passed"
    assert {each["peer"] for each in row["peers"] if each["status"] == "passed"} == peers
    assert not [each for each in row["peers"] if each["status"] == "failed"]
    assert dnnkit(f"profile {row['problem']} --list --json").rows[0]["problem"] == row["problem"]


@pytest.mark.parametrize(
    ("selection", "count", "flag"),
    [
        ("rnn", 36, "--input 50,"),
        ("rnn --match gru.h256.n32 --dtype float16 --bidirectional", 3, "--dtype float16 --bidirectional"),
        ("rnn --training --batch-size 5", 4, "--training"),
        ("linear-layers --match m1$", 3, "matmul --input 1,"),
    ],
)
def test_the_suites_list_their_layers(dnnkit, selection, count, flag):
    rows = dnnkit(f"profile {selection} --list --json").rows

    assert len(rows) == count
    assert all(flag in row["problem"] for row in rows)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rnn --cell lstm", "needs both --cell and --input"),
        ("rnn_backward", "needs both --cell and --input"),
        ("rnn --cell lstm --input 3,4", "--input must be T,N,C"),
        ("rnn --cell elman --input 3,4,5", "--cell must be one of"),
        ("rnn --cell gru --input 3,4,5 --layers 0", "--layers must be at least 1"),
    ],
)
def test_bad_flags_are_named(dnnkit, line, message):
    run = dnnkit(f"profile {line}")

    assert run.status == 2
    assert message in run.err
