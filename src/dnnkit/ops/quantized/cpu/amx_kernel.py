"""Integer convolution on AMX: that kernel's sums, between the same ends as on the vector tiles."""

from dataclasses import dataclass

from dnnkit.core.dtypes import UINT8
from dnnkit.ops.conv.cpu.amx_tiled import AmxTiled, forms
from dnnkit.ops.conv.cpu.layer import Layer
from dnnkit.ops.quantized.cpu.kernel import IntegerTiled, result_of
from dnnkit.ops.quantized.problem import QuantizedProblem


@dataclass(frozen=True, kw_only=True)
class IntegerAmx(IntegerTiled, AmxTiled):
    pass


def kernels(problem: QuantizedProblem, *, patches: bool, kind: type[IntegerAmx] = IntegerAmx) -> list[IntegerTiled]:
    layer, result = Layer.of(problem), result_of(problem)
    if problem.accumulate == "int16" or not layer.target.amx:
        return []
    return [
        kind(layer, *form, result=result, outlier_bits=None) for form in forms(problem, layer, UINT8, patches=patches)
    ]
