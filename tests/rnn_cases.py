"""Recurrent networks to test on every device, and the check of all their results against the reference."""

from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st

import dnnkit as dk
from dnnkit.core.dtypes import DTYPES
from dnnkit.ops.rnn.problem import GATES
from tests.conv_cases import on_cpu, relative_error

LAYOUTS = ("contiguous", "transposed", "channel_slice", "spaced")  # of conv_cases.on_cpu


@dataclass(frozen=True)
class Case:
    cell: str = "lstm"
    steps: int = 4
    batch: int = 3
    inputs: int = 16
    hidden: int = 16
    layers: int = 1
    bidirectional: bool = False
    lengths: tuple[int, ...] | None = None
    biases: tuple[str, ...] = ("b_ih", "b_hh")
    states: tuple[str, ...] = ("h0", "c0", "dh", "dc")  # those that are given
    batch_first: bool = False
    skip_input: bool = False
    peepholes: bool = False
    linear_before_reset: bool = True
    dropout: float = 0.0
    dtype: str = "float32"
    wide_states: bool = False  # float32 beside a 16-bit type
    layout: str = "contiguous"  # of the sequences and the states
    weight_layout: str = "contiguous"
    packed: tuple[str, ...] = ()

    but = replace

    @property
    def directions(self):
        return 1 + self.bidirectional

    @property
    def options(self):
        names = "cell lengths bidirectional batch_first skip_input linear_before_reset dropout"
        return {name: getattr(self, name) for name in names.split()} | {"seed": 2**40 + 7}


BASE = Case()
ODD = Case(steps=3, batch=5, inputs=7, hidden=19)
DEEP = ODD.but(layers=2, bidirectional=True, lengths=(2, 3, 0, 1, 3))
CELLS = {
    "relu": {"cell": "relu"},
    "tanh": {"cell": "tanh"},
    "lstm": {"cell": "lstm"},
    "peepholes": {"cell": "lstm", "peepholes": True},
    "gru": {"cell": "gru"},
    "reset_first": {"cell": "gru", "linear_before_reset": False},
}

CASES = {
    "whole_vectors": BASE,
    **{name: DEEP.but(**cell) for name, cell in CELLS.items()},
    **{f"skip_{name}": DEEP.but(inputs=19, skip_input=True, **CELLS[name]) for name in ("tanh", "lstm", "reset_first")},
    "one_step": ODD.but(steps=1),
    "one_sequence": ODD.but(batch=1, hidden=70),
    "one_sequence_gru": ODD.but(batch=1, hidden=70, cell="gru"),
    "one_feature": ODD.but(inputs=1, hidden=1),
    "many_sequences": ODD.but(batch=70, steps=2),
    "wide": BASE.but(steps=2, inputs=130, hidden=150),
    "three_layers": ODD.but(layers=3),
    "bidirectional": ODD.but(bidirectional=True),
    "ragged": ODD.but(lengths=(1, 3, 0, 3, 2)),
    "all_short": DEEP.but(lengths=(1, 2, 1, 0, 2)),
    "all_empty": DEEP.but(lengths=(0,) * 5),
    "no_steps": DEEP.but(steps=0, lengths=None),
    "no_sequences": DEEP.but(batch=0, lengths=()),
    "no_states": DEEP.but(states=()),
    "some_states": ODD.but(states=("c0", "dh")),
    "no_biases": ODD.but(biases=()),
    "input_bias": ODD.but(cell="gru", biases=("b_ih",)),
    "recurrent_bias": ODD.but(cell="gru", biases=("b_hh",)),
    "batch_first": DEEP.but(batch_first=True),
    "packed": DEEP.but(packed=("w_ih", "w_hh")),
    "half_packed": ODD.but(cell="gru", packed=("w_hh",)),
    **{layout: DEEP.but(peepholes=True, layout=layout, weight_layout=layout) for layout in LAYOUTS[1:]},
    **{dtype: DEEP.but(dtype=dtype) for dtype in ("float16", "bfloat16", "float64")},
    **{f"gru_{dtype}": ODD.but(cell="gru", dtype=dtype) for dtype in ("float16", "bfloat16", "float64")},
    "wide_states": ODD.but(dtype="bfloat16", wide_states=True, **CELLS["reset_first"]),
    "dropout": ODD.but(layers=3, dropout=0.3),
    "dropout_ragged": DEEP.but(cell="gru", dropout=0.5, batch_first=True),
    "dropout_of_all": ODD.but(layers=2, dropout=1.0),
}


@st.composite
def random_cases(draw):
    steps, batch = draw(st.integers(1, 6)), draw(st.sampled_from((1, 2, 7, 20)))
    hidden, inputs = (draw(st.sampled_from((3, 16, 17, 40, 72))) for _ in range(2))
    skips, dtype = draw(st.integers(0, 4)) == 0, draw(st.sampled_from(("float32", *DTYPES)))
    # A rounded input may fall on the other side of ReLU's kink, and so change a gradient by far more than a rounding.
    cells = [cell for name, cell in CELLS.items() if name != "relu" or DTYPES[dtype].size > 2]

    def some_of(*names):
        return tuple(name for name in names if draw(st.booleans()))

    return Case(
        **draw(st.sampled_from(cells)),
        steps=steps,
        batch=batch,
        inputs=hidden if skips else inputs,
        hidden=hidden,
        layers=draw(st.integers(1, 3)),
        bidirectional=draw(st.booleans()),
        lengths=draw(st.none() | st.tuples(*[st.integers(0, steps)] * batch)),
        biases=some_of("b_ih", "b_hh"),
        states=some_of("h0", "c0", "dh", "dc"),
        batch_first=draw(st.booleans()),
        skip_input=skips,
        dropout=draw(st.sampled_from((0.0, 0.0, 0.25))),
        dtype=dtype,
        layout=draw(st.sampled_from(("contiguous", *LAYOUTS))),
        weight_layout=draw(st.sampled_from(("contiguous", *LAYOUTS))),
        packed=some_of("w_ih", "w_hh"),
    )


