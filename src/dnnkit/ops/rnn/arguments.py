"""Taking the arguments of `dk.rnn` apart: into options that key a plan, and a flat list of weights."""

import functools
import os
from typing import Any

from dnnkit.core import checks
from dnnkit.core.arrays import unpacked
from dnnkit.core.errors import InvalidArgument
from dnnkit.ops.rnn.parsing import Network, pass_name
from dnnkit.ops.rnn.problem import GATES

_SWITCHES = ("bidirectional", "batch_first", "skip_input", "linear_before_reset", "training")


def flatten(arguments: dict[str, Any]) -> dict[str, Any]:
    weights, dropout = arguments["weights"], arguments["dropout"]
    if not isinstance(weights, tuple | list) or not weights:
        got = "none" if isinstance(weights, tuple | list) else f"a {type(weights).__name__}"
        raise InvalidArgument(f"weights must be a list with an entry for each layer and direction; got {got}")
    asked = len(weights), arguments["lengths"] is not None, checks.real("dropout", dropout) > 0, arguments["cell"]
    switches = [arguments[name] for name in _SWITCHES]
    try:
        network = _network(*asked, *switches)
    except TypeError:  # an argument that cannot be hashed, which the checks will name
        network = _network.__wrapped__(*asked, *switches)
    flat = arguments | {"network": network, "stack": _stack(weights, arguments["peepholes"], network)}
    if network.drops and arguments["seed"] is None:
        flat["seed"] = int.from_bytes(os.urandom(8))
    return flat


@functools.lru_cache(maxsize=256, typed=True)
def _network(passes: int, ragged: bool, drops: bool, cell: Any, *switches: Any) -> Network:
    cell = checks.one_of("cell", cell, GATES)
    bidirectional, batch_first, skip_input, linear_before_reset, training = map(checks.flag, _SWITCHES, switches)
    if bidirectional and passes % 2:
        raise InvalidArgument(
            f"weights has {passes} entries, but bidirectional=True needs two for each layer:"
            f" {pass_name(passes, 2)} is missing"
        )
    directions = 1 + bidirectional
    linear_before_reset, drops = linear_before_reset or cell != "gru", drops and training and passes > directions
    return Network(cell, passes, directions, batch_first, skip_input, linear_before_reset, ragged, drops, training)


def _stack(weights: Any, peepholes: Any, network: Network) -> list[Any]:
    if peepholes is None:
        peepholes = [None] * network.passes
    elif (count := _entries(peepholes)) != network.passes:
        got = f"a {type(peepholes).__name__}" if count is None else count
        raise InvalidArgument(f"peepholes must have an entry for each of the {network.passes} in weights; got {got}")
    stack: list[Any] = []
    for number, own in enumerate(weights):
        if not isinstance(own, tuple | list) or len(own) not in (2, 4):
            got = f"a {type(own).__name__}" + (f" of {len(own)}" if isinstance(own, tuple | list) else "")
            raise InvalidArgument(
                f"weights[{number}], for {pass_name(number, network.directions)},"
                f" must be (w_ih, w_hh, b_ih, b_hh) or (w_ih, w_hh); got {got}"
            )
        b_ih, b_hh = own[2:] or (None, None)
        w_ih = None if network.skip_input and number < network.directions else own[0]
        stack += w_ih, own[1], unpacked(b_ih), unpacked(b_hh), unpacked(peepholes[number])
    return stack


def _entries(sequence: Any) -> int | None:
    try:
        return None if isinstance(sequence, dict | set) else len(sequence)
    except TypeError:
        return None
