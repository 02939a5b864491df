"""The layers beside a network's convolutions, which are bound by memory, each in both directions."""

from typing import Any, NamedTuple

DESCRIPTION = "Pooling, softmax, activations, LRN and dropout, both directions"
BATCH = 8


class Entry(NamedTuple):
    name: str
    primitive: str
    sample: tuple[int, ...]  # the input's shape, without the batch
    flags: dict[str, Any]  # as the command line spells them
    rows: int = 1  # that each sample adds to the first dimension


_IMAGE = (64, 56, 56)
_HALVING = {"window": "3", "stride": "2", "padding": "1"}

_FORWARD = (
    Entry("max_pool.3x3s2", "max_pool", _IMAGE, _HALVING),
    Entry("max_pool.2x2s2", "max_pool", _IMAGE, {"window": "2"}),
    Entry("avg_pool.3x3s2", "avg_pool", _IMAGE, _HALVING),
    Entry("avg_pool.3x3s1", "avg_pool", (192, 28, 28), {"window": "3", "stride": "1", "padding": "1"}),
    Entry("avg_pool.global", "adaptive_avg_pool", (2048, 7, 7), {}),
    Entry("softmax.classes", "softmax", (1000,), {}, rows=128),
    Entry("softmax.pixels", "softmax", (21, 96, 96), {}),
    Entry("softmax.instance", "softmax", _IMAGE, {"axis": "1,2,3"}),
    Entry("log_softmax.words", "log_softmax", (50257,), {}, rows=4),
    *(Entry(name, "activate", _IMAGE, {"activation": name}) for name in ("relu", "gelu", "silu", "tanh")),
    Entry("lrn.across5", "lrn", _IMAGE, {"size": 5}),
    Entry("lrn.within3", "lrn", _IMAGE, {"size": 3, "region": "within"}),
    Entry("dropout", "dropout", _IMAGE, {}),
)

ENTRIES = (
    *_FORWARD,
    Entry("max_pool.3x3s2.indices", "max_pool", _IMAGE, _HALVING | {"return_indices": True}),
    Entry("dropout.xorwow", "dropout", _IMAGE, {"generator": "xorwow"}),
    *(each._replace(name=f"{each.name}.backward", primitive=f"{each.primitive}_backward") for each in _FORWARD),
    Entry("tanh.backward.from_output", "activate_backward", _IMAGE, {"activation": "tanh", "from_output": True}),
)
