"""The names of types."""

import re

from dnnkit.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, UINT8, DType
from dnnkit.core.errors import InvalidArgument
from dnnkit.replay import words

NAMES: dict[str, DType | None] = {
    **{"f32": FLOAT32, "bf16": BFLOAT16, "f16": FLOAT16, "f64": FLOAT64, "s32": INT32, "s8": INT8, "u8": UINT8},
    **dict.fromkeys(("f8_e5m2", "f8_e4m3")),  # which dnnkit lacks
}
_ANY_NAME = re.compile("|".join(NAMES))


def parse(text: str, counts: tuple[int, ...] = (1,)) -> list[DType | None]:
    """As many as the last of `counts`, since one stands for all."""
    found = [words.chosen("a type", name, NAMES) for name in text.split(":")]
    if len(found) not in counts:
        raise InvalidArgument(f"it takes {' or '.join(map(str, counts))} types joined by colons, got {text!r}")
    return found * (counts[-1] // len(found))


def from_configuration(text: str) -> str:
    """Old lines join the types without colons."""
    names = _ANY_NAME.findall(text)
    return ":".join(names) if "".join(names) == text else text