def draw(case):
    """The arrays of both calls by name, a weight's with the number of its pass. Padding holds NaN."""
    random, dtype = np.random.default_rng(0), DTYPES[case.dtype]
    hidden, rows, passes = case.hidden, GATES[case.cell] * case.hidden, case.layers * case.directions

    def normal(*shape, deviation=1.0, dtype=dtype):
        return random.normal(0, deviation, shape).astype(dtype.numpy)

    values = {}
    for name, features in (("x", case.inputs), ("dy", case.directions * hidden)):
        sequence = normal(case.steps, case.batch, features)
        for index, length in enumerate(case.lengths or ()):
            sequence[length:, index] = np.nan
        values[name] = sequence.swapaxes(0, 1) if case.batch_first else sequence
    for name in case.states:
        if case.cell == "lstm" or "h" in name:
            values[name] = normal(passes, case.batch, hidden, dtype=dtype.accumulator if case.wide_states else dtype)
    for number in range(passes):
        inputs = case.inputs if number < case.directions else case.directions * hidden
        if number >= case.directions or not case.skip_input:
            values["w_ih", number] = normal(rows, inputs, deviation=inputs**-0.5)
        values["w_hh", number] = normal(rows, hidden, deviation=0.7 * hidden**-0.5)
        values |= {(name, number): normal(rows, deviation=0.3) for name in case.biases}
        if case.peepholes:
            values["peepholes", number] = normal(3 * hidden, deviation=0.5)
    return values


def forward_arguments(case, arrays):
    """Those of `dk.rnn`, by name, from arrays named as by `draw`."""
    passes = range(case.layers * case.directions)

    def weight(name, number):
        array = arrays.get((name, number))
        return dk.pack(array) if name in case.packed and array is not None else array

    fields = ("w_ih", "w_hh", "b_ih", "b_hh")[: 4 if case.biases else 2]
    return case.options | {
        **{name: arrays.get(name) for name in ("x", "h0", "c0")},
        "weights": [[weight(name, number) for name in fields] for number in passes],
        "peepholes": [arrays["peepholes", number] for number in passes] if case.peepholes else None,
    }


def named_gradients(gradients):
    """By the names that `draw` gives to what they are the gradients of."""
    found = dict(zip(("x", "h0", "c0"), gradients))
    for number, own in enumerate(gradients.dweights):
        found |= {(name, number): each for name, each in zip(("w_ih", "w_hh", "b_ih", "b_hh"), own)}
    found |= {("peepholes", number): each for number, each in enumerate(gradients.dpeepholes or ())}
    return {name: each for name, each in found.items() if each is not None}


def results_of(case, values, algorithm, place, fetch, *, backward=True):
    """Inference, training and backward. y and dx go into NaN-filled arrays, whose gaps must stay so."""
    arrays = {
        name: place(each, case.layout if isinstance(name, str) else case.weight_layout)[0]
        for name, each in values.items()
    }
    arguments = forward_arguments(case, arrays) | {"algorithm": algorithm}
    found = {f"inference {name}": each for name, each in dk.rnn(**arguments)._asdict().items()}
    if backward:
        (y, y_storage), (dx, dx_storage) = (place(np.full_like(values[n], np.nan), case.layout) for n in ("dy", "x"))
        found["y"], found["h"], found["c"], saved = dk.rnn(**arguments, training=True, out=y)
        gradients = dk.rnn_backward(
            arrays["dy"], saved, arrays.get("dh"), arrays.get("dc"), algorithm=algorithm, out=dx
        )
        found |= {f"gradient of {name}": each for name, each in named_gradients(gradients).items()}
        for storage, like in ((y_storage, values["dy"]), (dx_storage, values["x"])):
            assert np.count_nonzero(~np.isnan(fetch(storage))) == like.size, "a store was missed, or fell outside"
    return {name: np.array(fetch(each)) for name, each in found.items() if each is not None}


def check(case, algorithm="auto", place=on_cpu, fetch=np.asarray, *, backward=True):
    """`place(values, layout)` puts an array on the device and gives it with its storage; `fetch` brings one back."""
    values, dtype = draw(case), DTYPES[case.dtype]
    exact = {name: each.astype(np.float64) for name, each in values.items()}
    wanted = results_of(case, exact, "reference", lambda each, _: (each, each), np.asarray, backward=backward)
    found = results_of(case, values, algorithm, place, fetch, backward=backward)

    assert found.keys() == wanted.keys()
    for name, each in found.items():
        is_wide = case.wide_states and name.split()[-1] in ("h", "c", "h0", "c0")
        assert (each.shape, each.dtype) == (wanted[name].shape, (dtype.accumulator if is_wide else dtype).numpy), name
        assert relative_error(each, wanted[name]) <= dtype.tolerance, name
