"""The CPU kernels of recurrent layers."""

import threading
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_array_equal

import dnnkit as dk
from dnnkit.backends.cpu import code, targets
from dnnkit.core.dtypes import DTYPES
from dnnkit.ops.rnn.api import BACKWARD, RNN
from dnnkit.ops.rnn.cpu import standard
from tests.conv_cases import relative_error
from tests.cpu.variants import ISAS
from tests.rnn_cases import CASES, CELLS, DEEP, ODD, Case, check, draw, forward_arguments, named_gradients, random_cases

TRAINED = Case(steps=5, batch=20, inputs=24, hidden=100, bidirectional=True, lengths=(5, 1, 4, 0, 3) * 4)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_named_cases(case):
    check(case)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("isa", ISAS[:-1])
def test_each_type_at_each_instruction_set(isa, dtype):
    """The cells take turns. The thorough profile tries every one."""
    cells = list(CELLS.values())[1:]
    turn = (ISAS.index(isa) * len(DTYPES) + list(DTYPES).index(dtype)) % len(cells)
    with dk.config(max_isa=isa):
        for cell in cells if settings.default.max_examples > 100 else [cells[turn]]:
            check(ODD.but(dtype=dtype, lengths=DEEP.lengths, biases=(), **cell))


@settings(max_examples=settings.default.max_examples // 20)
@given(random_cases())
def test_random_cases(case):
    check(case)


@pytest.mark.parametrize("case", [DEEP, DEEP.but(bidirectional=False, layers=3)], ids=["bidirectional", "three_layers"])
def test_stretches_shorter_than_the_sequence(case, monkeypatch):
    monkeypatch.setattr(standard, "STRETCH_ROWS", 10)
    with dk.config(threads=5):  # which no other test has a plan for
        check(case.but(steps=5, lengths=(2, 5, 0, 1, 3)))


@pytest.mark.parametrize(
    "changes",
    [{"layers": 3, "dropout": 0.5}, {"bidirectional": True, "skip_input": True}, {"layout": "channel_slice"}],
    ids=["three_layers", "both_directions", "slices"],
)
def test_sequences_of_whole_vectors_are_used_where_they_lie(changes):
    check(Case(steps=5, batch=70, **changes))  # two stretches


def test_sums_of_several_segments_and_units_of_several_blocks():
    check(Case(cell="tanh", steps=2, batch=100, inputs=530, hidden=530))


def train(case, values):
    result = dk.rnn(**forward_arguments(case, values), training=True)
    gradients = named_gradients(dk.rnn_backward(values["dy"], result.saved, values["dh"], values.get("dc")))
    return b"".join(each.tobytes() for each in (*result[:2], *gradients.values()))


@pytest.mark.parametrize("cell", ["lstm", "reset_first"])
def test_the_bits_do_not_depend_on_the_threads(cell):
    case, results = TRAINED.but(**CELLS[cell]), set()
    for threads in (1, 2, 3, 8):
        with dk.config(threads=threads):
            results |= {train(case, draw(case)) for _ in range(2)}

    assert len(results) == 1


def test_callers_share_a_plan():
    values, results = draw(TRAINED), []
    callers = [threading.Thread(target=lambda: results.append(train(TRAINED, values))) for _ in range(4)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()

    assert results == [train(TRAINED, values)] * 4


@pytest.mark.parametrize(
    "case",
    [ODD, ODD.but(cell="gru", batch=1), ODD.but(dtype="bfloat16", wide_states=True)],
    ids=["lstm", "gru", "wide"],
)
def test_a_stream_in_pieces_has_the_bits_of_one_call(case):
    case = case.but(steps=9, layers=2)
    arguments, pieces = forward_arguments(case, draw(case)), []
    whole = dk.rnn(**arguments)
    for x in np.split(arguments["x"], [1, 1, 7]):
        y, arguments["h0"], arguments["c0"], _ = dk.rnn(**arguments | {"x": x})
        pieces.append(y)

    assert_array_equal(np.concatenate(pieces), whole.y)
    assert_array_equal(arguments["h0"], whole.h)


def test_inference_takes_no_more_workspace_for_a_longer_sequence():
    def workspace(steps, **changes):
        case = ODD.but(**changes)
        x = np.broadcast_to(np.zeros(case.inputs, np.float32), (steps, case.batch, case.inputs))
        with dk.config(threads=1):
            return dk.plan(dk.rnn, **forward_arguments(case, draw(case)) | {"x": x}).workspace_bytes

    assert workspace(10**3, layers=3) == workspace(10**7, layers=3)
    assert workspace(10**3, bidirectional=True) == workspace(10**7, bidirectional=True)
    short, long = (workspace(steps, layers=2, bidirectional=True) for steps in (10**3, 10**3 + 1))
    assert 0 < long - short <= ODD.batch * (2 * ODD.hidden * 4 + 3 * 64)  # a step between the layers, with padding


def test_a_workspace_limit_shortens_the_stretches():
    case = ODD.but(steps=40)
    arguments = forward_arguments(case, draw(case))
    limit = dk.plan(dk.rnn, **arguments).workspace_bytes // 2
    with dk.config(workspace_limit=limit):
        plan, y = dk.plan(dk.rnn, **arguments), dk.rnn(**arguments).y

    assert plan.workspace_bytes <= limit
    assert_array_equal(y, dk.rnn(**arguments).y)


def test_the_reserve_serves_another_instruction_set():
    case = ODD.but(lengths=DEEP.lengths, biases=())
    values = draw(case)
    saved = dk.rnn(**forward_arguments(case, values), training=True).saved
    with dk.config(max_isa="portable"):
        found = dk.rnn_backward(values["dy"], saved).dx

    assert relative_error(found, dk.rnn_backward(values["dy"], saved, algorithm="reference").dx) < 1e-6


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gates_are_accurate_from_tiny_inputs_to_infinite_ones(dtype):
    sizes = np.array([0, *np.geomspace(1e-30, 80, 500), 1e4, np.inf], dtype)
    x = np.concatenate([sizes, -sizes, [np.nan]], dtype=dtype).reshape(1, -1, 1)
    w_hh, steps = np.zeros((3, 1), dtype), 8 * np.finfo(dtype).eps

    tanh = dk.rnn(x, [(None, w_hh[:1])], cell="tanh", skip_input=True).y
    gru = dk.rnn(x, [(None, w_hh)], np.full_like(x, 3), cell="gru", skip_input=True).y

    with np.errstate(over="ignore"):
        z, n = 1 / (1 + np.exp(-x.astype(np.float64))), np.tanh(x.astype(np.float64))
    np.testing.assert_allclose(tanh, n, rtol=steps)
    np.testing.assert_allclose(gru, 3 * z + (1 - z) * n, rtol=0, atol=steps)


def test_the_other_architecture_has_no_undefined_symbol(monkeypatch):
    """A plan compiles and links its kernels, but runs none."""
    values, kernels = draw(case := ODD.but(dtype="float16", layers=2, dropout=0.5)), []
    arguments = forward_arguments(case, values) | {"training": True}
    saved, load = dk.rnn(**arguments).saved, code.load
    other = next(family[1] for name, family in targets.FAMILIES.items() if name != targets.baseline().architecture)
    monkeypatch.setattr(targets, "current", lambda dtype: other)
    monkeypatch.setattr(code, "load", lambda kernel: kernels.append(kernel) or load(kernel))
    for primitive in (RNN, BACKWARD):
        monkeypatch.setitem(vars(primitive), "runners", OrderedDict())

    dk.plan(dk.rnn, **arguments)
    dk.plan(dk.rnn_backward, values["dy"], saved)

    assert {"Recurrence", "Reversal", "Tiled", "SingleRow"} <= {type(kernel).__name__ for kernel in kernels}
    assert all(other.architecture in repr(kernel) for kernel in kernels)


def test_the_states_of_a_narrow_network_reach_its_weights_gradient_unrounded():
    """They are 1 + bias and 2 + bias, which float16 cannot hold, and all but the bias cancels."""
    x, dy = (np.array(values, np.float16).reshape(3, 1, 1) for values in ([1, 2, 0], [0, 2, -1]))
    one, bias = np.ones((1, 1), np.float16), np.full(1, 2**-13, np.float16)
    saved = dk.rnn(x, [(one, 0 * one, bias, None)], cell="relu", training=True).saved
    assert dk.rnn_backward(dy, saved).dweights[0][1] == bias
