"""What `prepare` does to a graph once, whatever the shapes of its inputs."""

from collections.abc import Callable

import numpy as np

from dnnkit.core.arrays import Packed
from dnnkit.onnx.builder import Builder
from dnnkit.onnx.graph import Graph
from dnnkit.onnx.passes import folding, fusing, packing, quantized


def optimize(graph: Graph, pack: Callable[[np.ndarray], Packed]) -> None:
    builder = Builder(pack)
    folding.fold(graph, builder, but="DequantizeLinear")  # Integer kernels want the codes of their weights.
    quantized.fuse(graph)
    folding.fold(graph, builder)
    fusing.fuse(graph)
    packing.pack_weights(graph, pack)
