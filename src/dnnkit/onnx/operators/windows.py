"""ONNX's attributes of a sliding window, as our primitives take them."""

from collections.abc import Sequence
from typing import Any

from dnnkit.core import checks
from dnnkit.core.errors import InvalidArgument
from dnnkit.core.geometry import parse_axes

Sizes = Sequence[int]
AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _pairs_of(pads: Sizes | None, rank: int) -> tuple[tuple[int, int], ...]:
    if pads and len(pads) != 2 * rank:
        raise InvalidArgument(f"it has {len(pads)} pads for {rank} spatial axes")
    return tuple(zip(pads, pads[rank:])) if pads else ((0, 0),) * rank


def geometry(
    image: Sizes,
    window: Sizes,
    *,
    strides: Sizes | None = None,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    auto_pad: str = "NOTSET",
    kernel_shape: Sizes | None = None,
) -> dict[str, Any]:
    if len(image) != len(window) or list(kernel_shape or window) != list(window):
        raise InvalidArgument(f"a window of {tuple(window)} does not suit kernel_shape or an image of {tuple(image)}")
    stride, dilation = (tuple(each or [1] * len(image)) for each in (strides, dilations))
    padding = _pairs_of(
        None if checks.one_of("auto_pad", auto_pad or "NOTSET", AUTO_PADS) != "NOTSET" else pads, len(image)
    )
    if auto_pad.startswith("SAME"):
        axes = parse_axes(tuple(image), tuple(window), stride, "same", dilation)
        padding = tuple((a.before, a.after) if auto_pad == "SAME_UPPER" else (a.after, a.before) for a in axes)
    return {"stride": stride, "dilation": dilation, "padding": padding}
