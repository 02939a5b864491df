"""The subcommands for softmax."""

from typing import Any

from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.recipe import BLEND, Flag, Recipe
from dnnkit.ops.softmax.api import LOG_SOFTMAX, LOG_SOFTMAX_BACKWARD, SOFTMAX, SOFTMAX_BACKWARD

_FLAGS = Flag("axis", "per_axis", "1", "The dimensions that are normalized together."), BLEND


def _backward(x: ArraySpec, flags: dict[str, Any]) -> dict[str, Any]:
    return {"dy": x, "y": x, **flags}


RECIPES = (
    Recipe(SOFTMAX, "One softmax.", _FLAGS),
    Recipe(SOFTMAX_BACKWARD, "One gradient of a softmax.", _FLAGS, _backward),
    Recipe(LOG_SOFTMAX, "One log-softmax.", _FLAGS),
    Recipe(LOG_SOFTMAX_BACKWARD, "One gradient of a log-softmax.", _FLAGS, _backward),
)
