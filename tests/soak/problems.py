"""A random valid call of each primitive."""

import inspect
import math

import numpy as np

import dnnkit as dk
from dnnkit.core.activation import DEFAULTS
from dnnkit.core.dtypes import ALL_DTYPES, ARRAY_DTYPES, DTYPES
from dnnkit.core.geometry import PADDING_MODES
from dnnkit.ops.arithmetic.api import arithmetic
from dnnkit.ops.arithmetic.problem import INTEGER_OPERATIONS, OPERATIONS
from dnnkit.ops.arithmetic.quantized import quantized_add
from dnnkit.ops.copy.api import copy
from dnnkit.ops.resample.api import resample
from dnnkit.ops.rnn.problem import GATES
from tests.soak.calls import Call

ELEMENTS = 30_000  # of the largest array of a usual problem
CODES = ("uint8", "int8")

DRAWERS = {}  # by function, each with its share of the problems


def draws(*functions, share=1):
    def register(drawer):
        DRAWERS.update(dict.fromkeys(functions, (drawer, share)))
        return drawer

    return register


def draw_call(d, functions):
    """Of one of `functions`. Its result may go to an `out` in any layout, be blended, or replace an input."""
    (function,) = d.form.choices(functions, [DRAWERS[each][1] for each in functions])
    call = DRAWERS[function][0](d, function)
    result = call.problem.out
    if d.chance(0.4):
        return call
    blends = "blend" in inspect.signature(function).parameters and not result.dtype.is_integer and d.chance(0.4)
    changes = {"blend": d.pick((0.5, 0.0), (-1.0, 2.0), (1.0, 1.0))} if blends else {}
    out, name = d.array(result.shape, result.dtype, written=True), d.pick(None, *call.primitive.may_be_out)
    twin = call.given.get(name)
    if twin and (twin.shape, twin.dtype) == (out.shape, out.dtype) and not twin.packed and not _repeats(twin):
        return call.but(in_place=name, out=twin, **changes)
    return call.but(out=out, **changes)


def _repeats(spec):
    return any(size > 1 and not stride for size, stride in zip(spec.shape, spec.strides))


def _like_result(d, call, dtype=None):
    return d.array(call.problem.out.shape, dtype)


def _maybe(d, shape, dtype=None, probability=0.5):
    return d.array(shape, dtype) if d.chance(probability) else None


def _activation(d):
    return d.pick(None, None, "relu", d.pick(*DEFAULTS))


def _any_shape(d):
    rank = d.form.randint(1, 5)
    if rank == 1 or d.chance(0.3):
        return d.extents(rank, ELEMENTS)
    batch, *image = d.extents(rank - 1, ELEMENTS / (channels := d.width()))
    return batch, channels, *image


