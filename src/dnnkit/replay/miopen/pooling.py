"""MIOpenDriver pool, with its shape as one flag or, as before 2022, as several."""

from typing import Any

from dnnkit.core.errors import InvalidArgument
from dnnkit.core.spec import channels_last_order, dense_strides
from dnnkit.replay import building, words
from dnnkit.replay.job import Job
from dnnkit.replay.miopen.command import SHAPE, Command, Flags, layout
from dnnkit.replay.miopen.windows import axes_of, padded

_SHARED = (
    "Z win_d 3, y win_h 3, x win_w 3, o pad_d 0, p pad_h 0, q pad_w 0, s pool_stride_d 1, v pool_stride_h 1,"
    " u pool_stride_w 1, m mode max, M index_position, I index_type miopenIndexUint8, z pad_mode default, r pad_val,"
    " P print, j in_data, k out_data, l dump_root"
)
_NEW = f"{_SHARED}, W input 100x3x32x32, D dinput, O output, H doutput"
_OLD = f"{_SHARED}, {SHAPE}, D in_d 32, d spatial_dim 2"
_ONLY_OLD = ("-n", "-c", "-d", "--batchsize", "--in_channels", "--in_d", "--in_h", "--in_w", "--spatial_dim")
_MODES = {"max": "max_pool", "avg": "avg_pool", "avg_in": "avg_pool"}
_INDICES = {f"miopenIndexUint{bits}": f"int{max(bits, 32)}" for bits in (8, 16, 32, 64)}


def parse(command: Command) -> list[Job]:
    pairs = zip(command.words[::2], command.words[1::2])
    is_old = any(flag in _ONLY_OLD or (flag in ("-D", "-H", "-W") and word.isdecimal()) for flag, word in pairs)
    flags = command.flags(_OLD if is_old else _NEW)
    if is_old:
        shape, order = flags.shape("dhw"[-flags.integer("spatial_dim", 2, 3) :]), "contiguous"
    else:
        shape, order = _tensor(flags, "input")
    axes = padded(axes_of(flags, shape[2:], "win", "pool_stride"), flags)
    pooled, directions = (*shape[:2], *(axis.output for axis in axes)), flags.directions("Forward", "Backward")
    options: dict[str, Any] = building.pooling_flags(axes) | {
        "count_padding": flags["mode"] == "avg_in",
        "return_indices": "Backward" in directions,
        "index_dtype": flags.chosen("index_type", _INDICES),
    }

    def laid_out(name: str, expected: tuple[int, ...], default: str) -> str:
        if name not in flags.given:
            return default
        lengths, found = _tensor(flags, name)
        if lengths != expected:
            raise InvalidArgument(f"--{name} must have lengths {expected}, got {lengths}")
        return found

    x, y = order, laid_out("output", pooled, building.nearest_named(order))
    layouts = {"Forward": (x, y), "Backward": (laid_out("dinput", shape, x), laid_out("doutput", pooled, y))}
    jobs, device = [], command.overrides.device
    for direction in directions:
        primitive = flags.chosen("mode", _MODES) + "_backward" * (direction == "Backward")
        layer = building.from_recipe("pool", primitive, shape, command.dtype, device, layouts[direction], **options)
        jobs.append(flags.job(layer, f"{direction} Pooling"))
    return jobs


def _tensor(flags: Flags, name: str) -> tuple[tuple[int, ...], str]:
    """From LENGTHS, then perhaps a comma and a layout or strides."""
    sizes, _, order = flags[name].partition(",")
    lengths = tuple(words.integer(f"each length of --{name}", word, 1) for word in sizes.split("x"))
    if (rank := len(lengths)) not in (4, 5):
        raise InvalidArgument(f"--{name} must have 4 or 5 lengths, got {flags[name]!r}")
    if order.isalpha():
        order = layout(f"the layout of --{name}", order, rank)
    for dimensions in (tuple(range(rank)), channels_last_order(rank)):
        if order in ("", "x".join(map(str, dense_strides(lengths, dimensions, 1)))):
            order = building.layout_of(dimensions)
    return flags.command.overrides.batched(lengths), order
