"""Spelling a problem as the arguments of `dnnkit profile`. The tuning store keeps this text, so it must not change."""

from collections.abc import Iterable, Sequence
from typing import Any

from dnnkit.core.activation import DEFAULTS, Activation
from dnnkit.core.dtypes import FLOAT32
from dnnkit.core.epilogue import Epilogue
from dnnkit.core.geometry import Axis
from dnnkit.core.spec import ArraySpec

Flag = tuple[str, Any, Any]  # its name, its value and its default


def changed(flags: Iterable[Flag]) -> list[str]:
    """Those that differ from their defaults."""
    return [f"--{name} {value}" for name, value, default in flags if value != default]


def switched(flags: Iterable[Flag]) -> list[str]:
    """Likewise, for those that are on or off."""
    return [f"--{'' if value else 'no-'}{name}" for name, value, default in flags if value != default]


def array_line(name: str, x: ArraySpec, words: Iterable[str], epilogue: Epilogue | None = None) -> str:
    """That of a primitive with a recipe. `x` is the forward pass's input, and `words` are its own flags."""
    flags = [
        ("blend", listed((epilogue.alpha, epilogue.beta)) if epilogue else "1.0,0.0", "1.0,0.0"),
        ("dtype", x.dtype, FLOAT32),
        layout_flag(x),
        ("device", str(x.device), "cpu"),
    ]
    return " ".join([name, "--input", listed(x.shape) or "''", *words, *changed(flags)])


def layout_flag(x: ArraySpec) -> Flag:
    planar = len(x.shape) > 2 and not x.is_unit_stride(1)
    return "layout", "contiguous" if planar else "channels_last", "channels_last"


def activation_text(activation: Activation) -> str:
    return ":".join(map(str, (activation.name, *activation.parameters)))


def activation_flag(activation: Activation) -> Flag:
    """Without its parameters, if they are the usual ones."""
    is_usual = activation.parameters == DEFAULTS[activation.name]
    return "activation", activation.name if is_usual else activation_text(activation), "identity"


def listed(values: Iterable[Any]) -> str:
    return ",".join(map(str, values))


def one_or_each(values: Sequence[Any]) -> str:
    return listed(values[:1] if len(set(values)) == 1 else values)


def geometry_flags(axes: Sequence[Axis]) -> list[Flag]:
    pads = [str(axis.before) if axis.before == axis.after else f"{axis.before}:{axis.after}" for axis in axes]
    return [
        ("stride", one_or_each([axis.stride for axis in axes]), "1"),
        ("padding", one_or_each(pads), "0"),
        ("dilation", one_or_each([axis.dilation for axis in axes]), "1"),
    ]
