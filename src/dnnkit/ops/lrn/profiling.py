"""The subcommands for LRN."""

from dnnkit.dispatch.recipe import BLEND, REQUIRED, Flag, Recipe
from dnnkit.ops.lrn.api import LRN, LRN_BACKWARD

_FLAGS = (
    Flag("size", "integer", REQUIRED, "The window's, on each of its axes."),
    Flag("alpha", "number", 1e-4, "The factor of the mean square."),
    Flag("beta", "number", 0.75, "The exponent."),
    Flag("k", "number", 1.0, "The constant beside the mean square."),
    Flag("region", "name", "across", "across channels, or within one."),
    Flag("extra", "name", "before", "The side of an even window's extra cell: before or after."),
    BLEND,
)
_INPUT = "N,C and 0 to 3 spatial sizes."

RECIPES = (
    Recipe(LRN, "One local response normalization.", _FLAGS, input_help=_INPUT),
    Recipe(
        LRN_BACKWARD,
        "One gradient of a local response normalization.",
        _FLAGS,
        lambda x, flags: {"dy": x, "x": x, **flags},
        input_help=_INPUT,
    ),
)
