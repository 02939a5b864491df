"""How `dnnkit profile` and `dnnkit tune` make a call from flags.

A primitive's folder lists its RECIPES in `profiling.py`. The commands find them there, and nothing else imports them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from dnnkit.core.dtypes import DTYPES
from dnnkit.core.spec import ArraySpec
from dnnkit.dispatch.primitive import Primitive

REQUIRED = ...

# "per_axis" gives an integer, or a tuple of them if there are several. "numbers" always gives a tuple.
Kind = Literal["switch", "integer", "number", "name", "per_axis", "numbers", "padding", "activation"]


class Flag(NamedTuple):
    name: str  # with underscores, which the command line spells as dashes
    kind: Kind
    default: Any  # as the command line would spell it; or None, or REQUIRED
    help: str


BLEND = Flag("blend", "numbers", "1,0", "A,B: write A * result + B * out.")


@dataclass(frozen=True, eq=False)
class Recipe:
    """A subcommand, named like the primitive. Beside its own flags it has --input, --dtype and --layout."""

    primitive: Primitive
    summary: str
    flags: tuple[Flag, ...]
    # Takes the array that --input describes, which is the forward pass's, and the flags' values by name.
    # Gives the function's arguments by name, with an ArraySpec for each array. `out` may be left out.
    arguments: Callable[[ArraySpec, dict[str, Any]], dict[str, Any]] = lambda x, flags: {"x": x, **flags}
    dtypes: tuple[str, ...] = tuple(DTYPES)
    input_help: str = "Any sizes."

    @property
    def name(self) -> str:
        return self.primitive.function.__name__
