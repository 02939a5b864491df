"""The subcommand for copies."""

from typing import Any

from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.recipe import Flag, Recipe
from dnnkit.ops.any_type import X_DTYPE, typed_by_flag
from dnnkit.ops.copy.api import COPY

_Y_DTYPE = Flag("y_dtype", "name", None, "The result's type, if not the input's.")


def _arguments(x: ArraySpec, flags: dict[str, Any]) -> dict[str, Any]:
    return {"x": typed_by_flag(x, "--x-dtype", flags["x_dtype"]), "dtype": flags["y_dtype"]}


RECIPES = (Recipe(COPY, "One copy. --arrays out=LAYOUT changes the layout.", (X_DTYPE, _Y_DTYPE), _arguments),)
