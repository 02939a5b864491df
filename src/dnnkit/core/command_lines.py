"""Spelling a problem as the arguments of `dnnkit profile`. The tuning store keeps this text, so it must not change."""

from collections.abc import Iterable, Sequence
from typing import Any

from dnnkit.core.geometry import Axis

Flag = tuple[str, Any, Any]  # its name, its value and its default


def changed(flags: Iterable[Flag]) -> list[str]:
    """Those that differ from their defaults."""
    return [f"--{name} {value}" for name, value, default in flags if value != default]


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
