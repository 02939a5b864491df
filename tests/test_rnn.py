"""The interface of recurrent layers: what they take, give and refuse."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import dnnkit as dk
from tests.rnn_cases import DEEP, ODD, draw, forward_arguments

VALUES = draw(DEEP)
CALL = forward_arguments(DEEP, VALUES)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def with_weight(number, field, array):
    weights = [list(own) for own in CALL["weights"]]
    weights[number][field] = array
    return {"weights": weights}


REFUSED = {
    "w_ih": (with_weight(3, 0, ones(76, 19)), r"w_ih of layer 1, reverse direction must have shape \(76, 38\)"),
    "w_hh": (with_weight(2, 1, ones(76, 20)), r"w_hh of layer 1, forward direction .* got \(76, 20\)"),
    "bias": (with_weight(1, 3, ones(75)), r"b_hh of layer 0, reverse direction must have shape \(76,\)"),
    "no_matrix": (with_weight(1, 0, None), "w_ih of layer 0, reverse direction must be an array"),
    "no_array": (with_weight(1, 2, [1.0]), r"b_ih in weights\[1\] must be a NumPy array"),
    "weight_type": (with_weight(0, 1, ones(76, 19, dtype="f8")), "w_hh of layer 0, forward direction has type float64"),
    "another_cell": ({"cell": "gru", "c0": None}, r"w_hh of layer 0.*\(57, 19\), for a gru cell"),
    "unknown_cell": ({"cell": ["lstm"]}, "cell must be one of relu, tanh, lstm, gru"),
    "odd_count": ({"weights": CALL["weights"][:3]}, "3 entries.*layer 1, reverse direction is missing"),
    "too_few_layers": ({"weights": CALL["weights"][:2]}, r"h0 must have shape \(2, 5, 19\), since weights has 1 layer"),
    "no_layers": ({"weights": []}, "an entry for each layer and direction; got none"),
    "flat_weights": ({"weights": CALL["weights"][0]}, r"weights\[0\], for layer 0, forward direction, must be \(w_ih"),
    "negative_length": ({"lengths": [1, 1, -1, 1, 1]}, r"lengths\[2\] is -1"),
    "long_length": ({"lengths": np.array([1, 4, 1, 1, 1])}, r"lengths\[1\] is 4, and must be from 0 to the 3 steps"),
    "too_few_lengths": ({"lengths": [1, 2]}, "one for each of 5 sequences"),
    "fractional_lengths": ({"lengths": [1.5] * 5}, "lengths must be integers"),
    "skip_input": ({"skip_input": True}, "skip_input .* layer 0, so x needs 19 features, the hidden size; got 7"),
    "unbatched": ({"x": ones(3, 7)}, "x must have dimensions T, N, C"),
    "packed_x": ({"x": dk.pack(VALUES["x"])}, "x comes from dk.pack"),
    "state_type": ({"c0": ones(4, 5, 19, dtype="f8")}, "c0 has type float64"),
    "peephole_count": ({"peepholes": [ones(57)]}, "an entry for each of the 4 in weights; got 1"),
    "peephole_shape": ({"peepholes": ones(4, 19)}, r"peepholes of layer 0.*\(3, 19\) or \(57,\)"),
    "dropout": ({"dropout": 1.5}, "dropout must be from 0 to 1"),
    "seed": ({"seed": -1}, "seed must be at least 0"),
    "switch": ({"training": 1}, "training must be True or False"),
    "out_shape": ({"out": ones(3, 5, 19)}, r"out must have shape \(3, 5, 38\)"),
}


@pytest.mark.parametrize(("changes", "message"), REFUSED.values(), ids=REFUSED)
def test_bad_input_is_refused_by_name(changes, message):
    out = np.zeros_like(VALUES["dy"])
    with pytest.raises(dk.InvalidArgument, match=message):
        dk.rnn(**CALL | {"out": out} | changes)

    assert not out.any()


@pytest.mark.parametrize("name", ["c0", "peepholes"])
def test_only_an_lstm_has_c0_and_peepholes(name):
    extra = {"c0": ones(1, 1, 2), "peepholes": [ones(6)]}[name]
    with pytest.raises(dk.InvalidArgument, match=f"{name} (is|are) for an LSTM, but the cell is tanh"):
        dk.rnn(ones(1, 1, 2), [(ones(2, 2), ones(2, 2))], cell="tanh", **{name: extra})


def test_backward_refuses_by_name():
    saved, dy = dk.rnn(**CALL, training=True).saved, VALUES["dy"]
    for arguments, message in (
        ((dy, dk.rnn(**CALL).saved), "saved is None, as from an inference call; pass training=True"),
        ((dy, (saved,)), "saved must be the last result of dk.rnn"),
        ((dy[1:], saved), r"dy must have shape \(3, 5, 38\)"),
        ((dy, saved, ones(2, 5, 19)), r"dh must have shape \(4, 5, 19\)"),
    ):
        with pytest.raises(dk.InvalidArgument, match=message):
            dk.rnn_backward(*arguments)
    with pytest.raises(dk.InvalidArgument, match="out overlaps x"):
        dk.rnn_backward(dy, saved, out=VALUES["x"])


def test_a_modules_weights_go_in_as_they_are():
    module, x = torch.nn.GRU(7, 19, 2, batch_first=True), torch.randn(5, 3, 7)
    with pytest.raises(dk.InvalidArgument, match="requires a gradient"):
        dk.rnn(x, module.all_weights, cell="gru", batch_first=True)
    with torch.no_grad():
        result = dk.rnn(x, module.all_weights, cell="gru", batch_first=True, lengths=torch.full((5,), 3))

        torch.testing.assert_close(result[:2], module(x))
    assert result.y.is_contiguous()
    assert result[2:] == (None, None)


def test_gradients_have_the_form_of_the_weights():
    case = ODD.but(biases=(), peepholes=True)
    values = draw(case)

    gradients = dk.rnn_backward(values["dy"], dk.rnn(**forward_arguments(case, values), training=True).saved)

    assert len(gradients) == 4
    assert [[each.shape for each in own] for own in gradients.dweights] == [[(76, 7), (76, 19)]]
    assert [each.shape for each in gradients.dpeepholes] == [(57,)]


def test_saved_outlives_its_call_and_serves_any_algorithm_again():
    lengths, dy = np.array(DEEP.lengths), VALUES["dy"]
    y, _, _, saved = dk.rnn(**CALL | {"lengths": lengths}, training=True)
    by_reference = dk.rnn(**CALL, training=True, algorithm="reference").saved
    first = dk.rnn_backward(dy, saved).dx
    y[...], lengths[...] = np.nan, 0

    for each in (saved, pickle.loads(pickle.dumps(saved)), by_reference):
        assert_array_equal(dk.rnn_backward(dy, each).dx, first)
    assert_allclose(dk.rnn_backward(dy, saved, algorithm="reference").dx, first, atol=1e-5)


def test_dropout_acts_only_in_training_and_takes_a_fresh_seed():
    call = CALL | {"dropout": 0.5, "seed": None}
    first, second = (dk.rnn(**call, training=True) for _ in range(2))

    assert not np.array_equal(first.y, second.y)
    assert_array_equal(dk.rnn(**call | {"seed": first.saved.seed}, training=True).y, first.y)
    assert_array_equal(dk.rnn(**call).y, dk.rnn(**CALL).y)


def test_dropout_between_layers_is_dk_dropout():
    x, weights, options = np.nan_to_num(VALUES["x"]), CALL["weights"], {"cell": "lstm", "bidirectional": True}

    between = dk.dropout(dk.rnn(x, weights[:2], **options).y, 0.5, seed=3).y

    stacked = dk.rnn(x, weights, **options, dropout=0.5, seed=3, training=True).y
    assert_array_equal(stacked, dk.rnn(between, weights[2:], **options).y)


def test_a_plan_takes_new_weights_and_lengths():
    x, weights, options = np.nan_to_num(VALUES["x"]), CALL["weights"], {"cell": "lstm", "bidirectional": True}
    plan = dk.plan(dk.rnn, x, weights, **options, lengths=DEEP.lengths)
    others = [[dk.pack(-each) for each in own] for own in weights]

    assert (plan.algorithm, plan.output_shape) == ("standard", (3, 5, 38))
    assert_array_equal(plan(x, others, lengths=[1] * 5).y, dk.rnn(x, others, **options, lengths=[1] * 5).y)
    with pytest.raises(dk.InvalidArgument, match="planned as"):
        plan(x, weights[:2])
