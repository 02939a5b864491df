"""The forward pass of a pooling, softmax, activation or LRN as an ONNX model."""

from typing import Any

from dnnkit.core.errors import Unsupported
from dnnkit.ops.activation.problem import ActivationProblem
from dnnkit.ops.lrn.problem import LrnProblem
from dnnkit.ops.pool.problem import PoolProblem
from dnnkit.ops.softmax.problem import SoftmaxProblem
from dnnkit.profiler.peers.onnx_graph import Graph, activated
from dnnkit.profiler.primitives.recipes import RecipeWorkload
from dnnkit.profiler.workload import Arrays


def layer_graph(workload: RecipeWorkload, arrays: Arrays) -> Graph:
    problem = workload.problem
    if workload.blends or getattr(problem, "results", None):
        raise Unsupported("is raced only without a blend or indices")
    order = workload.specs["x"].order
    if isinstance(problem, PoolProblem | LrnProblem):
        graph = Graph(order)
        operator, attributes = _pool(problem) if isinstance(problem, PoolProblem) else _lrn(problem)
        graph.output(graph.node(operator, graph.input("x", arrays["x"]), **attributes), arrays["out"])
        return graph
    # These know no channels, so they get the memory as it lies.
    x, out = (arrays[name].transpose(order) for name in ("x", "out"))
    if isinstance(problem, ActivationProblem):
        graph = Graph()
        graph.output(activated(graph, graph.input("x", x), problem.activation, x.dtype), out)
        return graph
    graph, shape = Graph(), _rows(problem)
    result = graph.node("LogSoftmax" if problem.log else "Softmax", graph.input("x", x.reshape(shape)), axis=1)
    graph.output(result, out.reshape(shape))
    return graph


def _rows(problem: SoftmaxProblem) -> tuple[int, ...]:
    """A shape for the same memory, whose rows run along dimension 1."""
    loops = problem.loops(within_rows=True)
    if len(loops) != 1:
        raise Unsupported("takes only axes that are neighbours in memory")
    inner = loops[0].strides[0] // problem.out.dtype.size
    return (-1, loops[0].size) if inner == 1 else (-1, loops[0].size, inner)


def _pool(problem: PoolProblem) -> tuple[str, dict[str, Any]]:
    axes, operator = [each.axis for each in problem.axes], "MaxPool" if problem.mode == "max" else "AveragePool"
    if problem.adaptive and all(each.output == 1 for each in problem.axes):
        return f"Global{operator}", {}
    if any(each.uneven for each in problem.axes):
        raise Unsupported("has no adaptive pooling")
    return operator, {
        "kernel_shape": [axis.window for axis in axes],
        "strides": [axis.stride for axis in axes],
        "dilations": [axis.dilation for axis in axes],
        "pads": [axis.before for axis in axes] + [axis.after for axis in axes],
        "ceil_mode": int(problem.ceil_mode),
        **({"count_include_pad": int(problem.count_padding)} if problem.mode == "avg" else {}),
    }


def _lrn(problem: LrnProblem) -> tuple[str, dict[str, Any]]:
    if problem.region != "across" or (problem.size % 2 == 0 and problem.extra != "after"):
        raise Unsupported("normalizes only across channels, with an even window's extra cell after")
    return "LRN", {"size": problem.size, "alpha": problem.alpha, "beta": problem.beta, "bias": problem.k}