def _geometry(d):
    """A window, and the options that go with it."""
    rank, kind = d.pick(1, 2, 2, 2, 3), d.pick("3x3", "3x3", "pointwise", "square", "any", "any")
    if kind == "any":
        window, stride, dilation = ([d.form.randint(1, most) for _ in range(rank)] for most in (5, 3, 3))
        most = d.pick(3, 3, 3, 9 if rank < 3 else 3)
        padding = [(d.size.randint(-2, most), d.size.randint(-2, most)) for _ in range(rank)]
    else:
        side = {"3x3": 3, "pointwise": 1, "square": d.pick(2, 4, 5, 7, 7, 11) if rank < 3 else 2}[kind]
        window, stride, dilation = [side] * rank, [d.pick(1, 1, 2)] * rank, [1] * rank
        padding = [(d.pick(0, side // 2, side // 2),) * 2] * rank
    return tuple(window), {"stride": stride, "dilation": dilation, "padding": padding}


def _image(d, channels, window, geometry, pixels):
    """The shape of an input that has room for the window, and for its padding mode."""
    batch, *sizes = d.images(len(window), pixels)
    repeats = geometry.get("padding_mode") in ("reflect", "circular")
    least = [
        max((taps - 1) * dilation + 1 - sum(pair), max(*pair, 0) * repeats + 1 - min(*pair, 0) * 2)
        for taps, dilation, pair in zip(window, geometry["dilation"], geometry["padding"])
    ]
    return batch, channels, *(fewest + size - 1 for fewest, size in zip(least, sizes))


def _layer(d, **options):
    """The shapes of x and w, and the options, of a convolution."""
    window, geometry = _geometry(d)
    geometry |= options
    kind = d.pick("dense", "dense", "dense", "stem", "depthwise", "narrow groups", "groups")
    most = 300 if math.prod(window) == 1 else 140 if math.prod(window) <= 9 else 40
    narrow = d.pick(2, 3, 4, 4, 8, 16)
    groups, inputs, outputs = {
        "dense": (1, d.width(most), d.width(most)),
        "stem": (1, d.pick(1, 3, 3, 4), d.width()),
        "depthwise": (d.width(), 1, d.pick(1, 1, 1, 2)),
        "narrow groups": (d.width(128 // narrow), narrow, d.pick(narrow, narrow, d.form.randint(1, 8))),
        "groups": (d.pick(2, 3), d.width(64), d.width(64)),
    }[kind]
    x = _image(d, groups * inputs, window, geometry, ELEMENTS / (groups * max(inputs, outputs, 16 / groups)))
    return x, (groups * outputs, inputs, *window), geometry | {"groups": groups}


def _bias(d, count):
    return _maybe(d, (count,), d.pick(d.dtype, DTYPES[d.dtype].accumulator))


@draws(dk.conv, share=14)
@draws(dk.conv_backward_data, dk.conv_backward_weights, share=8)
def _convolution(d, function):
    x, w, options = _layer(d, padding_mode=d.pick("zeros", "zeros", "zeros", "zeros", *PADDING_MODES))
    forward = Call(dk.conv, d.array(x), d.weights(w), **options)
    if function is dk.conv_backward_data:
        return Call(function, _like_result(d, forward), forward.given["w"], x, **options)
    if function is dk.conv_backward_weights:
        return Call(function, _like_result(d, forward), forward.given["x"], w, **options)
    residual = _maybe(d, forward.problem.out.shape, probability=0.3)
    return forward.but(bias=_bias(d, w[0]), residual=residual, activation=_activation(d))


@draws(dk.conv_transpose, share=3)
@draws(dk.conv_transpose_backward_data, dk.conv_transpose_backward_weights)
def _transposed_convolution(d, function):
    large, w, options = _layer(d)
    ordinary = Call(dk.conv, d.array(large), d.weights(w), **options)
    options["output_padding"] = [
        (axis.size + axis.before + axis.after - axis.extent) % axis.stride for axis in ordinary.problem.axes
    ]
    dy, x = ordinary.given["x"], _like_result(d, ordinary)
    if function is dk.conv_transpose_backward_data:
        return Call(function, dy, ordinary.given["w"], **options)
    if function is dk.conv_transpose_backward_weights:
        return Call(function, dy, x, w, **options)
    return Call(function, x, ordinary.given["w"], _bias(d, large[1]), activation=_activation(d), **options)


@draws(dk.conv_backward_bias)
def _bias_gradient(d, function):
    batch, *image = d.images(d.pick(1, 2, 3), ELEMENTS / (channels := d.width(300)))
    return Call(function, d.array((batch, channels, *image)))


def _codes(d, dtype, count=None):
    lowest, highest = ALL_DTYPES[dtype].limits if dtype in CODES else (-100, 100)
    drawn = [d.size.randint(lowest, highest) for _ in range(count or 1)]
    return np.array(drawn) if count else drawn[0]


def _scales(d, typical, count=None):
    drawn = [typical * d.size.uniform(0.5, 2) for _ in range(count or 1)]
    return np.float32(drawn) if count else drawn[0]


def _integer_product(d, function, x, w, *, outputs, groups=1, layout=None, **options):
    saturates, count = d.chance(0.2), d.pick(None, groups, outputs)
    x_dtype, w_dtype = CODES if saturates or d.chance() else (d.pick(*CODES), d.pick(*CODES))
    options |= {
        "accumulate": "int16" if saturates else "int32",
        # Far from the middle, it would move most results to where they saturate.
        "x_zero_point": 128 * (x_dtype == "uint8") + _codes(d, "int8") // d.size.choice((1, 16, 16, 16)),
        "w_zero_point": 128 * (w_dtype == "uint8") if d.chance(0.6) else _codes(d, w_dtype, count),
    }
    if function is not dk.quantized_matmul:
        options["groups"] = groups
    x, w = d.array(x, x_dtype, layout=layout), d.weights(w, w_dtype, d.pick(None, 3, 7) if saturates else None)
    if function is dk.integer_conv:
        return Call(function, x, w, **options)

    y_dtype, residual_dtype = (d.pick(*CODES, *ALL_DTYPES) for _ in range(2))
    # Real results are of about 3, so that codes fill their range and sometimes saturate.
    options |= {"x_scale": 0.02, "w_scale": _scales(d, 0.02 / math.sqrt(w.size / outputs), count), "y_dtype": y_dtype}
    if ALL_DTYPES[y_dtype].is_integer:
        options |= {"y_scale": _scales(d, 0.05), "y_zero_point": _codes(d, y_dtype)}
    bias = _maybe(d, (outputs,), d.pick("int32", "float32")) if len(w.shape) > 1 else None
    call = Call(function, x, w, bias, activation=_activation(d), **options)
    if d.chance(0.7):
        return call
    residual_dtype = d.pick(y_dtype, residual_dtype)
    zero_point = _codes(d, residual_dtype) * ALL_DTYPES[residual_dtype].is_integer
    scale = 0.03 if residual_dtype != "int32" else 1e-4
    residual = d.array(call.problem.out.shape, residual_dtype, layout=layout)
    return call.but(residual=residual, residual_scale=scale, residual_zero_point=zero_point)


@draws(dk.quantized_conv, share=8)
@draws(dk.integer_conv, share=3)
def _integer_convolution(d, function):
    x, w, options = _layer(d)
    return _integer_product(d, function, x, w, outputs=w[0], **options)


@draws(dk.matmul, share=6)
@draws(dk.quantized_matmul, share=2)
def _matrix_product(d, function):
    terms, columns = d.width(600), d.width(300)
    if function is dk.matmul and d.chance():
        terms, columns = d.extents(2, ELEMENTS)
    elif function is dk.matmul and d.chance(0.05):  # Sums this long are kept in two parts.
        terms, columns = d.size.randint(2**18, 2**19 + 2**10), d.width(5)
    batch = [d.size.randint(1, 3) for _ in range(d.pick(0, 0, 0, 1, 2))]
    (rows,) = d.extents(1, d.pick(4, ELEMENTS / max(terms, columns, 64) / math.prod(batch)))
    rows = min(rows, 1 + 50 * ELEMENTS // (max(terms, columns) * math.prod(batch)))  # They may all be large by chance.
    a, b = ([d.pick(size, size, 1) for size in batch][d.pick(0, 0, 2) :] for _ in range(2))
    a = (terms,) if d.chance(0.1) else (*a, rows, terms)
    b = (terms,) if d.chance(0.1) else (*b, terms, columns)
    if function is dk.quantized_matmul:
        return _integer_product(d, function, a, b, outputs=columns if len(b) > 1 else 1, layout="contiguous")
    bias = _bias(d, columns) if len(b) > 1 else None
    return Call(function, d.array(a, layout="contiguous"), d.weights(b), bias, activation=_activation(d))


@draws(dk.quantize, dk.dequantize)
def _conversion(d, function):
    shape, codes = _any_shape(d), d.pick(*CODES, "int32")
    axis = d.pick(None, d.form.randrange(len(shape)))
    count = None if axis is None else shape[axis]
    scaling = _scales(d, 0.02, count), _codes(d, codes, count)
    if function is dk.quantize:
        return Call(function, d.array(shape), *scaling, codes, axis=axis)
    return Call(function, d.array(shape, codes), *scaling, axis=axis)


@draws(dk.im2col, dk.col2im, share=3)
def _patches(d, function):
    window, options = _geometry(d)
    groups, width, dtype = d.pick(1, 1, 2, 5), d.width(40), d.pick(d.dtype, d.dtype, *CODES)
    shape = _image(d, groups * width, window, options, 2 * ELEMENTS / (groups * width * math.prod(window)))
    if d.chance(0.15):
        shape = (shape[0], groups, width, *shape[2:])
    options |= {"groups": groups, "order": d.pick("gemm", "unfold")}
    forward = Call(dk.im2col, d.array(shape, dtype), window, pad_value=d.size.choice((0, 3)), **options)
    if function is dk.im2col:
        return forward
    return Call(function, d.array(forward.problem.out.shape, dtype, layout="contiguous"), shape, window, **options)


@draws(dk.batch_norm, dk.batch_norm_training, dk.batch_norm_backward, share=3)
@draws(dk.batch_norm_statistics, dk.batch_norm_backward_sums)
def _batch_norm(d, function):
    rank, channels = d.form.randint(2, 5), d.width(300)
    shape = list(d.extents(rank - 1, ELEMENTS / channels))
    shape.insert(1, channels)
    axes = [0, *range(2, rank)] if d.chance(0.8) else sorted(d.form.sample(range(rank), d.form.randint(1, rank)))
    shape[axes[0]] += 7 * (
        math.prod(shape[axis] for axis in axes) < 8
    )  # Fewer may all be alike, which no type resolves.
    kept, small = [size for axis, size in enumerate(shape) if axis not in axes], d.pick(d.dtype, "float32")
    if function is dk.batch_norm_statistics:
        return Call(function, d.array(shape), axes=axes)

    given = d.chance(0.7 if function is dk.batch_norm else 0.2)
    dtype = "int8" if function is dk.batch_norm and given and d.chance(0.15) else d.dtype
    options = {name: _maybe(d, kept, small, 0.8) for name in ("scale", "shift")}
    options |= {"axes": axes, "residual": _maybe(d, shape, dtype, 0.3), "activation": _activation(d)}
    if given:
        options |= {name: d.array(kept, small) for name in ("mean", "variance")}
    x = d.array(shape, dtype, written=True)
    if function is dk.batch_norm:
        return Call(function, x, **options)
    forward = Call(dk.batch_norm_training, x, **options)
    if function is dk.batch_norm_training:
        running = () if given or d.chance() else ("running_mean", "running_variance")
        return forward.but(**{name: d.array(kept, small, written=True) for name in running})
    dy = d.array(shape, d.pick(d.dtype, d.dtype, DTYPES[d.dtype].accumulator))
    if function is dk.batch_norm_backward_sums:
        return Call(function, dy, x, forward.saved())
    saved = forward.saved() if d.chance(0.8) else None
    return Call(function, dy, x, options["scale"], saved, axes=axes, parameter_gradients=d.chance(0.8))


@draws(dk.max_pool, dk.avg_pool, dk.max_pool_backward, dk.avg_pool_backward, share=2)
@draws(dk.adaptive_max_pool, dk.adaptive_avg_pool, dk.adaptive_max_pool_backward, dk.adaptive_avg_pool_backward)
def _pooling(d, function):
    name, channels = function.__name__, d.width()
    window, options = _geometry(d)
    shape = _image(d, channels, window, options, ELEMENTS / max(channels, 8))
    if "adaptive" in name:
        options = {"output_size": 1 if d.chance(0.4) else [d.size.randint(1, size + 2) for size in shape[2:]]}
    else:
        options |= {"window": window, "ceil_mode": d.chance(0.3)}
        options |= {"count_padding": d.chance()} if "avg" in name else {}
    index_dtype, dtype = d.pick("int64", "int32"), d.pick(d.dtype, d.dtype, d.dtype, *CODES)
    if name.endswith("max_pool"):
        options |= {"return_indices": d.chance(), "index_dtype": index_dtype, "propagate_nan": d.chance()}
        return Call(function, d.array(shape, dtype), **options)
    forward = Call(getattr(dk, name.removesuffix("_backward")), d.array(shape), **options)
    if function is forward.function:
        return forward
    options.pop("output_size", None)
    indices = [_like_result(d, forward, index_dtype)] * ("max" in name)
    return Call(function, _like_result(d, forward), *indices, shape, **options)


@draws(dk.softmax, dk.log_softmax, dk.softmax_backward, dk.log_softmax_backward)
def _softmax(d, function):
    shape = _any_shape(d)
    axes = d.form.sample(range(len(shape)), d.pick(1, 1, d.form.randint(1, len(shape))))
    return Call(function, *(d.array(shape) for _ in range(1 + ("backward" in function.__name__))), tuple(axes))


@draws(dk.activate, dk.activate_backward)
def _activate(d, function):
    shape, activation = _any_shape(d), dk.Activation(d.pick(*DEFAULTS))
    if function is dk.activate:
        return Call(function, d.array(shape), activation, propagate_nan=d.chance())
    from_output = d.chance() and activation.output_fixes_slope
    return Call(function, d.array(shape), d.array(shape), activation, from_output=from_output)


@draws(dk.lrn, dk.lrn_backward)
def _lrn(d, function):
    batch, *image = d.images(d.form.randint(0, 3), ELEMENTS / 2 / (channels := d.width()))
    arrays = (d.array((batch, channels, *image)) for _ in range(1 + (function is dk.lrn_backward)))
    options = {"alpha": 0.5, "beta": d.pick(0.75, 0.5, 1.0, 0.6), "extra": d.pick("before", "after")}
    return Call(function, *arrays, d.pick(1, 2, 3, 5, 5, 8), region=d.pick("across", "across", "within"), **options)


@draws(dk.dropout, share=2)
@draws(dk.dropout_backward)
def _dropout(d, function):
    shape, p = _any_shape(d), d.size.choice((0.1, 0.5, d.size.random() * 0.9))
    if function is dk.dropout_backward:
        return Call(function, d.array(shape), d.array(shape, "bool"), p)
    if d.chance(0.2):
        return Call(function, d.array(shape), p, mask=d.array(shape, "bool"))
    stream = {"seed": d.size.getrandbits(64), "offset": d.size.choice((0, d.size.getrandbits(40)))}
    return Call(function, d.array(shape), p, generator=d.pick("philox", "philox", "xorwow"), **stream)


@draws(dk.rnn, dk.rnn_backward, share=3)
def _recurrent(d, function):
    cell, hidden, layers, directions = d.pick(*GATES), d.width(70), d.pick(1, 1, 2, 3), d.pick(1, 1, 2)
    # The data that keep ReLU's gradient off its kink need the first layer's weights, and every input of the others.
    kinked = cell == "relu" and function is dk.rnn_backward
    skip_input, batch_first, rows = d.chance(0.15) and not kinked, d.chance(0.3), GATES[cell] * hidden
    features, biases = hidden if skip_input else d.width(70), d.pick((1, 1), (1, 1), (0, 0), (1, 0), (0, 1))
    steps, batch = d.extents(2, 60)
    weights = [
        (
            d.weights((rows, features if number < directions else directions * hidden)),
            d.weights((rows, hidden)),
            *(d.array((rows,)) if present else None for present in biases),
        )
        for number in range(layers * directions)
    ]
    state, state_dtype = (len(weights), batch, hidden), d.pick(d.dtype, d.dtype, DTYPES[d.dtype].accumulator)
    options = {
        "h0": _maybe(d, state, state_dtype),
        "c0": _maybe(d, state, state_dtype) if cell == "lstm" else None,
        "peepholes": [d.array((3, hidden)) for _ in weights] if cell == "lstm" and d.chance(0.3) else None,
        "lengths": [d.size.randint(0, steps) for _ in range(batch)] if d.chance(0.4) else None,
        "dropout": 0.0 if kinked else d.pick(0.0, 0.3),
        "seed": d.size.getrandbits(64),
        "linear_before_reset": d.chance(0.7),
        "training": function is dk.rnn_backward or d.chance(),
    }
    x = d.array((batch, steps, features) if batch_first else (steps, batch, features), layout="contiguous")
    switches = {"bidirectional": directions == 2, "batch_first": batch_first, "skip_input": skip_input}
    forward = Call(dk.rnn, x, weights, cell=cell, **switches, **options)
    if function is dk.rnn:
        return forward
    dh, dc = (_maybe(d, state, forward.problem.state_dtype) for _ in range(2))
    dy = d.array(forward.problem.out.shape, layout="contiguous")
    return Call(function, dy, forward.saved(), dh, dc if cell == "lstm" else None)


@draws(arithmetic, share=2)
@draws(quantized_add)
def _pair(d, function):
    shape = _any_shape(d)
    other = shape if d.chance() else [d.pick(size, 1) for size in shape][d.form.randrange(len(shape)) :]
    a, b = d.form.sample((shape, other), 2)
    if function is arithmetic:
        dtype = d.pick(d.dtype, d.dtype, d.pick(*CODES, "int32", "int64"))
        operation = d.pick(*(OPERATIONS if dtype in DTYPES else INTEGER_OPERATIONS))
        activation = _activation(d) if dtype in DTYPES else None
        return Call(function, d.array(a, dtype), d.array(b, dtype), operation, activation=activation)
    dtypes, options = {name: d.pick(*CODES) for name in "aby"}, {"activation": _activation(d)}
    for name, dtype in dtypes.items():
        options |= {f"{name}_scale": _scales(d, 0.03), f"{name}_zero_point": _codes(d, dtype)}
    return Call(function, d.array(a, dtypes["a"]), d.array(b, dtypes["b"]), y_dtype=dtypes["y"], **options)


@draws(copy, share=2)
def _copy(d, function):
    source = d.pick(*ARRAY_DTYPES)
    return Call(function, d.array(_any_shape(d), source), dtype=d.pick(source, d.pick(*ARRAY_DTYPES)))


@draws(resample)
def _resample(d, function):
    shape = _any_shape(d)
    axis, index_dtype = d.form.randrange(len(shape)), d.pick("int64", "int32")
    table = (d.size.randint(1, 2 * shape[axis]), *[d.pick(1, 2, 4)] * d.chance())
    weights = d.array(table, DTYPES[d.dtype].accumulator) if len(table) == 2 else None
    dtype = d.dtype if weights else d.pick(*ARRAY_DTYPES)
    return Call(function, d.array(shape, dtype), d.array(table, index_dtype), weights, axis=axis)
