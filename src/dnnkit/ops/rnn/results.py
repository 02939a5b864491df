"""What `dk.rnn` and `dk.rnn_backward` return."""

from typing import Any, NamedTuple

from dnnkit.core.parameters import snapshot
from dnnkit.dispatch.composite import Outcome


class RnnSaved:
    """What a training call leaves for `dk.rnn_backward`.

    It refers to x, the initial states and the weights, so those must keep their values until then.
    """

    __slots__ = ("_flat", "_reserve", "_sizes")

    def __init__(self, flat: dict[str, Any], reserve: Any) -> None:
        self._flat = {name: flat[name] for name in ("x", "h0", "c0", "stack", "network")}
        self._flat |= {name: snapshot(flat[name]) for name in ("lengths", "dropout", "seed")}
        self._reserve, self._sizes = reserve, [len(own) for own in flat["weights"]]

    @property
    def seed(self) -> int | None:
        """That of the dropout masks, as given or as drawn."""
        return self._flat["seed"]

    def __repr__(self) -> str:
        return f"<dnnkit.RnnSaved {self._flat['network'].cell} on {tuple(self._flat['x'].shape)}>"


class RnnResult(NamedTuple):
    y: Any
    h: Any
    c: Any
    saved: RnnSaved | None


class _Gradients(NamedTuple):
    dx: Any
    dh0: Any
    dc0: Any
    dweights: list[tuple[Any, ...]]


class RnnGradients(_Gradients):
    """A tuple (dx, dh0, dc0, dweights). The gradients of the peepholes are an attribute only."""

    dpeepholes: list[Any] | None = None


def of_forward(outcome: Outcome, flat: dict[str, Any]) -> RnnResult:
    results, saved = outcome.results, None
    if flat["network"].training:
        by_reference = flat["algorithm"].lower() == "reference"  # which leaves the reserve unwritten
        saved = RnnSaved(flat, None if by_reference else results["reserve"])
    return RnnResult(results["out"], results["h"], results.get("c"), saved)


def of_backward(outcome: Outcome, flat: dict[str, Any]) -> RnnGradients:
    results = outcome.results
    found = [[each and results[each.name] for each in own] for own in outcome.problem.dweights]
    dweights = [tuple(own[:size]) for own, size in zip(found, flat["saved"]._sizes)]
    gradients = RnnGradients(results["out"], results["dh0"], results.get("dc0"), dweights)
    if any(own[-1] is not None for own in found):
        given = flat["stack"][len(found[0]) - 1 :: len(found[0])]
        gradients.dpeepholes = [None if p is None else own[-1].reshape(p.shape) for own, p in zip(found, given)]
    return gradients
