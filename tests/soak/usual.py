"""A usual call of every primitive, at any batch and side of the image."""

import dnnkit as dk
from dnnkit.core.spec import CPU
from dnnkit.ops.arithmetic.api import arithmetic
from dnnkit.ops.arithmetic.quantized import quantized_add
from dnnkit.ops.copy.api import copy
from dnnkit.ops.resample.api import resample
from tests.soak.calls import Call, dense

CHANNELS = 256


def usual_calls(batch, side, *, device=CPU, dtype="float16", layout="channels_last", outputs=CHANNELS):
    """By name. Each has an array of batch * CHANNELS * side * side elements. `outputs` are those of dense layers."""

    def array(*shape, dtype=dtype, layout="contiguous"):
        return dense(shape, dtype, layout, device)

    def image(channels=CHANNELS, dtype=dtype, side=side):
        return array(batch, channels, side, side, dtype=dtype, layout=layout)

    x, codes, rows = image(), image(dtype="uint8"), batch * side * side
    each_channel, pooled = array(CHANNELS, dtype="float32"), image(side=(side + 1) // 2)
    pooling, coding = {"window": 3, "stride": 2, "padding": 1}, {"x_scale": 0.02, "x_zero_point": 119, "w_scale": 5e-4}
    training = Call(dk.batch_norm_training, x, each_channel, each_channel, activation="relu")
    patches = Call(dk.im2col, x, 2, stride=2)
    pair = {f"{name}_{part}": value for name in "aby" for part, value in (("scale", 0.05), ("zero_point", 128))}
    weights = [[array(64, CHANNELS), array(64, 16), array(64), array(64)]]
    recurrent = Call(dk.rnn, array(side, batch * side, CHANNELS), weights, cell="lstm")
    plain = [
        Call(dk.conv_backward_bias, x),
        Call(dk.matmul, array(rows, CHANNELS), array(CHANNELS, outputs), activation="relu"),
        Call(
            dk.quantized_matmul,
            *(array(rows, CHANNELS, dtype="uint8"), array(CHANNELS, outputs, dtype="int8")),
            **coding,
            y_scale=0.05,
        ),
        Call(dk.quantize, x, 0.02, 128, "uint8"),
        Call(dk.dequantize, codes, 0.02, 128),
        patches,
        Call(dk.col2im, patches.problem.out, x.shape, 2, stride=2),
        Call(dk.batch_norm, x, mean=each_channel, variance=each_channel, residual=x, activation="relu"),
        training,
        Call(dk.batch_norm_statistics, x),
        Call(dk.batch_norm_backward, x, x, each_channel, training.saved()),
        Call(dk.batch_norm_backward_sums, x, x, training.saved()),
        Call(dk.max_pool, x, **pooling, return_indices=True, index_dtype="int32"),
        Call(dk.max_pool_backward, pooled, image(dtype="int32", side=pooled.shape[-1]), x.shape, **pooling),
        Call(dk.avg_pool, x, 3, stride=1, padding=1),
        Call(dk.avg_pool_backward, pooled, x.shape, **pooling),
        Call(dk.adaptive_max_pool, x, 3, return_indices=True),
        Call(dk.adaptive_max_pool_backward, image(side=3), image(dtype="int64", side=3), x.shape),
        Call(dk.adaptive_avg_pool, x),
        Call(dk.adaptive_avg_pool_backward, image(side=1), x.shape),
        Call(dk.softmax, x),
        Call(dk.log_softmax, x, (1, 2, 3)),
        Call(dk.softmax_backward, x, x),
        Call(dk.log_softmax_backward, x, x, 3),
        Call(dk.activate, x, "silu"),
        Call(dk.activate_backward, x, x, "relu"),
        Call(dk.lrn, x, 5, alpha=0.5),
        Call(dk.lrn_backward, x, x, 3, alpha=0.5, region="within"),
        Call(dk.dropout, x, 0.3, seed=1),
        Call(dk.dropout_backward, x, image(dtype="bool"), 0.3),
        recurrent,
        Call(dk.rnn_backward, recurrent.problem.out, recurrent.but(training=True).saved()),
        Call(arithmetic, x, array(CHANNELS, 1, 1), "multiply"),
        Call(quantized_add, codes, codes, **pair),
        Call(copy, x, out=array(*x.shape)),
        Call(resample, x, array(side, 2, dtype="int32"), array(side, 2, dtype="float32"), axis=2),
    ]
    calls = {call.function.__name__: call for call in plain}

    layers = {"dense": (outputs, CHANNELS, 3), "pointwise": (outputs, CHANNELS, 1)}
    layers |= {"grouped": (CHANNELS, 4, 3), "depthwise": (CHANNELS, 1, 3), "stem": (CHANNELS, 3, 3)}
    for kind, (filters, inputs, window) in layers.items():
        channels = inputs if kind == "stem" else CHANNELS
        w, w_codes = (array(filters, inputs, window, window, dtype=each, layout=layout) for each in (dtype, "int8"))
        wide, dy, options = image(channels), image(filters), {"groups": channels // inputs, "padding": window // 2}
        found = [
            Call(dk.conv, wide, w, array(filters), activation="relu", **options),
            Call(dk.conv_backward_data, dy, w, wide.shape, **options),
            Call(dk.conv_backward_weights, dy, wide, w.shape, **options),
            Call(dk.quantized_conv, image(channels, "uint8"), w_codes, **options, **coding, y_scale=0.05),
        ]
        if kind == "pointwise":
            small, strided = image(filters, side=(side + 1) // 2), {"stride": 2, "output_padding": 1 - side % 2}
            found += [
                Call(dk.integer_conv, codes, w_codes, x_zero_point=119, stride=2),
                Call(dk.conv_transpose, small, w, **strided),
                Call(dk.conv_transpose_backward_data, x, w, **strided),
                Call(dk.conv_transpose_backward_weights, x, small, w.shape, **strided),
            ]
        calls |= {f"{call.function.__name__}-{kind}": call for call in found}
    return calls
