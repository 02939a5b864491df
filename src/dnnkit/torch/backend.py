"""The backend of `torch.compile(model, backend="dnnkit")`."""

import functools
import operator
import os
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from dnnkit.torch.fusion import recurrent
from dnnkit.torch.fusion.scope import Scope
from dnnkit.torch.fusion.steps import RECOGNISERS
from dnnkit.torch.fusion.values import Value, mapped

# Otherwise Dynamo breaks the graph at a recurrent module, and runs it itself. No backend can set this for itself alone.
torch._dynamo.config.allow_rnn = True


def compile_graph(
    graph: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's, which compiles whatever our kernels leave."""
    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    if _is_worth_rewriting(graph):
        _route_through_us(graph, inputs)
    on_cpu = any(isinstance(each, Tensor) and each.is_cpu for each in _examples(graph))
    return graph.forward if on_cpu and not _has_cpp_compiler() else inductor(graph, inputs)


def register() -> None:
    if "dnnkit" not in torch.compiler.list_backends(()):
        torch._dynamo.register_backend(compile_graph, "dnnkit")


def _has_cpp_compiler() -> bool:
    return any(
        shutil.which(name) for name in (os.environ.get("CXX") or "g++", *["clang++"] * (os.uname()[0] == "Darwin"))
    )


def _examples(graph: fx.GraphModule) -> list[Any]:
    return [node.meta.get("example_value") for node in graph.graph.nodes]


def _is_worth_rewriting(graph: fx.GraphModule) -> bool:
    """AOTAutograd follows a size that depends on data by its node, which the rewritten graph would lack."""
    nodes = graph.graph.nodes
    return not any(node.meta.get("unbacked_bindings") for node in nodes) and any(
        node.op == "call_function" and (node.target in RECOGNISERS or node.target in recurrent.CELLS) for node in nodes
    )


def _route_through_us(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Leave one node, which runs the old ones on Values. AOTAutograd traces through it, and so sees our operators.

    The inputs' nodes stay, since they carry what Dynamo knows of parameters and of static addresses.
    """
    graph, old = module.graph, fx.Graph()
    old.output(old.graph_copy(graph, {}))
    constants = [isinstance(each, torch.nn.Parameter) or _is_static(node) for node, each in zip(graph.nodes, inputs)]
    body, output = fx.GraphModule(module, old), graph.output_node()

    def dnnkit_layers(*arguments: Any) -> Any:
        scope = Scope(relays=True)
        values = [
            Value(scope, each, constant=c) if isinstance(each, Tensor) else each
            for each, c in zip(arguments, constants)
        ]
        return scope.finish(_Interpreter(body, scope).run(*values))

    replaced, results = [node for node in graph.nodes if node.op not in ("placeholder", "output")], []
    with graph.inserting_before(output):
        call = graph.call_function(dnnkit_layers, tuple(node for node in graph.nodes if node.op == "placeholder"))
        for place, result in enumerate(output.args[0]):
            results.append(graph.call_function(operator.getitem, (call, place)))
            if isinstance(result, fx.Node) and "example_value" in result.meta:
                results[-1].meta["example_value"] = result.meta["example_value"]
    call.is_impure = lambda *arguments, **keywords: True  # It may write to its inputs, and return nothing.
    output.args = (tuple(results),)
    for node in reversed(replaced):
        graph.erase_node(node)
    module.recompile()


def _is_static(node: fx.Node) -> bool:
    """As a module's buffers are."""
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, scope: Scope) -> None:
        super().__init__(module)
        self._scope, self.extra_traceback = scope, False

    def get_attr(self, target: Any, arguments: Any, keywords: Any) -> Any:
        return mapped(functools.partial(Value, self._scope, constant=True), Tensor, self.fetch_attr(target))

    def call_function(self, target: Any, arguments: Any, keywords: Any) -> Any:
        if target is operator.getitem and type(arguments[0]) is not Value and not isinstance(arguments[1], Value):
            return arguments[0][arguments[1]]
        return self._scope.apply(target, _thawed(arguments), _thawed(keywords))

    def call_method(self, target: Any, arguments: Any, keywords: Any) -> Any:
        is_usual = type(arguments[0]) is Value and hasattr(Tensor, target)
        method = (
            getattr(Tensor, target)
            if is_usual
            else lambda owner, *others, **named: getattr(owner, target)(*others, **named)
        )
        return self._scope.apply(method, _thawed(arguments), _thawed(keywords))

    def call_module(self, target: Any, arguments: Any, keywords: Any) -> Any:
        return self._scope.call_unknown(self.fetch_attr(target), _thawed(arguments), _thawed(keywords))


def _thawed(nest: Any) -> Any:
    """FX makes its lists and dicts immutable subclasses."""
    if isinstance(nest, dict):
        return {key: _thawed(each) for key, each in nest.items()}
    if isinstance(nest, list) or type(nest) is tuple:
        return (list if isinstance(nest, list) else tuple)(map(_thawed, nest))
    return nest
