"""The subcommands for activations."""

from dnnkit.dispatch.recipe import BLEND, Flag, Recipe
from dnnkit.ops.activation.api import ACTIVATE, ACTIVATE_BACKWARD

_ACTIVATION = Flag("activation", "activation", "relu", "With any parameters after colons: leaky_relu:0.2.")
_PROPAGATE_NAN = Flag("propagate_nan", "switch", True, "Keep NaN, or count it as 0.")
_FROM_OUTPUT = Flag("from_output", "switch", False, "Take the slope from the activation's result.")

RECIPES = (
    Recipe(ACTIVATE, "One activation.", (_ACTIVATION, _PROPAGATE_NAN, BLEND)),
    Recipe(
        ACTIVATE_BACKWARD,
        "One gradient of an activation.",
        (_ACTIVATION, _FROM_OUTPUT, BLEND),
        lambda x, flags: {"dy": x, "x": x, **flags},
    ),
)
