"""The subcommands for dropout."""

from typing import Any

from dnnkit.core.dtypes import BOOLEAN
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.recipe import Flag, Recipe
from dnnkit.ops.dropout.api import DROPOUT, DROPOUT_BACKWARD

_P = Flag("p", "number", 0.5, "The share that is dropped.")
_FLAGS = (
    _P,
    Flag("seed", "integer", 0, "That of the random stream."),
    Flag("offset", "integer", 0, "The first element's position in the stream."),
    Flag("generator", "name", "philox", "philox or xorwow."),
    Flag("masked", "switch", False, "Use a given mask, and draw none."),
)


def _mask(x: ArraySpec) -> ArraySpec:
    return ArraySpec.dense(x.shape, x.order, BOOLEAN, x.device)


def _forward(x: ArraySpec, flags: dict[str, Any]) -> dict[str, Any]:
    return {"x": x, "mask": _mask(x) if flags.pop("masked") else None, **flags}


RECIPES = (
    Recipe(DROPOUT, "One dropout.", _FLAGS, _forward),
    Recipe(DROPOUT_BACKWARD, "One gradient of a dropout.", (_P,), lambda x, p: {"dy": x, "mask": _mask(x), **p}),
)
