"""Problem descriptors, such as mb1ic3ih224oc64kh7sh2ph3n"stem"."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from dnnkit.core.errors import InvalidArgument
from dnnkit.core.geometry import Axis
from dnnkit.replay import words

_WINDOWS = [quantity + axis for axis in "dhw" for quantity in "iokspd"]
_IMAGE = ["mb", "ic", "id", "ih", "iw"]
_KEYS = {
    "conv": ["g", "mb", "ic", "oc", *_WINDOWS],
    "deconv": ["g", "mb", "ic", "oc", *_WINDOWS],
    "pool": ["mb", "ic", *_WINDOWS],
    "bnorm": [*_IMAGE, "eps"],
    "lrn": [*_IMAGE, "ls", "alpha", "beta", "k"],
}
_REALS = ("eps", "alpha", "beta", "k")
_PAIR = re.compile(r"(?P<key>[a-mo-z][a-z]*)(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)_?", re.ASCII)
_SIZES = re.compile(r"(\d+(?:x\d+)*)(?:_?n(.*))?", re.ASCII)
_REPEATS = re.compile(r"(.*)\*([1-9]\d{0,8})", re.ASCII)


@dataclass(frozen=True)
class Descriptor:
    shape: tuple[int, ...]  # of the input
    numbers: Mapping[str, float]  # as given
    axes: tuple[Axis, ...]  # if it has a window; with dilations counted from 1
    name: str
    repeats: int  # from a name that ends in *N


def is_plausible(word: str) -> bool:
    first = _PAIR.match(word)
    if first and any(first["key"] in keys for keys in _KEYS.values()):
        return bool(re.search(r"ic\d", word))
    return "x" in word and bool(_SIZES.fullmatch(word))


@functools.lru_cache(maxsize=1024)
def parse(driver: str, text: str) -> Descriptor:
    numbers: dict[str, float] = {}
    axes: list[Axis] = []
    if driver == "softmax":
        if not (found := _SIZES.fullmatch(text)):
            raise InvalidArgument("a softmax takes sizes joined by x, and then perhaps _nNAME")
        shape, name = [words.integer("each size", size) for size in found[1].split("x")], found[2] or ""
    else:
        numbers, name = _pairs(driver, text)
        if missing := [key for key in ("ic", "oc") if key in _KEYS[driver] and not numbers.get(key)]:
            raise InvalidArgument(f"{' and '.join(missing)} must be given, and above 0")
        has_window = "kw" in _KEYS[driver]
        given = {
            axis: _window(driver, axis, numbers) if has_window else _plain(numbers.get(f"i{axis}")) for axis in "dhw"
        }
        if not (axes := _completed(given)) and has_window:
            raise InvalidArgument("there is no spatial axis: give at least iw and kw")
        shape = [int(numbers.get("mb", 2)), int(numbers["ic"]), *(axis.size for axis in axes)]
    counted = _REPEATS.fullmatch(name := name.strip('"'))
    return Descriptor(tuple(shape), numbers, tuple(axes), *((counted[1], int(counted[2])) if counted else (name, 1)))


def _pairs(driver: str, text: str) -> tuple[dict[str, float], str]:
    numbers, place = dict[str, float](), 0
    while (rest := text[place:]) and rest[0] != "n":
        if not (pair := _PAIR.match(rest)) or pair["key"] not in _KEYS[driver]:
            keys = ", ".join(_KEYS[driver])
            raise InvalidArgument(f"at {rest[:20]!r}, {driver} takes one of {keys}, then a number that is not negative")
        key, place = pair["key"], place + pair.end()
        numbers[key] = (words.real if key in _REALS else words.integer)(key, pair["number"])
    return numbers, rest[1:]


def _plain(size: float | None) -> Axis | None:
    return Axis(int(size)) if size else None


def _window(driver: str, axis: str, numbers: Mapping[str, float]) -> Axis | None:
    """The far padding is whatever gives the output's size, and may be negative."""
    size, output, window, gaps = (int(numbers.get(quantity + axis, 0)) for quantity in "iokd")
    stride, before = int(numbers.get(f"s{axis}", 1)), int(numbers.get(f"p{axis}", 0))
    if not (size or output or window or before or stride != 1 or (gaps and driver != "pool")):
        return None
    if not (size and window and stride):
        raise InvalidArgument(f"axis {axis} needs i{axis} and k{axis}, which like s{axis} must be above 0")
    extent, transposed, derived = (window - 1) * (gaps + 1) + 1, driver == "deconv", not output
    if derived and transposed:
        output = (size - 1) * stride + extent - 2 * before
    elif derived:
        output = _toward_zero(size - extent + 2 * before, stride) + 1
    if output < 1:
        raise InvalidArgument(f"o{axis} would be {output}: the window does not fit")
    small, large = (size, output) if transposed else (output, size)
    total = (small - 1) * stride + extent - large
    if not derived and f"p{axis}" not in numbers:
        before = _toward_zero(total, 2)
    return Axis(size, window, stride, gaps + 1, before, total - before)


def _toward_zero(dividend: int, divisor: int) -> int:
    return dividend // divisor if dividend >= 0 else -(-dividend // divisor)


def _completed(given: Mapping[str, Axis | None]) -> list[Axis]:
    depth, height, width = given.values()
    if depth and bool(height) != bool(width):
        raise InvalidArgument("with axis d, give both of h and w, or neither")
    height = height or depth
    return [axis for axis in (depth, height, width or height) if axis]
